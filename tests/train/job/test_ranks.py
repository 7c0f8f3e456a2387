"""Several ranks as real processes, over gloo on the loopback interface."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest
import simulated_gpu
import torch
from training import (
    ON_CPU,
    OWN_LOSS,
    OWN_NETWORK,
    TINY,
    make_corpus,
    make_tracked_corpus,
    metrics,
    patchmill,
    wait_for_step,
)

from patchmill.train.run.checkpoint import Checkpoint

UNEVEN = [*TINY, "--confusers", 5, "--dropout", 0, "--validate-every", 5]  # 23 rows
ONE_STEP = ["--steps", 1, "--optimizer", "sgd"]  # which leaves the gradients in the checkpoint, as the momentum
COMPACT = ["--preset", "compact", "--augment", "none"]  # which is in float32, and so has a job of its own
JOBS = {
    "fp32": [*UNEVEN, *ONE_STEP],
    "augmented": [*UNEVEN, *ONE_STEP, "--augment", "log-polar-mild", "--wrap"],
    "fp64": [*UNEVEN, "--steps", 10, "--precision", "fp64"],
    "muon": [*UNEVEN, "--steps", 10, "--precision", "fp64", "--optimizer", "muon"],
    "compact": [*UNEVEN, "--steps", 4, "--precision", "fp64", *COMPACT],
    "own": [*UNEVEN, "--steps", 10, "--precision", "fp64", "--network", OWN_NETWORK, "--loss", OWN_LOSS],
}
FAST = ["--identities", 2, "--views", 2, "--confusers", 1, "--dropout", 0, "--validate-every", 0, *ONE_STEP]
TRAIN = [sys.executable, "-m", "patchmill.train"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def srun(size, *command):
    """Tasks with the environment that srun gives them."""
    job = {"SLURM_JOB_ID": 7, "SLURM_STEP_NUM_TASKS": size, "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
    job |= {"MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        tasks = []
        for rank in range(size):
            own = {name: str(value) for name, value in (job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}).items()}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            tasks.append(stack.enter_context(subprocess.Popen([*map(str, command)], env=os.environ | own, **pipes)))
            stack.callback(tasks[-1].kill)
        yield tasks


def endings(tasks):
    said = [task.communicate(timeout=240)[0] for task in tasks]
    return [task.returncode for task in tasks], said


def run_jobs(size, jobs):
    script = json.dumps([[free_port(), [*map(str, job)]] for job in jobs])
    with srun(size, sys.executable, Path(__file__).with_name("rank_worker.py"), script) as tasks:
        statuses, said = endings(tasks)
    assert statuses == [0] * size, said
    return said


def assert_same_gradients(run, other, tolerance):
    assert metrics(run)[0]["loss"] == pytest.approx(metrics(other)[0]["loss"], tolerance / 10)
    ours, theirs = (Checkpoint.load(folder / "last.pt") for folder in (run, other))
    for number, state in theirs.optimizer.items():
        found, wanted = ours.optimizer[number]["momentum_buffer"], state["momentum_buffer"]
        assert (found - wanted).norm() < tolerance * wanted.norm(), number
    torch.testing.assert_close(ours.model, theirs.model, atol=tolerance / 10, rtol=tolerance)


def assert_same_weights(run, other):
    ours, theirs = (Checkpoint.load(folder / "last.pt").model for folder in (run, other))
    assert next(iter(ours.values())).dtype == torch.float64
    torch.testing.assert_close(ours, theirs, atol=1e-8, rtol=0)
    assert metrics(run) == [pytest.approx(line, abs=1e-7) for line in metrics(other)]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("ranks")).path


@pytest.fixture(scope="module")
def alone(corpus):
    for name, flags in JOBS.items():
        assert patchmill("train", corpus, "--out", corpus.parent / name, *flags) == 0
    return corpus.parent


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_any_number_of_ranks_learns_the_same(corpus, alone, tmp_path, size):
    tuning = [*JOBS["fp64"], "--init", alone / "fp64", "--wrap"]
    assert patchmill("train", corpus, "--out", tmp_path / "tuned alone", *tuning) == 0
    jobs = JOBS | {"tuned": tuning}
    said = run_jobs(size, [[corpus, "--out", tmp_path / name, *flags] for name, flags in jobs.items()])
    assert metrics(tmp_path / "tuned")[0]["step"] == 0
    assert_same_weights(tmp_path / "tuned", tmp_path / "tuned alone")
    assert f"{size} ranks on 1 node" in said[0] and not any("step" in text for text in said[1:])
    for name in "fp32", "augmented":
        assert_same_gradients(tmp_path / name, alone / name, 1e-4)
    for name in "fp64", "muon", "compact", "own":
        assert_same_weights(tmp_path / name, alone / name)
    assert len(list(tmp_path.glob("fp64/events.*"))) == 1


@pytest.mark.slow
def test_two_ranks_follow_references_as_one_does(tmp_path):
    flags = make_tracked_corpus(tmp_path).path, *JOBS["fp64"], *COMPACT, "--loss", "reference", "--out"
    assert patchmill("train", *flags, tmp_path / "alone") == 0
    run_jobs(2, [[*flags, tmp_path / "split"], [*flags, tmp_path / "one anchor", "--identities", 1]])
    assert_same_weights(tmp_path / "split", tmp_path / "alone")
    assert metrics(tmp_path / "one anchor")[0]["loss"] > 0


@pytest.mark.skipif(find_spec("triton") is None or torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.slow
def test_the_fast_paths_statistics_are_the_whole_batchs(tmp_path):
    corpus = make_corpus(tmp_path, views=(2, 2), confusers=1, side=64).path
    assert patchmill("train", corpus, "--out", tmp_path / "alone", *FAST, *ON_CPU) == 0
    run_jobs(2, [[corpus, "--out", tmp_path / "split", *FAST, *ON_CPU, "--kernels", "fast"]])
    assert_same_gradients(tmp_path / "split", tmp_path / "alone", 1e-2)  # a ReLU or two fall the other way


@pytest.mark.gpu
@pytest.mark.slow
def test_ranks_on_gpus_agree_with_one_to_within_bf16(tmp_path, monkeypatch):
    monkeypatch.setenv("SIMULATED_GPUS", "2")
    corpus = make_corpus(tmp_path, side=64).path
    flags = corpus, "--identities", 7, "--views", 2, "--confusers", 5, "--dropout", 0, "--kernels", "fast"
    flags += "--steps", 4, "--optimizer", "sgd", "--wrap", "--augment", "log-polar"
    assert patchmill("train", *flags, "--out", tmp_path / "alone") == 0
    said = run_jobs(2, [[*flags, "--out", tmp_path / "split"]])
    assert "over NCCL" in said[0] or (torch.cuda.device_count() == 1 and not simulated_gpu.is_plugged_in())
    ours, theirs = metrics(tmp_path / "split")[0], metrics(tmp_path / "alone")[0]
    assert ours == pytest.approx(theirs, rel=0.05) and ours["loss"] == pytest.approx(theirs["loss"], rel=0.01)


@pytest.mark.slow
def test_a_run_survives_signals_and_deaths_on_a_changing_number_of_ranks(corpus, tmp_path):
    flags = corpus, *UNEVEN, "--precision", "fp64", "--steps", 60, "--checkpoint-every", 4, "--learning-rate", 1e-4
    assert patchmill("train", *flags, "--out", tmp_path / "whole") == 0
    run = tmp_path / "broken"

    with srun(3, *TRAIN, *flags, "--out", run) as tasks:
        wait_for_step(run, 1, tasks[0])
        tasks[2].send_signal(signal.SIGUSR1)  # to one rank only
        statuses, said = endings(tasks)
    assert statuses == [75] * 3 and "stopped by SIGUSR1" in said[0]
    stopped = Checkpoint.load(run / "last.pt").step
    assert stopped == metrics(run)[-1]["step"]

    for victim in 1, 0:
        with srun(2, *TRAIN, *flags, "--out", run) as tasks:
            wait_for_step(run, metrics(run)[-1]["step"] + 1, tasks[0])
            tasks[victim].kill()
            statuses, said = endings(tasks)
        assert statuses[1 - victim] == 69 and "has died or cannot be reached" in said[1 - victim]
        assert "Traceback" not in said[1 - victim]

    assert patchmill("train", *flags, "--out", run) == 0
    assert_same_weights(run, tmp_path / "whole")


@pytest.mark.slow
def test_torchrun_starts_it_and_passes_sigterm_on(corpus, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    command = [*launcher, "--master-port", free_port(), *TRAIN[1:], corpus, "--out", tmp_path, *TINY]
    command += ["--preset", "recipe", "--steps", 10**5, "--checkpoint-every", 10**5]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen([*map(str, command)], env=environment, stdout=subprocess.PIPE, text=True) as torchrun:
        wait_for_step(tmp_path, 1, torchrun)
        torchrun.terminate()
        assert "stopped by SIGTERM" in torchrun.communicate(timeout=240)[0]
    assert Checkpoint.load(tmp_path / "last.pt").step == metrics(tmp_path)[-1]["step"]


def test_one_ranks_refusal_ends_all_with_its_message_and_status(corpus, alone):
    (alone / "file").touch()
    with srun(2, *TRAIN, corpus, "--out", alone / "file", *TINY) as tasks:
        statuses, said = endings(tasks)
    assert statuses == [2, 2] and f"error: rank 0: {alone / 'file'} is a file" in said[0]

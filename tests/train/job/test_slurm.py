"""examples/train.sbatch on a real SLURM, and the mishaps of a job on several nodes."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cluster import PATIENCE, Job, UnavailableError, private_cluster
from training import TINY, make_corpus, patchmill, start_training

from patchmill.train.job import launch
from patchmill.train.run.checkpoint import Checkpoint

EXAMPLE = Path(__file__).parents[3] / "examples" / "train.sbatch"

# The real command, but its first job lingers after step 1 until it is signalled, so that it cannot finish first.
PATIENT_TRAINER = f"""#!/usr/bin/env {Path(sys.executable).name}
import os, sys, time
from patchmill.tools.cli import main
from patchmill.train.job.stopping import Stopper

def linger(*arguments, reason=Stopper.reason):
    while not reason(*arguments):
        time.sleep(0.01)
    return reason(*arguments)

if "SLURM_RESTART_COUNT" not in os.environ:
    Stopper.reason = linger
sys.exit(main())
"""

# Starts at once, so that the script's many cases stay cheap. Rank 1 is the last to have saved.
STAND_IN = """#!/bin/bash
[[ $4 ]] && exit $4
trap 'trap "" USR1 TERM; sleep 0.$((3 * SLURM_PROCID)); echo saved; exit 75' USR1 TERM
echo training
while true; do sleep 0.05; done
"""

THREAD_COUNTER = """
import pyarrow, torch
from patchmill.ingest.base import allocation
from patchmill.train.engine import start_device
from patchmill.train.settings import Placement

allocation.core_limits = lambda: {"affinity": 6}
start_device(Placement(device="cpu"))
print(f"{torch.get_num_threads(), pyarrow.cpu_count()}")
"""


@pytest.fixture(scope="module")
def cluster():
    with ExitStack() as stack:
        try:
            cluster = stack.enter_context(private_cluster())
        except UnavailableError as error:
            pytest.skip(str(error))
        yield cluster


@pytest.fixture
def submit(cluster):
    """The example on two ranks, which fill the node."""
    yield lambda *arguments, options=(): cluster.submit("--ntasks-per-node=2", *options, EXAMPLE, *arguments)
    cluster.run("scancel", "--me")


@pytest.fixture
def install(cluster, tmp_path, monkeypatch):
    """Makes a script the jobs' `patchmill`."""
    monkeypatch.setitem(cluster.environment, "PATH", f"{tmp_path}{os.pathsep}{cluster.environment['PATH']}")
    (tmp_path / "patchmill").touch(0o755)
    return (tmp_path / "patchmill").write_text


@pytest.fixture
def stand_in(install):
    install(STAND_IN)


def is_requeued(job):
    facts = job.facts()
    return (facts["JobState"], facts["Restarts"]) == ("PENDING", "1")


@pytest.mark.slow
def test_a_signalled_job_requeues_and_ends_as_an_unbroken_one(cluster, submit, install, tmp_path):
    install(PATIENT_TRAINER)
    flags = make_corpus(tmp_path).path, *TINY, "--steps", 5, "--precision", "fp64", "--dropout", 0
    job = submit(*flags, "--verbose", "--out", tmp_path / "broken", options=["--export=ALL,GLOO_SOCKET_IFNAME=lo"])
    job.wait_until(lambda: "the first step took" in job.log())
    cluster.run("scancel", "--signal=USR1", job.number)
    job.wait_until(lambda: is_requeued(job))
    job.release()
    assert job.ending() == ("COMPLETED", 0, 1), job.log()
    for line in "2 ranks on 1 node", "stopped by SIGUSR1 after step 1;", "resuming from step 1 ":
        assert line in job.log()
    assert patchmill("train", *flags, "--out", tmp_path / "whole") == 0
    broken, whole = (Checkpoint.load(tmp_path / name / "last.pt").model for name in ("broken", "whole"))
    torch.testing.assert_close(broken, whole, atol=1e-8, rtol=0)


@pytest.mark.parametrize("cause", ["a signal to the shell", "pre-emption"])
def test_the_ranks_save_before_the_job_requeues(cluster, submit, stand_in, cause):
    job = submit(options=["--partition=graceful"])
    job.wait_until(lambda: job.log().count("training") == 2)
    if cause == "pre-emption":
        cluster.submit("--partition=urgent", "--gpus=2", "--wrap=true")
    else:
        cluster.run("scancel", "--batch", "--signal=TERM", job.number)
    job.wait_until(lambda: is_requeued(job))
    assert job.log().count("saved") == 2


def test_a_cancelled_job_saves_and_stays_cancelled(cluster, submit, stand_in):
    job = submit()
    job.wait_until(lambda: job.log().count("training") == 2)
    cluster.run("scancel", job.number)
    assert job.ending() == ("CANCELLED", 75, 0) and job.log().count("saved") == 2


def test_a_diverged_run_is_not_requeued(submit, stand_in):
    assert submit(3).ending() == ("FAILED", 3, 0)


@pytest.mark.parametrize(
    ("options", "memory"),
    [
        (["--mem=8G", "--gpus-per-task=big:1"], "8G"),
        (["--mem-per-cpu=2G"], "32G"),
        (["--mem-per-gpu=3G"], None),
        (["--gpus-per-task=", "--gres=gpu:big:2"], None),
    ],
)
def test_memory_and_a_gpus_type_can_be_asked_for(submit, install, options, memory):
    install('#!/bin/bash\necho "$SLURM_GPUS_ON_NODE GPUs"')
    job = submit(options=options)
    assert job.ending() == ("COMPLETED", 0, 0) and job.log().count("2 GPUs") == 2, job.log()
    assert memory is None or f"mem={memory}" in job.facts()["TRES"]


def test_a_job_can_be_submitted_from_within_another(cluster, stand_in):
    inner = "sbatch", "--parsable", "--mem-per-cpu=1G", EXAMPLE, 0
    job = Job(cluster, cluster.run("srun", "--mem=1G", "--gpus-per-node=big:1", "--cpus-per-task=2", *inner))
    assert job.ending() == ("COMPLETED", 0, 0), job.log()


@pytest.mark.parametrize(("asked", "threads"), [({}, 3), ({"OMP_NUM_THREADS": "1"}, 1)])
@pytest.mark.slow
def test_torchruns_workers_share_the_cores_unless_the_user_says_otherwise(tmp_path, asked, threads):
    (script := tmp_path / "worker.py").write_text(THREAD_COUNTER)
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | asked
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = sys.executable, "-m", "torch.distributed.run", *meeting, "--nproc-per-node=2", script
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE)
    assert result.stdout.count(f"({threads}, {threads})") == 2, result.stdout + result.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no usable GPU")
def test_a_job_that_cannot_use_its_gpu_ends_and_never_trains_on_the_cpu(submit, tmp_path):
    flags = make_corpus(tmp_path).path, "--out", tmp_path / "run", "--width", 8, "--steps", 1
    job = submit(*flags, options=["--ntasks-per-node=1"])
    assert job.ending() == ("FAILED", 2, 0) and "--device cuda needs a GPU" in job.log()
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_signal_ends_the_wait_for_a_rank_that_never_comes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
    job = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": address[0], "MASTER_PORT": str(address[1])}
    with start_training(tmp_path, "--out", tmp_path, *TINY, env=os.environ | job) as process, ExitStack() as stack:
        stack.callback(process.kill)
        assert any("meeting the other ranks" in line for line in process.stderr)
        time.sleep(0.3)  # by when it is inside torch; any earlier, the usual handler gives the same ending
        process.send_signal(signal.SIGUSR1)
        assert process.wait(PATIENCE) == 75


def test_a_store_that_never_answers_is_given_up():
    script = """if True:
        import threading, types
        from patchmill.train.job import lifeline
        lifeline.UNANSWERED_SECONDS, forever = 1, lambda *_: threading.Event().wait()
        with lifeline.Lifeline(types.SimpleNamespace(add=forever), rank=1, size=2):
            forever()
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 69 and "rank 0 has died or cannot be reached" in result.stderr


@pytest.mark.parametrize(("other_rank_is_at", "interface"), [("10.0.1.2", "ib0"), ("", None)])
def test_a_node_whose_name_is_loopback_listens_towards_the_others(monkeypatch, other_rank_is_at, interface):
    gpus = {"eth0": [SimpleNamespace(address="10.0.0.1")], "ib0": [SimpleNamespace(address="10.0.1.1")]}
    monkeypatch.setattr(launch, "_address_towards", {"10.0.1.2": "10.0.1.1"}.get)
    monkeypatch.setattr(launch.psutil, "net_if_addrs", lambda: gpus)
    monkeypatch.setattr(os, "environ", {})
    (store := torch.distributed.HashStore()).set("address/1", other_rank_is_at)
    launch.choose_interface(launch.Launch(0, 2, 0, {"MASTER_ADDR": socket.gethostname()}), store)
    assert os.environ.get("GLOO_SOCKET_IFNAME") == interface

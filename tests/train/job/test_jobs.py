"""A run as a cluster's job: its place, its limits, its ways of ending and its hold on the folder."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from training import TINY, make_corpus, metrics, patchmill, start_training, wait_for_step

from patchmill.ingest import Corpus, PatchmillError
from patchmill.ingest.base import allocation
from patchmill.train.engine import start_device
from patchmill.train.job import lease, lifeline
from patchmill.train.job.launch import Launch, first_node
from patchmill.train.run.checkpoint import Checkpoint
from patchmill.train.run.folder import RunFolder
from patchmill.train.run.writer import Writer
from patchmill.train.settings import Placement, seconds_in

ENDLESS = [*TINY, "--preset", "recipe", "--steps", 10**6, "--checkpoint-every", 10**6]
STEP = {"SLURM_JOB_ID": "41", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "gpu[07-09,12],big3"}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("jobs")).path


def test_a_rank_finds_its_place():
    task = STEP | {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "5", "SLURM_LOCALID": "1"}
    launch = Launch.of(task)
    assert (launch.rank, launch.size, launch.local_rank, launch.meeting["MASTER_ADDR"]) == (5, 8, 1, "gpu07")
    assert launch.meeting != Launch.of(task | {"SLURM_JOB_ID": "42"}).meeting
    meeting = {"MASTER_ADDR": "a", "MASTER_PORT": "1"}
    assert Launch.of(task | meeting | {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "0"}) == Launch(2, 4, 0, meeting)
    assert Launch.of({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}) == Launch()  # the batch script itself
    assert [first_node(nodes) for nodes in ("a", "a,b", "r[1-2]n[03,05]-ib,x")] == ["a", "a", "r1n03-ib"]
    with pytest.raises(PatchmillError, match="'MASTER_ADDR' is not set"):
        Launch.of({"RANK": "1", "WORLD_SIZE": "2"})


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/cpu.max": "350000 100000", "job/step/cpu.max": "max 100000"}),
        (
            "4:cpu,cpuacct:/job",
            {f"cpu,cpuacct/job/cpu.cfs_{name}_us": value for name, value in [("quota", "300"), ("period", "100")]}
            | {f"cpu,cpuacct/cpu.cfs_{name}_us": value for name, value in [("quota", "-1"), ("period", "100")]},
        ),
    ],
)
def test_the_cgroups_quota_is_found_at_any_level(tmp_path, membership, files):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert allocation.core_limits(tmp_path / "cgroup", tmp_path)["cgroup quota"] == 3


@pytest.mark.parametrize(("variable", "value"), [("SLURM_CPUS_PER_TASK", "1"), ("LOCAL_WORLD_SIZE", "4096")])
def test_threads_follow_the_allocation(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    usual = torch.get_num_threads()
    torch.set_num_threads(8)
    start_device(Placement(device="cpu"))
    found = torch.get_num_threads()
    torch.set_num_threads(usual)
    assert found == 1


def test_times_are_read_as_people_and_slurm_write_them():
    assert [*map(seconds_in, ["90s", "1.5h", "3h 30m", "2D", "03:50:00", "1-00:00:01"])] == [
        *(90, 5400, 12600, 172800, 13800, 86401)
    ]
    for unclear in "", "30", "10:00", "0s", "-5m":
        with pytest.raises(PatchmillError, match="write it like"):
            seconds_in(unclear)


def test_a_time_limit_stops_the_run_saved(corpus, tmp_path, capsys):
    for step in 1, 2:  # this process is already older than the limit, yet each job gets somewhere
        assert patchmill("train", corpus, "--out", tmp_path, *ENDLESS, "--time-limit", "1s") == 75
        assert f"stopped by the time limit after step {step};" in capsys.readouterr().out
        assert Checkpoint.load(tmp_path / "last.pt").step == step
    assert RunFolder(tmp_path).timing()["start-up"] > 0 and RunFolder(tmp_path).corpus_location() == str(corpus)


@pytest.mark.slow
def test_a_repeated_signal_does_not_cut_the_saving_short(corpus, tmp_path):
    with start_training(corpus, "--out", tmp_path, *ENDLESS) as process:
        wait_for_step(tmp_path, 1, process)
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGTERM, signal.SIGUSR1:
            process.send_signal(number)
        process.communicate()
    assert process.returncode == 75
    assert Checkpoint.load(tmp_path / "last.pt").step == metrics(tmp_path)[-1]["step"]


def test_a_signal_during_start_up_is_a_stop_too(corpus, tmp_path):
    with start_training(corpus, "--out", tmp_path, *ENDLESS, "--verbose") as process:
        assert "importing torch" in process.stderr.readline()
        process.send_signal(signal.SIGUSR1)
        said = process.stderr.read()
    assert process.returncode == 75 and "Traceback" not in said and "stopped by SIGUSR1 before the first step" in said


def test_a_stall_past_the_timeout_ends_the_process():
    script = "from patchmill.train.job.watchdog import Watchdog, waiting_for; import time\n"
    script += "with Watchdog(0.05, 0.2), waiting_for('a dead disk'): time.sleep(600)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert result.returncode == 124 and "error: gave up waiting for a dead disk" in result.stderr


def test_a_rank_that_falls_silent_is_missed(monkeypatch):
    class Left(threading.Event):
        def __call__(self, *how):
            self.how = how
            self.set()
            line._done.set()

    monkeypatch.setattr(lifeline, "BEAT_SECONDS", 0.001)
    monkeypatch.setattr(lifeline, "leave", left := Left())
    with (line := lifeline.Lifeline(torch.distributed.HashStore(), rank=1, size=3)):
        assert left.wait(120)
    assert left.how == (69, "rank 1: rank 2 has died or cannot be reached")


@pytest.fixture
def other_node(tmp_path, monkeypatch):
    """A holder whose file lock does not reach this node."""
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.01)
    with monkeypatch.context() as patch:
        patch.setattr(lease.socket, "gethostname", lambda: "gpu07")
        holder = lease.Lease(tmp_path)
    holder.take()
    return holder


def test_a_living_job_on_another_node_keeps_its_folder(corpus, tmp_path, other_node, capsys):
    done = threading.Event()
    (beating := threading.Thread(target=other_node.renew, args=[done])).start()
    status = patchmill("train", corpus, "--out", tmp_path, *TINY, "--steps", 1)
    done.set(), beating.join(), other_node.confirm()
    assert status == 2 and f"(process {os.getpid()} on gpu07)" in capsys.readouterr().err


def test_a_dead_job_blocks_nobody_and_a_frozen_one_writes_no_more(corpus, tmp_path, other_node, monkeypatch):
    monkeypatch.setattr(lease, "STALE_SECONDS", 0.1)
    assert patchmill("train", corpus, "--out", tmp_path, *TINY, "--steps", 1) == 0
    assert not list(tmp_path.glob(".*"))
    last = Checkpoint.load(tmp_path / "last.pt")
    with (
        lease.leased(tmp_path) as held,
        closing(Writer(RunFolder(tmp_path), held, last.settings, Corpus(corpus), last.step)) as writer,
    ):
        (tmp_path / ".lease").unlink()
        other_node.take()
        writer.save_last(replace(last, step=2))
        with pytest.raises(PatchmillError, match="on gpu07"):
            writer.wait()
    assert json.loads((tmp_path / ".lease").read_text())["node"] == "gpu07"
    assert Checkpoint.load(tmp_path / "last.pt").step == 1

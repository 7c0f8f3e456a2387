"""A CPU is no trap: it refuses what would take days, bears with slow steps, and answers Ctrl-C."""

import shlex
import signal
import subprocess
import sys

import pytest
from training import ON_CPU, TINY, make_corpus, metrics, patchmill, start_training

from patchmill.ingest import PatchmillError
from patchmill.train import plan, train
from patchmill.train.run.checkpoint import Checkpoint

FOR_EVER = "--steps", 10**10
STUCK_LOSS = """
import hashlib, sys, time
from patchmill.train import supcon_loss
from patchmill.train import loop

calls = []

def loss(descriptors, labels):
    loop.SLOW_SECONDS = SLOW
    calls.append(1)
    if len(calls) == 3:
        print("stuck", file=sys.stderr, flush=True)
        hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)  # one call of many minutes, as a backward pass can be
    return supcon_loss(descriptors, labels)
"""


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("a cpu's corpus")).path


@pytest.mark.parametrize(("geometry", "preset"), [("log-polar", "tiny"), ("cartesian", "cartesian")])
def test_a_plan_of_days_is_refused_with_a_command_that_works(tmp_path, capsys, geometry, preset):
    corpus, run = make_corpus(tmp_path, ingest_with={"geometry": geometry}).path, tmp_path / "my run"
    assert patchmill("train", corpus, "--out", run, *FOR_EVER, *ON_CPU) == 2
    *_, estimate, command, insisting = capsys.readouterr().err.splitlines()
    assert (
        "10,000,000,000 steps would take about" in estimate and " days" in estimate and "--preset recipe" in insisting
    )
    assert f"--preset {preset} --preset small" in command and not list(run.glob("*"))
    assert patchmill(*shlex.split(command)[1:], "--steps", 1, *ON_CPU) == 0 and metrics(run)[0]["loss"] > 0


def test_nobody_is_told_to_insist_on_a_batch_that_cannot_fit(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(plan, "free_memory", lambda _: 2**29)
    assert patchmill("train", corpus, "--out", tmp_path, *FOR_EVER, *ON_CPU) == 2
    assert capsys.readouterr().err.endswith("--preset tiny --preset small\n")


def test_python_is_refused_too(corpus, tmp_path):
    with pytest.raises(PatchmillError, match="would take about"):
        train(corpus, tmp_path, steps=10**10, device="cpu")


def test_a_named_preset_runs_however_long_it_takes_and_so_does_a_run_that_has_begun(corpus, tmp_path):
    for named in ["--preset", "recipe"], []:
        assert patchmill("train", corpus, "--out", tmp_path, *TINY, *FOR_EVER, "--time-limit", "1s", *named) == 75
    assert Checkpoint.load(tmp_path / "last.pt").step == 2


@pytest.mark.parametrize(
    ("flags", "advice"), [([], "--preset tiny --preset small"), (["--preset", "precise"], "--preset small")]
)
def test_a_batch_that_does_not_fit_gets_the_advice_that_suits_a_cpu(tmp_path, monkeypatch, capsys, flags, advice):
    monkeypatch.setattr(plan, "free_memory", lambda _: 2**29)
    assert patchmill("train", make_corpus(tmp_path).path, "--out", tmp_path / "run", *ON_CPU, *flags) == 2
    assert capsys.readouterr().err.endswith(f"GiB free. On a CPU, use the batch of 224 that comes with {advice}\n")


def test_the_start_says_little_unless_asked(corpus, tmp_path, capsys):
    starts = []
    for flags in [], ["--verbose"]:
        assert patchmill("train", corpus, "--out", tmp_path / str(len(flags)), *TINY, "--steps", 1, *flags) == 0
        starts.append(capsys.readouterr().err.partition("step 1:")[0].splitlines())
    assert len(starts[0]) <= 6 and "training for 1 steps" in starts[0][-2]
    assert any("opening the corpus took" in line for line in starts[1])


@pytest.mark.parametrize(("device", "status"), [("cpu", 0), ("cuda", 124)])
def test_computing_is_no_stall_but_spinning_for_a_gpu_is(device, status):
    script = f"""
import time
from patchmill.ingest.base.progress import log_to_stderr
from patchmill.train.job.watchdog import Watchdog, expect_work_on, waiting_for
log_to_stderr()
with Watchdog(0.4, 1.0):
    expect_work_on({device!r})
    with waiting_for("step 1", "steps"):
        while time.thread_time() < 2: pass
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == status and ("still computing step 1" in result.stderr) == (device == "cpu")


def read_until(process, words):
    while words not in (line := process.stderr.readline()):
        assert line, f"it ended without saying {words!r}"


def test_ctrl_c_abandons_a_slow_step_and_keeps_those_before_it(corpus, tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK_LOSS.replace("= SLOW", "= 0"))
    with start_training(corpus, "--out", tmp_path / "run", *TINY, "--loss", f"{tmp_path}/stuck.py:loss") as process:
        read_until(process, "stuck")
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=120)[1]
    assert process.returncode == 130 and Checkpoint.load(tmp_path / "run/last.pt").step == 2


@pytest.mark.slow
def test_with_unsaved_steps_it_answers_and_leaves_only_when_pressed_again(corpus, tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK_LOSS.replace("= SLOW", "= 1000"))
    with start_training(corpus, "--out", tmp_path / "run", *TINY, "--loss", f"{tmp_path}/stuck.py:loss") as process:
        read_until(process, "stuck")
        process.send_signal(signal.SIGINT)
        read_until(process, "press Ctrl-C again")
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(3)
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130

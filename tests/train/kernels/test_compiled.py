"""`--kernels compiled`, with the real compiler. Few tests, since each program takes many seconds to build."""

import os
import subprocess
import sys

import numpy as np
import pytest
from training import ON_CPU, TINY, make_corpus, metrics, patchmill

FLAGS = *TINY, "--steps", 3, "--optimizer", "sgd", "--wrap", "--blur-pool"


def command(*arguments, **environment):
    """In a fresh process, as a job has it."""
    words = [sys.executable, "-m", "patchmill.tools", *map(str, arguments), "--kernels", "compiled"]
    return subprocess.run(words, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.slow
def test_it_trains_and_embeds_as_the_reference_does_and_the_next_job_builds_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)  # an earlier test's compiling has set it
    corpus = make_corpus(tmp_path).path
    first = command("train", corpus, "--out", tmp_path / "first", *FLAGS)
    assert first.returncode == 0, first.stderr
    assert f"a minute or more the first time, and then seconds, from {tmp_path}/cache/inductor" in first.stderr
    assert patchmill("train", corpus, "--out", tmp_path / "reference", *FLAGS, "--kernels", "reference") == 0
    assert metrics(tmp_path / "first") == [pytest.approx(line, rel=0.01) for line in metrics(tmp_path / "reference")]

    built = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/inductor/**/*.so")}
    assert command("train", corpus, "--out", tmp_path / "second", *FLAGS).returncode == 0
    assert built and built == {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/inductor/**/*.so")}
    assert metrics(tmp_path / "second") == metrics(tmp_path / "first")

    embed = "embed", tmp_path / "first", corpus, "--device", "cpu", "--out"
    assert "compiling the network" in command(*embed, tmp_path / "ours.npy").stderr
    assert patchmill(*embed, tmp_path / "theirs.npy") == 0
    np.testing.assert_allclose(np.load(tmp_path / "ours.npy"), np.load(tmp_path / "theirs.npy"), atol=1e-5)


@pytest.mark.slow
def test_a_node_without_a_compiler_gets_a_message(tmp_path):
    flags = make_corpus(tmp_path).path, "--out", tmp_path / "run", *TINY
    result = command("train", *flags, CXX="/nowhere/g++", PATCHMILL_CACHE=str(tmp_path / "cache"))
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert "--kernels compiled cannot be had" in result.stderr and "C++ compiler" in result.stderr


WHOLE = """
import sys, torch
from torch._dynamo.utils import counters
from patchmill.tools.cli import main
assert main(sys.argv[1:]) == 0
assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"], counters
"""


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "ranks"), [("tiny", 2), ("compact", 1)])
def test_the_whole_step_is_one_graph_and_gives_the_references_gradient(tmp_path, preset, ranks):
    (tmp_path / "whole.py").write_text(WHOLE)
    flags = ["train", make_corpus(tmp_path, side=40, masked=True).path, *TINY, "--confusers", 5, "--preset", preset]
    flags += ["--steps", 3, "--validate-every", 2, "--masks", "use" if ranks == 1 else "ignore", "--out"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    words = [*torchrun, "--nproc-per-node", ranks, tmp_path / "whole.py", *flags, tmp_path / "ours"]
    result = subprocess.run([*map(str, words), "--kernels", "compiled"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert patchmill(*flags, tmp_path / "theirs") == 0
    ours, theirs = metrics(tmp_path / "ours"), metrics(tmp_path / "theirs")
    assert ours[0] == pytest.approx(theirs[0], rel=1e-3) and ours[1] == pytest.approx(theirs[1], rel=0.02)


@pytest.mark.slow
def test_the_run_reuses_the_program_that_its_trial_compiled_and_checked(tmp_path):
    """As on a GPU, but for the device, and with the clock's verdict given."""
    prelude = """
from patchmill.train import race, start
def compiled_once_it_has_passed(net, settings, placement, device, *_):
    assert race.Race(net, settings, placement, device).time("compiled")
    return race.make_plan(net, settings, race.replace(placement, kernels="compiled"), device)
start.quickest_plan = compiled_once_it_has_passed
"""
    flags = "--preset", "tiny", "--identities", 16, "--views", 3, "--steps", 3, *ON_CPU, "--precision", "bf16"
    words = [sys.executable, "-c", prelude + WHOLE, "train", make_corpus(tmp_path, side=64).path, *flags]
    result = subprocess.run([*map(str, words), "--out", tmp_path / "run"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

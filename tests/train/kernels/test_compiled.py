"""`--kernels compiled`, with the real compiler. One test, since each program takes many seconds to build."""

import os
import subprocess
import sys

import numpy as np
import pytest
from training import TINY, make_corpus, metrics, patchmill

FLAGS = *TINY, "--steps", 3, "--dropout", 0, "--optimizer", "sgd", "--wrap", "--blur-pool"


def command(*arguments, **environment):
    """In a fresh process, as a job has it."""
    words = [sys.executable, "-m", "patchmill.tools", *map(str, arguments), "--kernels", "compiled"]
    return subprocess.run(words, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.slow
def test_it_trains_and_embeds_as_the_reference_does_and_the_next_job_builds_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHMILL_CACHE", str(tmp_path / "cache"))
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

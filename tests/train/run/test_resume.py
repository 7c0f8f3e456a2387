import itertools
import json
import os
import re
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from training import (
    TINY,
    assert_same_run,
    make_corpus,
    metrics,
    patchmill,
    start_training,
    wait_for_step,
    write_source,
)

from patchmill.ingest import Corpus, PatchmillError, ingest
from patchmill.ingest.corpus.runs import prune
from patchmill.train import load_model
from patchmill.train.run.checkpoint import Checkpoint
from patchmill.train.step import Trainer

SHORT = [*TINY, "--steps", 6, "--checkpoint-every", 2, "--validate-every", 3]


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("resume")).path


@pytest.fixture(scope="module")
def unbroken(corpus):
    assert patchmill("train", corpus, "--out", corpus.parent / "unbroken", *SHORT) == 0
    return corpus.parent / "unbroken"


def train_until(step, *arguments):
    real = Trainer.step

    def step_or_die(self, batch):
        if batch.step == step:
            raise Killed
        return real(self, batch)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Trainer, "step", step_or_die)
        patchmill("train", *arguments)


def signal_after(step, number, run, *arguments):
    """Signal a real process once its journal has reached `step`."""
    with start_training(*arguments, "--out", run) as process:
        wait_for_step(run, step, process)
        process.send_signal(number)
        process.communicate()
    return process.returncode


@pytest.mark.slow
def test_after_kill_9_the_same_command_ends_as_an_unbroken_run(corpus, tmp_path):
    flags = corpus, *TINY, "--steps", 150, "--checkpoint-every", 3, "--validate-every", 10
    assert patchmill("train", *flags, "--out", tmp_path / "whole") == 0
    for step in 1, 20, 47:
        assert signal_after(step, signal.SIGKILL, tmp_path / "broken", *flags) == -signal.SIGKILL
    assert signal_after(71, signal.SIGTERM, tmp_path / "broken", *flags) == 75
    assert Checkpoint.load(tmp_path / "broken/last.pt").step == metrics(tmp_path / "broken")[-1]["step"] < 150
    assert patchmill("train", *flags, "--out", tmp_path / "broken", "--store", "resident") == 0
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_a_death_at_any_rename_loses_nothing(corpus, unbroken, tmp_path):
    real = os.replace
    for fatal in itertools.count():
        renames, run = itertools.count(), tmp_path / str(fatal)

        def replace_or_die(*paths, renames=renames, fatal=fatal):
            if next(renames) == fatal:
                raise Killed
            real(*paths)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "replace", replace_or_die)
            try:
                patchmill("train", corpus, "--out", run, *SHORT)
                break
            except Killed:
                pass
        assert patchmill("train", corpus, "--out", run, *SHORT) == 0
        assert_same_run(run, unbroken)
    assert fatal >= 10


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
def test_a_damaged_checkpoint_gives_way_to_the_previous_one(corpus, unbroken, tmp_path, capsys, damage):
    train_until(5, corpus, "--out", tmp_path, *SHORT)
    data = bytearray((tmp_path / "last.pt").read_bytes())
    data[data.index(Checkpoint.load(tmp_path / "last.pt").model["project.weight"].numpy().tobytes())] ^= 1
    (tmp_path / "last.pt").write_bytes({"cut": data[:5000], "flipped": data, "empty": b""}[damage])
    with (tmp_path / "metrics.jsonl").open("a") as journal:
        journal.write('{"step": 5, "lo')

    train_until(4, corpus, "--out", tmp_path, *SHORT)
    assert "last.pt is damaged" in capsys.readouterr().err
    assert [Checkpoint.load(tmp_path / name).step for name in ("previous.pt", "last.pt")] == [2, 4]
    assert patchmill("train", corpus, "--out", tmp_path, *SHORT) == 0
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("name", ["best", "last"])
def test_no_other_model_stands_in_for_a_damaged_one(corpus, unbroken, tmp_path, capsys, name):
    run = shutil.copytree(unbroken, tmp_path / "run")
    (run / f"{name}.pt").write_bytes((run / f"{name}.pt").read_bytes()[:5000])
    with pytest.raises(PatchmillError, match=f"{name}.pt is damaged"):
        load_model(run, name)
    if name == "best":
        assert patchmill("train", corpus, "--out", run, *SHORT) == 2
        assert "restore a copy, or delete it" in capsys.readouterr().err
        (run / "best.pt").unlink()
        with pytest.raises(PatchmillError, match=r"has lost its best\.pt"):
            load_model(run)


def test_another_recipe_or_corpus_is_refused_by_name(corpus, unbroken, tmp_path, capsys):
    before = {path: path.read_bytes() for path in unbroken.iterdir()}
    assert patchmill("train", corpus, "--out", unbroken, *SHORT, "--seed", 3, "--dropout", 0) == 2
    assert "--dropout was 0.1 and is now 0.0; --seed was 0 and is now 3" in capsys.readouterr().err
    other = make_corpus(tmp_path, seed=1)
    assert patchmill("train", other.path, "--out", unbroken, *SHORT) == 2
    assert f"fingerprint {Corpus(corpus).fingerprint}, but {other.path} has" in capsys.readouterr().err

    moved = shutil.copytree(corpus, tmp_path / "moved")
    assert patchmill("train", moved, "--out", unbroken, *SHORT, "--checkpoint-every", 5) == 0
    assert "already finished" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in unbroken.iterdir()} == before


@pytest.mark.parametrize("change", ["append", "overwrite"])
def test_a_run_keeps_its_corpus_until_it_finishes_or_is_given_up(corpus, unbroken, tmp_path, capsys, change):
    grown = shutil.copytree(corpus, tmp_path / "corpus", ignore=shutil.ignore_patterns(".run-*"))
    for run in "kept", "pruned":
        train_until(3, grown, "--out", tmp_path / run, *SHORT)
    write_source(tmp_path / "more.h5", views=(3,) * 40)
    ingest(tmp_path / "more.h5", grown, **{change: True})
    assert patchmill("prune", grown) == 0
    assert f"for the unfinished run {tmp_path / 'kept'}" in capsys.readouterr().err
    assert patchmill("train", grown, "--out", tmp_path / "kept", *SHORT) == 0
    assert_same_run(tmp_path / "kept", unbroken)
    assert len(list(grown.glob(".run-*"))) == 1
    assert prune(grown) == 0 < prune(grown, force=True)
    assert patchmill("train", grown, "--out", tmp_path / "pruned", *SHORT) == 2
    assert {"append": "since been pruned", "overwrite": "begun differently"}[change] in capsys.readouterr().err


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"format": "patchmill-checkpoint", "version": 1, "model": Trap()}, tmp_path / "last.pt")
    with pytest.raises(PatchmillError, match="holds code"):
        load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_run_is_extended_with_one_log_and_resumes_exactly(corpus, tmp_path, capsys):
    flags = corpus, *TINY, "--validate-every", 4, "--checkpoint-every", 2, "--out"
    whole = tmp_path / "whole"
    assert patchmill("train", *flags, whole, "--steps", 4) == 0
    before, broken = metrics(whole), shutil.copytree(whole, tmp_path / "broken")
    for refused in ["--steps", 10], ["--steps", 3, "--extend"], ["--steps", 10, "--extend", "--seed", 1]:
        assert patchmill("train", *flags, whole, *refused) == 2
        assert ("--seed was 0" if "--seed" in refused else "--extend lets a run go on") in capsys.readouterr().err

    assert patchmill("train", *flags, whole, "--steps", 10, "--extend") == 0
    assert "from 4 to 10 steps: the learning rate goes on from 0.0006" in capsys.readouterr().err
    rates = [line["learning_rate"] for line in metrics(whole) if "loss" in line]
    assert metrics(whole)[:5] == before and rates[4:] == pytest.approx([6e-4, 5e-4, 4e-4, 3e-4, 2e-4, 1e-4])
    for step in 5, 7:
        train_until(step, *flags, broken, "--steps", 10, "--extend")
    assert patchmill("train", *flags, broken, "--steps", 10) == 0
    assert_same_run(broken, whole)


def test_a_new_runs_validation_does_not_depend_on_its_batch(tmp_path, capsys):
    corpus = make_corpus(tmp_path, views=(4,) * 400, side=8).path
    for identities in 2, 9:
        flags = *TINY, "--steps", 1, "--identities", identities
        assert patchmill("train", corpus, "--out", tmp_path / str(identities), *flags) == 0
        assert "a sample of 160 patches" in capsys.readouterr().err


def test_newer_formats_are_refused(corpus, unbroken, tmp_path, capsys):
    run = shutil.copytree(unbroken, tmp_path / "run")
    torch.save(torch.load(run / "last.pt", weights_only=True) | {"version": 4}, run / "last.pt")
    assert patchmill("train", corpus, "--out", run, *SHORT) == 2
    assert "checkpoint format version 4, which is newer" in capsys.readouterr().err
    (run / "run.json").write_text(json.dumps({"format": "patchmill-run", "version": 4}))
    assert patchmill("train", corpus, "--out", run, *SHORT) == 2
    assert "run format version 4, which is newer" in capsys.readouterr().err


@pytest.mark.parametrize("room", [0, 200, 3000, -1])
def test_a_full_disk_is_named_and_the_run_resumes_once_there_is_room(corpus, unbroken, tmp_path, capsys, room):
    run, limits = tmp_path / "run", resource.getrlimit(resource.RLIMIT_FSIZE)
    if room < 0:  # for everything but the next checkpoint
        train_until(3, corpus, "--out", run, *SHORT)
        room += (run / "last.pt").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        status = patchmill("train", corpus, "--out", run, *SHORT)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2 and re.search(rf"error: {run}\S*: File too large\n$", capsys.readouterr().err)
    assert not list(run.glob(".*"))
    assert patchmill("train", corpus, "--out", run, *SHORT) == 0
    assert_same_run(run, unbroken)

"""A run resumes with what it stored, whichever release stored it and whatever presets and defaults have become."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from training import ON_CPU, OWN_LOSS, OWN_NETWORK, TINY, assert_same_run, make_corpus, metrics, patchmill

from patchmill.ingest import Corpus
from patchmill.train import load_model
from patchmill.train.run.checkpoint import Checkpoint
from patchmill.train.run.folder import RunFolder
from patchmill.train.run.migration import UNSTORED, stored_settings
from patchmill.train.settings import PRESETS, Settings, read_config

DATA = Path(__file__).parents[2] / "data"
ONE_STEP_A_JOB = "--time-limit", "1s"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("stored")).path


@pytest.fixture
def other_defaults(monkeypatch):
    def change():
        for name, value in {"weight_decay": 0.5, "descriptor_length": 7, "masks": "ignore", "wrap": True}.items():
            monkeypatch.setitem(Settings.__init__.__kwdefaults__, name, value)
        for name in PRESETS:
            monkeypatch.setitem(PRESETS, name, {"body": "deep", "temperature": 3.0, "augment": "cartesian"})

    return change


@pytest.mark.parametrize("again", ["the same command", "no settings"])
def test_a_run_outlives_its_preset_and_the_defaults(corpus, tmp_path, other_defaults, again):
    flags = "--preset", "compact", *TINY, "--steps", 4
    assert patchmill("train", corpus, "--out", tmp_path / "whole", *flags) == 0
    assert patchmill("train", corpus, "--out", tmp_path / "broken", *flags, *ONE_STEP_A_JOB) == 75
    other_defaults()
    assert patchmill("train", corpus, "--out", tmp_path / "broken", *(ON_CPU if again == "no settings" else flags)) == 0
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize(("other", "body"), [("precise", "deep"), ("recipe", "recipe")])
def test_another_preset_than_the_runs_own_is_refused(corpus, tmp_path, capsys, other, body):
    assert patchmill("train", corpus, "--out", tmp_path, "--preset", "compact", *TINY, "--steps", 1) == 0
    assert patchmill("train", corpus, "--out", tmp_path, "--preset", other, *TINY, "--steps", 1) == 2
    assert f"--body was light and is now {body}" in capsys.readouterr().err


def test_leaving_out_one_of_two_presets_is_refused(corpus, tmp_path, capsys):
    flags = corpus, "--out", tmp_path, "--preset", "compact", "--steps", 1, *ON_CPU
    assert patchmill("train", *flags, "--preset", "small") == 0
    assert patchmill("train", *flags) == 2
    assert "--views was 2 and is now 10" in capsys.readouterr().err


@pytest.mark.parametrize(("flags", "body"), [([], "light"), (["--steps", 2], "recipe")])
def test_a_run_without_a_checkpoint_keeps_its_settings_unless_others_are_named(corpus, tmp_path, flags, body):
    assert patchmill("train", corpus, "--out", tmp_path, "--preset", "compact", *TINY, "--steps", 1) == 0
    for checkpoint in tmp_path.glob("*.pt"):
        checkpoint.unlink()
    assert patchmill("train", corpus, "--out", tmp_path, *flags, *ON_CPU) == 0
    assert Checkpoint.load(tmp_path / "last.pt").settings.body == body


@pytest.mark.parametrize(("flag", "code"), [("--network", OWN_NETWORK), ("--loss", OWN_LOSS)])
def test_code_that_only_the_checkpoint_names_is_never_run(corpus, tmp_path, capsys, flag, code):
    flags = corpus, "--out", tmp_path, *TINY, "--steps", 2
    assert patchmill("train", *flags, flag, code, *ONE_STEP_A_JOB) == 75
    assert patchmill("train", *flags) == 2
    assert f"never runs code; give {flag} again" in capsys.readouterr().err
    assert patchmill("train", *flags, flag, code) == 0


@pytest.mark.parametrize("sample", ["run-v1", "run-v2", "run-v3"])
@pytest.mark.parametrize("again", ["its config", "no settings"])
def test_a_stored_run_opens_and_resumes_with_its_recorded_losses(tmp_path, other_defaults, sample, again):
    other_defaults()
    stored = shutil.copytree(DATA / sample, tmp_path / "stored")
    run, expected = stored / "run", json.loads((stored / "expected.json").read_text())
    patches = torch.from_numpy(Corpus(stored / "corpus")[0].patches[:1, None])
    np.testing.assert_allclose(load_model(run)(patches).detach()[0, :8], expected["descriptor"], atol=1e-5)
    settings = Checkpoint.load(run / "last.pt").settings
    assert RunFolder(run).settings() == settings

    flags = ["--config", run / "settings.toml"] if again == "its config" else []
    assert patchmill("train", stored / "corpus", "--out", run, *flags, *ON_CPU) == 0
    assert [line["loss"] for line in metrics(run) if "loss" in line] == pytest.approx(expected["losses"], 1e-3)
    assert RunFolder(run).settings() == Checkpoint.load(run / "last.pt").settings == settings


def test_a_run_that_does_not_name_its_preset_outlives_it_too(tmp_path, other_defaults):
    other_defaults()
    stored = shutil.copytree(DATA / "run-v2", tmp_path / "stored")
    assert patchmill("train", stored / "corpus", "--out", stored / "run", "--preset", "compact", *ON_CPU) == 0


def test_every_setting_that_the_first_format_lacks_is_migrated():
    first = read_config(DATA / "run-v1/run/settings.toml")
    assert first.keys() | UNSTORED.keys() == {setting.name for setting in fields(Settings)}
    assert stored_settings(first).validation_patches == 64
    assert stored_settings(first | {"head": "upright"}).max_rotation == 6

"""A model meets only its own kind of patch, and what is merely assumed refuses nothing."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from looking import log_polar
from PIL import Image
from track_files import references, save_tracks
from training import TINY, patchmill

from patchmill.features import describe
from patchmill.ingest import PatchmillError, ingest
from patchmill.pipeline import Batches
from patchmill.train import load_model, score
from patchmill.train.run.checkpoint import Checkpoint

SHORT = [*TINY, "--steps", 2]


def smooth(seed, side):
    coarse = np.random.default_rng(seed).random((side // 4, side // 4), np.float32)
    return np.asarray(Image.fromarray(coarse).resize((side, side), Image.BICUBIC))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    rng = np.random.default_rng(0)
    sources = {
        "rings": log_polar(40),
        "squares": np.stack([smooth(seed, 16) for seed in range(40)]),
        "noise": rng.random((40, 16, 16)),
    }
    for name, patches in sources.items():
        views = np.float32(patches.repeat(2, 0) + rng.normal(0, 0.02 * patches.std(), (80, 16, 16)))
        np.savez(folder / f"{name}.npz", patches=views, labels=np.arange(80) // 2)
        ingest(folder / f"{name}.npz", folder / name)
    for name, said in {
        "own": {"radii": (0.5, 16)},
        "wide": {"radii": (2, 64)},
        "small": {"size": 8},
    }.items():
        ingest(folder / "rings.npz", folder / name, **said)
    ingest(folder / "noise.npz", folder / "declared", geometry="cartesian")
    save_tracks(folder / "wide.tracks", {"a1": references(np.arange(1, 9), 0)}, scale=64.0)
    assert patchmill("train", folder / "own", "--out", folder / "run", "--preset", "compact", *SHORT) == 0
    assert patchmill("export", folder / "run", "--out", folder / "model.onnx", "--threshold", 0.5) == 0
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.mark.parametrize(
    ("corpus", "message"),
    [
        ("wide", "radii 0.5,16, but wide has log-polar patches of radii 2,64"),
        ("declared", "but declared has Cartesian patches"),
        ("squares", "If they only look so"),
        ("small", "takes 16x16 patches, but those of small are 8x8"),
    ],
)
def test_every_way_to_use_a_model_refuses_other_patches(tmp_path, capsys, corpus, message):
    commands = [["train", corpus, "--init", "run", "--out", tmp_path / "runs/new", *SHORT]]
    for model in "run", "model.onnx":
        commands += [["eval", model, corpus], ["embed", model, corpus, "--out", tmp_path / "d.npy"]]
        commands += [["report", model, "--corpus", corpus, "--out", tmp_path / "report.html"]]
    for command in commands:
        assert patchmill(*command) == 2
        assert message in capsys.readouterr().err
    with pytest.raises(PatchmillError, match=message):
        score(load_model("run"), corpus)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("source", "message"), [("wide.tracks", "radii 2,64"), ("squares.npz", "has Cartesian")])
def test_a_source_is_compared_as_its_corpus_would_be(tmp_path, capsys, source, message):
    assert patchmill("embed", "run", source, "--size", 16, "--out", tmp_path / "d.npy") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("patches", ["rings", "noise", "rings.npz", "noise.npz"])
def test_what_is_unknown_or_only_assumed_is_not_refused(tmp_path, patches):
    assert patchmill("embed", "run", patches, "--out", tmp_path / "d.npy") == 0
    assert len(np.load(tmp_path / "d.npy")) == 80


@pytest.mark.parametrize(
    ("corpus", "flags"),
    [
        ("own", "--preset cartesian"),
        ("rings", "--head grid"),
        ("own", "--augment cartesian"),
        ("declared", "--preset compact"),
        ("declared", "--wrap"),
        ("squares", "--head fourier"),
        ("squares", "--augment log-polar-mild"),
    ],
)
def test_settings_for_the_other_geometry_are_refused(tmp_path, capsys, corpus, flags):
    assert patchmill("train", corpus, "--out", tmp_path / "run", *SHORT, *flags.split()) == 2
    assert f"use --preset {'compact' if corpus in ('own', 'rings') else 'cartesian'}" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_batches_refuse_an_augmentation_for_the_other_geometry():
    with pytest.raises(PatchmillError, match="the augmentation cartesian is for Cartesian patches"):
        Batches("own", augment="cartesian")


def test_a_model_does_not_record_what_ingest_only_assumed(tmp_path):
    assert patchmill("train", "noise", "--out", tmp_path, "--preset", "compact", *SHORT) == 0
    for corpus in "noise", "own", "declared":
        assert patchmill("eval", tmp_path, corpus, "--split", "train") == 0


def test_a_stored_run_with_settings_for_the_other_geometry_resumes_and_describes(tmp_path):
    run, flags = tmp_path / "run", ["--out", tmp_path / "run", *SHORT]
    ingest("rings.npz", tmp_path / "as-squares", geometry="cartesian")
    assert patchmill("train", tmp_path / "as-squares", *flags, "--head", "grid", "--time-limit", "1s") == 75
    stored, facts = Checkpoint.load(run / "last.pt"), Checkpoint.load(Path("run/last.pt")).corpus
    shutil.rmtree(run)
    run.mkdir()
    (run / "last.pt").write_bytes(replace(stored, corpus=facts).to_bytes())
    assert patchmill("train", "own", *flags) == 0
    assert describe(run, smooth(0, 64), [[32, 32, 2]])[1].shape == (1, 128)


def test_a_run_does_not_resume_on_its_pixels_under_the_other_geometry(tmp_path, capsys):
    flags = "--out", tmp_path / "run", *SHORT
    assert patchmill("train", "declared", *flags, "--time-limit", "1s") == 75
    assert patchmill("train", ingest("noise.npz", tmp_path / "anew", geometry="log-polar").path, *flags) == 2
    assert "give its own corpus" in capsys.readouterr().err

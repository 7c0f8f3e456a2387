"""Slips of a person at the command line. Each is named, and nothing is lost."""

import numpy as np
import pytest
from PIL import Image
from training import TINY, patchmill, write_source


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slips")
    for name, views in ("train.h5", (4, 4)), ("val.h5", (3, 5)):
        write_source(folder / name, views=views * 15)  # the same identities in both
    sources = folder / "train.h5", folder / "val.h5"
    assert patchmill("ingest", *sources, "--out", folder / "corpus", "--trust-identities") == 0
    flags = *TINY, "--steps", 1, "--validate-every", 0
    assert patchmill("train", folder / "corpus", "--out", folder / "run", *flags) == 0
    np.save(folder / "patches.npy", np.zeros((3, 16, 16), np.float32))
    Image.new("L", (16, 16)).save(folder / "a.png")
    (folder / "list.csv").write_text("path,label\na.png,1\na.png,#REF!\n")
    (folder / "model.onnx").write_bytes(b"\x08\x07")
    (folder / "preset.toml").write_text("preset = 'best'")
    return folder


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("embed run val.h5 --out patches.npy", "patches.npy was not written by this command"),
        ("embed run val.h5 --out val.h5", "val.h5 is the source"),
        ("embed run corpus --out d.npy --labels list.csv", "list.csv was not written by this command"),
        ("eval model.onnx corpus", "cannot load model.onnx"),
        ("embed model.onnx corpus --out d.npy", "cannot load model.onnx"),
        ("train run --out corpus", "run is a run, where a corpus belongs"),
        ("eval nope corpus", "nope does not exist"),
        ("eval corpus run", "the run comes first"),
        ("train corpus --out corpus --preset small --device cpu", "corpus is a corpus"),
        ("train corpus --out other --config preset.toml", "give --preset on the command line"),
        (
            "ingest list.csv --out other",
            "line 3: the label #REF! was rounded by a spreadsheet, or is one of its errors",
        ),
        ("synth --out blobs.jld2", "cannot write .jld2"),
        ("show corpus --run run --step 2 --out sheet.png", "has only 1 steps"),
    ],
)
def test_a_slip_is_refused_and_changes_no_file(folder, monkeypatch, capsys, command, message):
    def files():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    monkeypatch.chdir(folder)
    before = files()
    assert patchmill(*command.split()) == 2
    assert message in capsys.readouterr().err and files() == before


def test_a_shard_size_needs_its_unit(capsys):
    with pytest.raises(SystemExit):
        patchmill("ingest", "a.h5", "--out", "corpus", "--shard-size", 256)
    assert "like 256MB" in capsys.readouterr().err


def test_embed_replaces_its_own_output(folder, tmp_path):
    outputs = "--out", tmp_path / "d.npy", "--labels", tmp_path / "labels.csv"
    for split, rows in (["--split", "val"], 140), (["--split", "val"], 140), (["--overwrite"], 280):
        assert patchmill("embed", folder / "run", folder / "corpus", *outputs, *split) == 0
        assert len(np.load(tmp_path / "d.npy")) == rows


def test_eval_and_the_report_say_when_val_was_trained_on(folder, tmp_path, capsys):
    assert patchmill("eval", folder / "run", folder / "corpus") == 0
    assert "30 of its identities are in train too" in capsys.readouterr().err
    assert patchmill("report", folder / "run", "--out", tmp_path / "report.html") == 0
    assert "30 of its identities are in train too" in (tmp_path / "report.html").read_text()

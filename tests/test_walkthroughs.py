"""The manual's walk-throughs, with the commands and programs as their pages have them, but with less training."""

import json
import re
import shlex
from pathlib import Path

import h5py
import numpy as np
import onnxruntime
import pytest
from photo_scenes import Room, plain_photos, save
from theirs import BLOBS, DEGREES, save_their_model, save_their_tracks
from training import ON_CPU, metrics, patchmill

from patchmill.ingest import Corpus

DOCS = Path(__file__).parent.parent / "docs"
PAGE = (DOCS / "reference/tracks.md").read_text()
SMALL = "--width", 4, "--identities", 6, "--views", 3, *ON_CPU


def follow(page, **shorter):
    """Run a page from top to bottom, and return its variables. `shorter` has more flags for some commands."""
    variables = {}
    for language, block in re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", (DOCS / page).read_text()):
        if language == "python":
            exec(block, variables)
            continue
        for _, command, *words in map(shlex.split, block.splitlines()):
            assert patchmill(command, *words, *shorter.get(command, ())) == 0, command
    return variables


def test_the_patches_page_leads_to_a_model_in_onnx_runtime(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = follow("patches.md", synth=["--identities", 20, "--confusers", 8], train=[*SMALL, "--steps", 4])
    assert variables["descriptors"].shape == (10, 128) and variables["matches"].diagonal().all()
    assert np.load("descriptors.npy").shape == (20 * 10 + 8, 128)


def test_the_photos_page_leads_to_a_reconstruction(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    room = Room("PINHOLE", zoom=2)
    plain_photos(tmp_path / "photos", range(4))
    room.project(tmp_path / "fountain")
    for n, name in enumerate("abcd"):
        save(tmp_path / f"scene/{name}.jpg", room.photo(n), quality=95)
    variables = follow("photos.md", train=["--identities", 48, "--steps", 10, *ON_CPU])
    assert len(variables["points_a"]) > 100 and variables["models"][0].num_reg_images() == 4
    assert "RootSIFT" in capsys.readouterr().out


def test_the_tracks_page_leads_to_what_its_julia_reads(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_their_tracks(tmp_path / "real.tracks")
    save_their_tracks(tmp_path / "new.tracks", later=True)
    save_their_model("theirs.onnx")
    for command in map(shlex.split, re.findall("^patchmill (.*)", PAGE, re.MULTILINE)):
        shorter = (*SMALL, "--epochs", 1 + ("--extend" in command)) if command[0] == "train" else ()
        assert patchmill(*command, *shorter) == 0, command
        printed = capsys.readouterr().out
        assert command[0] != "eval" or ("From 12 references to 36 image patches" in printed and "\n  60-70 " in printed)
    assert "theirs.onnx" in Path("report.html").read_text()
    assert [metrics(tmp_path / run)[-1]["step"] for run in ("run", "present", "round2")] == [4, 2, 2]
    corpus = Corpus("corpus")
    assert corpus.views[corpus.identities("val")].tolist() == [1 + 2 * len(DEGREES)] * 2 * BLOBS

    facts = json.loads(Path("model.json").read_text())
    assert set(re.findall(r'facts\["(\w+)"\]', PAGE)) <= facts.keys()
    assert (facts["inner_radius_sigmas"], facts["outer_radius_sigmas"]) == (2, 96)
    given, taken = re.search(r'model\(Dict\("(\w+)" => input\)\)\["(\w+)"\]', PAGE).groups()
    session = onnxruntime.InferenceSession("model.onnx")
    with h5py.File("real.tracks") as file:

        def describe(*sequences):
            patches = np.concatenate([file[f"sequences/{name}/tracks/patches"] for name in sequences])
            return session.run([taken], {given: patches.swapaxes(1, 2)[:, None]})[0]

        detections, references = describe("clip0_08d", "clip0_5b6"), describe("08d", "5b6")
    own = references.reshape(2, 1, BLOBS, -1).repeat(len(DEGREES), 1).reshape(detections.shape)
    assert np.sort((detections * own).sum(1))[1] == pytest.approx(facts["threshold"], abs=1e-3)  # 35 of 36 reach it

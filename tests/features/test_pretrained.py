"""The models that go by a name: `pretrained`, wherever a model works, and `rootsift`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import h5py
import numpy as np
import onnxruntime
import pytest
import torch
from photo_scenes import Room, painting, plain_photos, save, sequence
from training import ON_CPU, patchmill

from patchmill.features import describe, describe_photos, match, open_model
from patchmill.ingest import PatchmillError
from patchmill.ingest.base.model_names import PRETRAINED_CHECKPOINT, PRETRAINED_FOLDER
from patchmill.train import export_onnx, load_model
from patchmill.train.run import checkpoint
from patchmill.train.run.checkpoint import Checkpoint

IMAGE = painting(3, (400, 300))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, room = tmp_path_factory.mktemp("named"), Room("PINHOLE", zoom=2)
    for n, name in enumerate("ab"):
        save(folder / f"photos/{name}.jpg", room.photo(n), quality=95)
    assert patchmill("cut", plain_photos(folder / "plain", range(2)), "--out", folder / "corpus") == 0
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))


def printed_json(capsys, *arguments):
    capsys.readouterr()
    assert patchmill(*arguments, "--json") == 0
    return json.loads(capsys.readouterr().out)


def refusal(capsys, *arguments):
    assert patchmill(*arguments) == 2
    return capsys.readouterr().err.splitlines()[-1]


def test_the_package_holds_one_small_model_in_two_files():
    assert sum(file.stat().st_size for file in PRETRAINED_FOLDER.iterdir()) <= 2_000_000
    assert not Checkpoint.load(PRETRAINED_CHECKPOINT).optimizer
    (ours, by_onnx), (theirs, by_torch) = (describe(model, IMAGE) for model in ("pretrained", load_model("pretrained")))
    np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_allclose(by_onnx, by_torch, atol=1e-4)
    assert open_model("pretrained").detector == "corners"


@pytest.mark.parametrize(("degrees", "zoom", "fewest"), [(90, 1, 300), (37, 1, 150), (180, 1, 300), (0, 2, 50)])
def test_it_matches_at_any_rotation_and_across_a_zoom_of_two(degrees, zoom, fewest):
    warp = cv2.getRotationMatrix2D((199.5, 149.5), degrees, zoom)
    warp[:, 2] += 200.5, 250.5  # into the middle of a frame that holds it all
    other = cv2.warpAffine(IMAGE, warp, (800, 800), flags=cv2.INTER_CUBIC, borderValue=128)
    (first, ours), (second, theirs) = (describe("pretrained", image, max_keypoints=1000) for image in (IMAGE, other))
    i, j = match(ours, theirs).pairs.T
    correct = np.hypot(*(first[i, :2] @ warp[:, :2].T + warp[:, 2] - second[j, :2]).T) < 3
    assert correct.sum() >= fewest and correct.mean() > 0.7


def test_eval_scores_it_above_root_sift_which_is_listed_once(capsys):
    Room("PINHOLE", photos=2, step=0.4).project(sequence(Path("scenes/wall")).parent / "room")
    words = "scenes", "--max-keypoints", 200
    scenes = printed_json(capsys, "eval", "rootsift", "pretrained", *words)["scenes"]
    for scene in scenes.values():
        assert list(scene["right"]) == ["RootSIFT", "upright RootSIFT", "pretrained"] and not scene["learnt_by"]
    assert scenes["room"]["right"]["pretrained"] > scenes["room"]["right"]["RootSIFT"] > 50
    at_blobs = printed_json(capsys, "eval", "pretrained", *words, "--detector", "sift")["scenes"]["room"]["right"]
    assert at_blobs["RootSIFT"] == scenes["room"]["right"]["RootSIFT"]
    assert at_blobs["pretrained"] != scenes["room"]["right"]["pretrained"]


def test_it_is_opened_once_without_torch_for_any_threads_and_works_after_a_fork():
    program = """
import multiprocessing, sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np, onnxruntime
from patchmill.features import describe, open_model
from patchmill.tools.cli import main

sessions, create = [], onnxruntime.InferenceSession
onnxruntime.InferenceSession = lambda *given, **options: sessions.append(1) or create(*given, **options)

def descriptors(model):
    return describe(model or opened, "photos/a.jpg", max_keypoints=100)[1]

first, *others = ThreadPoolExecutor(4).map(descriptors, ["pretrained"] * 6)
assert len(sessions) == 1
opened = open_model("pretrained", device="cpu", threads=3)
others.append(descriptors(None))
with multiprocessing.get_context("fork").Pool(2) as pool:
    others += pool.map(descriptors, ["pretrained", None])
assert all(np.allclose(first, other, atol=1e-2) for other in others)

assert main("draw pretrained photos/a.jpg photos/b.jpg --out matches.png --max-keypoints 200".split()) == 0
assert main("describe pretrained photos/ --out features.h5 --max-keypoints 200".split()) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)


def test_onnx_runtime_keeps_no_record_for_its_makers(tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    for name in "HOME", "XDG_CACHE_HOME":
        monkeypatch.setenv(name, str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    words = "describe", "pretrained", "photos/a.jpg", "--out", "features.h5", "--max-keypoints", "20"
    subprocess.run([sys.executable, "-m", "patchmill.tools", *words], check=True, timeout=300)
    assert not list((tmp_path / "home").iterdir())


@pytest.mark.gpu
def test_a_gpu_that_only_torch_can_use_runs_its_checkpoint(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    model, on_cpu = open_model("pretrained", device="cuda", precision="fp32"), open_model("pretrained", device="cpu")
    assert model.device.startswith("cuda") and (model.name, model.metadata) == ("pretrained", on_cpu.metadata)
    np.testing.assert_allclose(*(describe(way, IMAGE, max_keypoints=20)[1] for way in (model, on_cpu)), atol=1e-3)


def test_it_is_scored_embedded_reported_and_exported(capsys):
    assert printed_json(capsys, "eval", "pretrained", "corpus")["top1"] > 0.8
    assert patchmill("report", "pretrained", "--corpus", "corpus", "--patches", 64, "--out", "report.html") == 0
    assert patchmill("export", "pretrained", "--out", "model.onnx") == 0
    facts, shipped = json.loads(Path("model.json").read_text()), open_model("pretrained").metadata
    assert (facts["detector"], facts["threshold"]) == ("corners", float(shipped["threshold"]))
    for model in "pretrained", "model.onnx":  # they are one model, so the second may replace the first's files
        assert patchmill("embed", model, "corpus", "--split", "val", "--out", "descriptors.npy") == 0
        assert describe_photos(model, "photos", "features.h5", max_keypoints=20) == {"a.jpg": 20, "b.jpg": 20}


def test_a_run_from_it_needs_no_flags_reads_it_once_and_resumes_without_it(monkeypatch, capsys):
    read, load = [], Checkpoint.load
    monkeypatch.setattr(Checkpoint, "load", lambda path: read.append(path) or load(path))
    words = "train", "corpus", "--out", "run", "--init", "pretrained", "--steps", 2, *ON_CPU
    assert patchmill(*words, "--time-limit", "1s") == 75 and read.count(PRETRAINED_CHECKPOINT) == 1
    assert "not inherited" not in capsys.readouterr().err
    assert load(Path("run/last.pt")).settings.learning_rate < load(PRETRAINED_CHECKPOINT).settings.learning_rate
    monkeypatch.setattr(checkpoint, "PRETRAINED_CHECKPOINT", Path("gone.pt"))
    assert patchmill(*words) == 0 and open_model("run").detector == "corners"


def test_a_folder_of_that_name_comes_first_and_says_so(capsys):
    Path("pretrained").mkdir()
    assert "hides the model" in refusal(capsys, "describe", "pretrained", "photos", "--out", "features.h5")
    shutil.copy(PRETRAINED_CHECKPOINT, "pretrained")
    assert open_model("pretrained").checkpoint is not None


def test_a_model_without_a_record_keeps_to_sift_and_the_flag_overrides_either():
    net = load_model("pretrained")
    corners = describe(net, IMAGE, max_keypoints=50)[0]
    del net.trained_on["detector"]
    export_onnx(net, "old.onnx", threshold=0.5)
    blobs = describe("pretrained", IMAGE, max_keypoints=50, detector="sift")[0]
    assert not corners[:, 3].any() and blobs[:, 3].all()
    np.testing.assert_array_equal(describe("old.onnx", IMAGE, max_keypoints=50)[0], blobs)
    np.testing.assert_array_equal(describe("old.onnx", IMAGE, max_keypoints=50, detector="corners")[0], corners)
    with pytest.raises(PatchmillError, match="corners have none"):
        describe(torch.nn.Flatten(), IMAGE, size=4, radii=(0, 6), detector="corners")


def test_a_newcomers_slips_are_named(capsys):
    assert "`patchmill describe` makes one" in refusal(capsys, "match", "photos", "--out", "matches.h5")
    assert "`patchmill cut photos --out CORPUS`" in refusal(capsys, "train", "photos", "--out", "run")
    words = "photos", "--out", "features.h5", "--max-keypoints", 20
    assert patchmill("describe", "pretrained", *words) == 0
    assert "holds the features of pretrained" in refusal(capsys, "describe", "rootsift", *words)
    assert patchmill("draw", "pretrained", "photos/a.jpg", save(Path("blank.png"), 0 * IMAGE), "--out", "m.png") == 0
    assert "no keypoints in blank.png" in capsys.readouterr().err


def test_features_of_another_detector_are_not_replaced(capsys):
    words = "describe", "pretrained", "photos", "--out", "features.h5", "--max-keypoints", 20
    assert patchmill(*words, "--detector", "sift") == 0 and "--detector sift" in refusal(capsys, *words)
    with h5py.File("features.h5", "r+") as file:
        del file.attrs["patchmill"]  # as the first release wrote it
    assert "SIFT's keypoints" in refusal(capsys, *words)
    assert patchmill(*words, "--detector", "sift") == 0


def test_points_without_a_scale_get_that_of_the_finest_corners():
    keypoints, wanted = describe("pretrained", IMAGE, max_side=200)
    finest = np.isclose(keypoints[:, 2], keypoints[:, 2].min(), rtol=0.01)
    for points in keypoints[finest, :2], keypoints[finest, None, :2]:  # as cv2.goodFeaturesToTrack gives them
        np.testing.assert_allclose(describe("pretrained", IMAGE, points, max_side=200)[1], wanted[finest], atol=0.02)
    with h5py.File("theirs.h5", "w") as file:
        file["a.png/keypoints"] = keypoints[finest, :2]
    describe_photos("pretrained", save(Path("a.png"), IMAGE), "ours.h5", keypoints="theirs.h5", max_side=200)
    with h5py.File("ours.h5") as file:
        np.testing.assert_allclose(file["a.png/descriptors"][:].T, wanted[finest], atol=0.02)
    with pytest.raises(PatchmillError, match="the scale σ"):
        describe("rootsift", IMAGE, keypoints[:, :2])


def test_root_sift_is_opencvs_own_at_any_of_its_keypoints():
    sift = cv2.SIFT.create(enable_precise_upscale=True)
    points, histograms = sift.detectAndCompute(IMAGE, None)
    wanted, large = np.sqrt(histograms / histograms.sum(1, keepdims=True)), [point.size > 8 for point in points]
    for chosen in np.arange(len(points)), np.flatnonzero(large):
        found = describe("rootsift", IMAGE, [points[n] for n in chosen])[1]
        assert np.quantile((found * wanted[chosen]).sum(1), 0.02) > 0.9999
    assert describe("rootsift", IMAGE, max_keypoints=100)[1].shape == (100, 128)
    assert np.isfinite(describe("rootsift", IMAGE, [[9, 9, 5000]])[1]).all()


def test_root_sift_works_on_photos_and_cartesian_patches_and_is_refused_elsewhere(capsys):
    words = "describe", "rootsift", "photos", "--out", "features.h5", "--max-keypoints", 200
    assert patchmill(*words) == patchmill(*words) == 0
    assert patchmill("draw", "rootsift", "photos/a.jpg", "photos/b.jpg", "--out", "matches.png") == 0
    assert patchmill("cut", "plain", "--out", "square", "--geometry", "cartesian", "--identities", 60) == 0
    scores = printed_json(capsys, "eval", "pixels", "rootsift", "square")["models"]
    assert scores["rootsift"]["map"] > scores["pixels"]["map"]

    assert "SIFT's detector" in refusal(capsys, *words, "--detector", "corners")
    assert "score it on photos" in refusal(capsys, "eval", "rootsift", "corpus")
    assert "Cartesian patches" in refusal(capsys, "embed", "rootsift", "corpus", "--out", "descriptors.npy")
    assert "is a baseline" in refusal(capsys, "export", "rootsift", "--out", "model.onnx")
    assert "is a baseline" in refusal(capsys, "train", "corpus", "--out", "run", "--init", "rootsift")

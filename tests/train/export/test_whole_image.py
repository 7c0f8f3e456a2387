"""`export --whole-image`, held to `describe` and to what COLMAP 4 does with ALIKED's file."""

import hashlib
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from photo_scenes import painting, save
from torch import nn
from training import patchmill

from patchmill.features import describe, open_model
from patchmill.ingest import PatchmillError
from patchmill.ingest.base.model_names import PRETRAINED_CHECKPOINT
from patchmill.train import DescriptorNet, export_onnx, load_model
from patchmill.train.export.whole_image import extractor
from patchmill.train.run.checkpoint import Checkpoint

ROOT = Path(__file__).parents[3]
STORED = ROOT / "tests/data/whole-image-v1"
PHOTO = painting(0, (331, 250))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    out = tmp_path_factory.mktemp("whole") / "extractor.onnx"
    assert patchmill("export", "pretrained", "--whole-image", "--out", out) == 0
    return out


@pytest.fixture(scope="module")
def session(file):
    return opened(file)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def opened(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options)


def run(session, photo, most=300, min_score=0.2):
    """Pixels, descriptors and scores."""
    image = np.broadcast_to(np.atleast_3d(photo), (*photo.shape[:2], 3)).transpose(2, 0, 1)[None] / np.float32(255)
    given = {"image": image, "max_keypoints": np.array(most), "min_score": np.array(min_score, np.float32)}
    (keypoints,), (descriptors,), (scores,) = session.run(None, given)
    return (keypoints + 1) / 2 * np.subtract(photo.shape[1::-1], 1), descriptors, scores


def agreement(found, wanted, pixels=0.05, cosine=0.995):
    """The share of the keypoints that both have, with the same descriptors."""
    near = np.linalg.norm(wanted[0][:, None, :2] - found[0], axis=2) < pixels
    return (near & (wanted[1] @ found[1].T > cosine)).any(1).sum() / max(near.shape)


def refusal(capsys, *arguments):
    assert patchmill(*arguments) == 2
    return capsys.readouterr().err.splitlines()[-1]


PHOTOS = {
    "odd": lambda: PHOTO,
    "portrait": lambda: PHOTO.T[:320, :224],
    "colour": lambda: np.stack([PHOTO, PHOTO[::-1], PHOTO[:, ::-1]], 2),
    "tiny": lambda: PHOTO[:50, :45],
    "dim": lambda: 10 + PHOTO // 16,
    "half faint": lambda: np.vstack([PHOTO[:40], 100 + PHOTO[40:] // 20]),
    "wide": lambda: cv2.resize(PHOTO[:60], (1777, 301)),
    "tall": lambda: cv2.resize(PHOTO[:, :12], (203, 5003)),
}


@pytest.mark.parametrize("kind", PHOTOS)
def test_it_gives_what_describe_gives(session, kind):
    photo = PHOTOS[kind]()
    found, wanted = run(session, photo), describe("pretrained", photo, max_keypoints=300)
    assert len(found[0]) == len(wanted[0]) and agreement(found, wanted, pixels=0.1) > 0.97
    np.testing.assert_allclose(np.linalg.norm(found[1], axis=1), 1, atol=1e-5)


@pytest.mark.parametrize("photo", [0 * PHOTO, 0 * PHOTO[:64] + 200, PHOTO[:1, :1], PHOTO[:1], PHOTO[:, :5]])
def test_a_photo_without_corners_gives_empty_arrays(session, photo):
    assert [values.shape for values in run(session, photo)] == [(0, 2), (0, 128), (0,)]


def test_each_corner_of_a_chessboard_is_found_once_a_level(session):
    board = np.uint8((np.indices((120, 160)) // 40).sum(0) % 2 * 255)
    points, descriptors, _ = run(session, board)
    inner = np.array([(x - 0.5, y - 0.5) for x in (40, 80, 120) for y in (40, 80)])
    assert (np.linalg.norm(inner[:, None] - points, axis=2).min(1) < 4).all()
    assert len(np.unique(np.hstack([points, descriptors]), axis=0)) == len(points)


def test_the_strongest_come_first_and_colmaps_default_score_keeps_them_all(session):
    points, descriptors, scores = run(session, PHOTO, 2**62)
    assert agreement((points, descriptors), describe("pretrained", PHOTO)) > 0.99
    assert (np.diff(scores) <= 0).all() and 0.2 < scores[-1] < scores[0] < 1
    for most, min_score, count in (0, 0, 0), (-1, 0, 0), (1, 0, 1), (257, 0, 257), (999, scores[40], 41), (9, 1, 0):
        np.testing.assert_allclose(run(session, PHOTO, most, min_score)[1], descriptors[:count], atol=1e-5)


def test_it_declares_what_colmap_asserts_and_needs_only_standard_operators(file, session):
    assert [(put.name, put.type, put.shape) for put in (*session.get_inputs(), *session.get_outputs())] == [
        ("image", "tensor(float)", [1, 3, "height", "width"]),
        ("max_keypoints", "tensor(int64)", []),
        ("min_score", "tensor(float)", []),
        ("keypoints", "tensor(float)", [1, "count", 2]),
        ("descriptors", "tensor(float)", [1, "count", 128]),
        ("scores", "tensor(float)", [1, "count"]),
    ]
    model = onnx.load(file)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)] and not model.functions
    names = [node.name for node in model.graph.node if node.op_type != "Identity"]
    assert len(set(names)) == len(names), "ONNX Runtime 1.21 names the nodes that it fuses after these"


def test_colmaps_padding_changes_only_keypoints_near_the_seam(session):
    padded = np.pad(PHOTO, [(0, -side % 32) for side in PHOTO.shape], "edge")
    found, wanted = run(session, padded, 4096)[:2], describe("pretrained", PHOTO)
    assert (found[0] + 0.5 >= PHOTO.shape[::-1]).any(1).mean() < 0.03  # those that COLMAP drops
    far = [[values[(side[0][:, :2] < [200, 120]).all(1)] for values in side] for side in (found, wanted)]
    assert agreement(*far) > 0.99


def test_the_manuals_lines_run_it(file):
    shutil.copy(file, "extractor.onnx")
    save(Path("a.jpg"), PHOTOS["colour"]())
    variables = {}
    exec(re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/reference/export.md").read_text())[1], variables)
    wanted = describe("pretrained", variables["photo"], max_keypoints=2048)
    assert agreement((variables["pixels"], variables["descriptors"][0]), wanted) > 0.97


def test_its_json_repeats_its_metadata(file, session):
    facts, metadata = json.loads(file.with_suffix(".json").read_text()), session.get_modelmeta().custom_metadata_map
    assert facts["onnx_sha256"] == hashlib.sha256(file.read_bytes()).hexdigest()
    assert facts["patchmill_kind"] == metadata["patchmill_kind"] == "whole-image" and "axes" not in facts
    assert facts["threshold"] == float(metadata["threshold"]) == float(open_model("pretrained").metadata["threshold"])


def test_other_patches_masks_and_fp16_work_from_python():
    torch.manual_seed(0)
    net = DescriptorNet(channels=2, size=(16, 8), body="tiny", width=4, descriptor_length=16).eval()
    net.trained_on = {"log_polar": True, "radii": (1, 24), "detector": "corners", "fingerprint": "0"}
    export_onnx(net, "small.onnx", threshold=0.5, precision="fp16", whole_image=True)
    assert agreement(run(opened("small.onnx"), PHOTO), describe(net, PHOTO, max_keypoints=300)) > 0.97


def test_a_file_that_differs_from_describe_is_not_written(monkeypatch):
    cut = extractor.cut
    monkeypatch.setattr(extractor, "cut", lambda image, points, *others: cut(image, points + 0.5, *others))
    with pytest.raises(PatchmillError, match="failed its check"):
        export_onnx(load_model("pretrained"), "off.onnx", threshold=0.5, whole_image=True)
    assert not list(Path().iterdir())


def test_models_that_it_would_not_suit_are_refused(capsys):
    words = "--whole-image", "--out", "extractor.onnx"
    checkpoint = Checkpoint.load(PRETRAINED_CHECKPOINT)
    Path("sift.pt").write_bytes(replace(checkpoint, corpus=checkpoint.corpus | {"detector": "sift"}).to_bytes())
    assert re.search("learnt SIFT's keypoints.*--detector corners", refusal(capsys, "export", "sift.pt", *words))
    assert "records corners and radii" in refusal(capsys, "export", ROOT / "tests/data/run-v2/run", *words)
    assert "no mask" in refusal(capsys, "export", "pretrained", "--channels", 2, *words)
    with pytest.raises(PatchmillError, match="records corners and radii"):
        export_onnx(nn.Flatten(), "extractor.onnx", size=8, whole_image=True)
    assert not list(Path().glob("extractor*"))


def test_the_stored_file_runs_as_it_did_and_is_no_model_for_commands(capsys):
    stored, photo = STORED / "extractor.onnx", ROOT / "tests/data/shipped-v1/photos/a.png"
    with np.load(STORED / "expected.npz") as expected:
        wanted = expected["keypoints"], expected["descriptors"]
    assert agreement(run(opened(stored), cv2.imread(str(photo), cv2.IMREAD_GRAYSCALE), 20), wanted, cosine=0.9999) == 1
    assert "is a whole-image file" in refusal(capsys, "describe", stored, photo, "--out", "features.h5")
    assert "is a whole-image file" in refusal(capsys, "eval", stored, ROOT / "tests/data/corpus-v3")

    Path("damaged.onnx").write_bytes(stored.read_bytes().replace(b"highest first", b"highest last!"))
    with pytest.raises(PatchmillError, match="fails its checksum"):
        open_model("damaged.onnx")
    model = onnx.load(stored)
    onnx.helper.set_model_props(model, {"patchmill_kind": "whole-image", "patchmill_format_version": "2"})
    onnx.save(model, "newer.onnx")
    with pytest.raises(PatchmillError, match="upgrade Patchmill"):
        open_model("newer.onnx")


def test_bench_times_it_beside_describe(file, capsys, monkeypatch):
    monkeypatch.setattr("patchmill.tools.bench.harness.ROUND_SECONDS", 0)
    words = "bench", "photos", save(Path("a.png"), PHOTO[:99]), "--rounds", 1, "--threads", 1, "--json", "--whole-image"
    assert patchmill(*words, file) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["whole_image"]["keypoints"] == found["describe"]["keypoints"] > 50
    assert "no whole-image file" in refusal(capsys, *words, ROOT / "tests/data/shipped-v2/model.onnx")

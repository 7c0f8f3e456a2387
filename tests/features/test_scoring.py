"""`patchmill eval` on scenes: any camera, geometry that does not fit, and scenes that a model was trained on."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from cutting import cut
from photo_scenes import Room, plain_photos, pycolmap, save, sequence
from training import ON_CPU, TINY, patchmill

from patchmill.ingest import Corpus
from patchmill.ingest.photos.scenes import scenes_in
from patchmill.train.run.checkpoint import Checkpoint

FEW = "--max-keypoints", 200, "--pairs", 2


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    sequence(folder / "all/seen")
    sequence(folder / "all/val", seed=51)
    cut(folder / "all", "--out", folder / "corpus")
    assert patchmill("train", folder / "corpus", "--out", folder / "run", *TINY, "--steps", 2) == 0
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "copy"))


class Panorama(Room):
    """The walls lie to the side of each camera, and partly behind it."""

    def __init__(self):
        super().__init__(photos=2, step=0.4)
        self.camera = pycolmap.Camera(model="EQUIRECTANGULAR", width=720, height=360, params=[720, 360])
        self.poses = [pycolmap.Rigid3d(pycolmap.Rotation3d([0, 1.7, 0]), [0, 0, 0]) * pose for pose in self.poses]

    def rays(self, pixels):
        rays = self.camera.cam_ray_from_img(pixels)
        ahead = (rays @ self.poses[0].rotation.matrix())[:, 2:] > 0.6
        return np.where(ahead, rays, self.poses[0].rotation.matrix()[:, 2])


@pytest.mark.parametrize("make", [lambda: Room("OPENCV_FISHEYE", photos=2, step=0.4), Panorama])
def test_a_match_is_correct_within_a_pixel_and_a_half_for_any_camera(make):
    if make is Panorama and not hasattr(pycolmap.CameraModelId, "EQUIRECTANGULAR"):
        pytest.skip("this pycolmap has no spherical cameras")
    room = make()
    (scene,) = scenes_in(room.project(Path("room")))
    (pair,) = scene.pairs()
    scene.read(pair.first), scene.read(pair.second)
    places = room.hits(
        0, room.camera.img_from_cam(room.poses[0] * np.random.default_rng(0).normal([0, 0, 6], 0.6, (99, 3)))
    )
    first, second = ((room.camera.img_from_cam(pose * places) - 0.5) @ [1, 1j] for pose in room.poses)
    assert pair.is_correct(first, second + 1j).all()
    assert not pair.is_correct(first, second + 3j).any()


def scores(capsys, *arguments):
    capsys.readouterr()
    assert patchmill("eval", *arguments, *ON_CPU, "--json") == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("fault", ["shifted", "mirrored"])
def test_geometry_that_does_not_fit_is_refused(capsys, fault):
    if fault == "shifted":
        file = sequence(Path("scene")) / "H_1_2"
        np.savetxt(file, [[1, 0, 5], [0, 1, 0], [0, 0, 1]] @ np.loadtxt(file))
    else:
        file = Room().project(Path("scene")) / "images/view2.png"
        save(file, np.fliplr(cv2.imread(file, 0)))
    words = "run", "scene", *FEW
    assert patchmill("eval", *words) == 2
    assert f"does not fit scene/{'2.ppm' if fault == 'shifted' else 'images/view2.png'}:" in capsys.readouterr().err
    assert scores(capsys, *words, "--trust-identities")["scenes"]["scene"]["pairs"] == 2


def test_a_score_on_what_a_model_learnt_from_is_marked(capsys):
    def learners(*models):
        return {name: scene["learnt_by"] for name, scene in scores(capsys, *models, "all", *FEW)["scenes"].items()}

    assert patchmill("export", "run", "--out", "model.onnx") == 0
    for model in "run", "model.onnx":
        assert scores(capsys, model, "corpus", "--split", "train")["learnt"]
    assert not scores(capsys, "run", "corpus")["learnt"]
    cut("all/seen", "--out", "again", "--split", "test", "--seed", 1)
    assert patchmill("eval", "run", "again", "--split", "test") == 0
    assert "run was trained on this data" in capsys.readouterr().out

    # The first release recorded no marks.
    old, checkpoint = shutil.copytree("run", Path("old")), Checkpoint.load(Path("run/best.pt"))
    del checkpoint.corpus["photos"]
    (old / "best.pt").write_bytes(checkpoint.to_bytes())
    (old / "corpus-manifest.json").write_bytes(replace(Corpus("corpus").manifest, cut=None).to_bytes())
    assert learners("old") == {"seen": ["old"], "val": []}

    cut(plain_photos(Path("photos"), [0, 1]), "--out", "other")
    assert patchmill("train", "other", "--out", "tuned", "--init", "run", *TINY, "--steps", 2) == 0
    shutil.rmtree("corpus")
    (Path("run") / "run.json").unlink()  # which says where the corpus is
    for file in Path("all/seen").glob("*.ppm"):
        save(file.with_suffix(".jpg"), cv2.imread(file, 0))
        file.unlink()
    models = ["model.onnx", "run/best.pt", "tuned"]
    assert learners(*models) == {"seen": models, "val": []}
    assert patchmill("eval", "run", "all", *FEW) == 0
    *_, baseline, row, note = capsys.readouterr().out.splitlines()
    assert [cell.endswith("*") for cell in row.split()] == [False, True, False, True, True]
    assert "*" not in baseline and note.startswith("* the model was trained on this data")

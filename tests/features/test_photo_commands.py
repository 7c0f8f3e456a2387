"""From a run to features, matches, a reconstruction, a picture and a score."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
import torch
from photo_scenes import Room, painting, plain_photos, pycolmap, save, save_turned, sequence
from PIL import Image
from training import ON_CPU, TINY, make_corpus, patchmill

from patchmill import train
from patchmill.features import describe, describe_photos, match, match_photos, open_model
from patchmill.ingest import Corpus, PatchmillError
from patchmill.ingest.photos.cutter import Geometry
from patchmill.ingest.photos.scenes import scenes_in
from patchmill.ingest.photos.scenes.scene import Cutting
from patchmill.ingest.photos.staging import content_of
from patchmill.train import load_model

ROOM = Room("PINHOLE", zoom=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    assert patchmill("cut", plain_photos(folder / "plain", range(4)), "--out", folder / "corpus", "--size", 32) == 0
    flags = "--preset", "compact", "--head", "upright", "--width", 8, "--identities", 48, "--views", 2, "--confusers", 8
    assert patchmill("train", folder / "corpus", "--out", folder / "run", *flags, "--steps", 40, *ON_CPU) == 0
    assert patchmill("export", folder / "run", "--out", folder / "model.onnx") == 0
    for n, name in enumerate(["a/left one.png", "a/two.png", "b/Zoë.png"]):
        save(folder / "photos" / name, ROOM.photo(n))
    save_turned(folder / "photos/b/turned.jpg", ROOM.photo(3), 6)
    save(folder / "photos/blank.png", np.zeros((50, 60), np.uint8))
    flags = "--out", folder / "features.h5", "--max-keypoints", 500, *ON_CPU
    assert patchmill("describe", folder / "run", folder / "photos", *flags) == 0
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))


def contents(path):
    found = {}
    with h5py.File(path) as file:
        file.visititems(lambda key, item: found.update({key: item[:]}) if isinstance(item, h5py.Dataset) else None)
    return found


def refusal(capsys, *arguments):
    before = sorted(Path().iterdir())
    assert patchmill(*arguments) == 2 and sorted(Path().iterdir()) == before
    return capsys.readouterr().err.splitlines()[-1]


def test_features_have_hlocs_layout():
    found = contents("features.h5")
    shapes = {key.removeprefix("a/left one.png/"): value.shape for key, value in found.items() if "left" in key}
    assert shapes == {
        "keypoints": (500, 2),
        "descriptors": (128, 500),
        "scales": (500,),
        "oris": (500,),
        "image_size": (2,),
    }
    assert found["a/two.png/image_size"].tolist() == [480, 360] == found["b/turned.jpg/image_size"].tolist()[::-1]
    np.testing.assert_allclose(np.linalg.norm(found["a/two.png/descriptors"], axis=0), 1, atol=1e-5)
    assert found["blank.png/descriptors"].shape == (128, 0)


def test_describing_cuts_the_very_patches_that_were_trained_on():
    corpus, seen = Corpus("corpus"), []
    (scene,) = scenes_in(Path("plain/photo 0.png"))
    rng = np.random.default_rng([0, int(content_of(scene), 16)])
    cutting = Cutting(geometry=Geometry(corpus.shape, corpus.radii), detector=corpus.detector, identities=100)
    view, *_ = scene.views(cutting, rng, 1)
    model = load_model("run")
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    describe(model, "plain/photo 0.png", view.keypoints[view.labels >= 0])
    samples = {corpus.label(n): n for n in corpus.identities()}
    stored = [corpus[samples["photo 0.png", label]].patches[0] for label in view.labels[view.labels >= 0]]
    np.testing.assert_allclose(
        torch.cat(seen).reshape(len(stored), -1), np.reshape(stored, (len(stored), -1)), atol=1e-6
    )


def test_an_exported_file_and_given_keypoints_give_the_same_features(device):
    for model, place in ("model.onnx", "auto"), ("run", device.type):  # ONNX Runtime may be built without CUDA
        flags = "--keypoints", "features.h5", "--out", "again.h5", "--device", place, "--precision", "fp32"
        assert patchmill("describe", model, "photos", *flags) == 0
        ours, theirs = contents("again.h5"), contents("features.h5")
        assert ours.keys() == theirs.keys()
        for key, value in ours.items():
            np.testing.assert_allclose(value, theirs[key], atol=1e-4, err_msg=key)


def test_python_takes_any_model_image_and_keypoints():
    image, found = ROOM.photo(1), contents("features.h5")
    keypoints, descriptors = describe("run", "photos/a/two.png", max_keypoints=500)
    np.testing.assert_array_equal(keypoints[:, :2], found["a/two.png/keypoints"])
    np.testing.assert_allclose(descriptors.T, found["a/two.png/descriptors"], atol=1e-4)

    some, model = keypoints[:9], load_model("run").train()
    theirs = [cv2.KeyPoint(x, y, 2 * sigma, angle) for x, y, sigma, angle in some.tolist()]
    frames = torch.tensor([[[[6 * sigma, 0, x], [0, 6 * sigma, y]] for x, y, sigma, _ in some.tolist()]])
    for given in (model, image, theirs), ("model.onnx", image / 255, frames), (model, torch.tensor(image), some[:, :3]):
        np.testing.assert_allclose(describe(*given)[1], descriptors[:9], atol=1e-3)
    assert model.training and describe(model, image, ())[1].shape == (0, 128)
    with pytest.raises(PatchmillError, match="lie outside the 480×360"):
        describe(model, image, [[100, 400, 2]])


def test_python_describes_and_matches_as_the_shell_does():
    assert patchmill("match", "features.h5", "--out", "shell.h5", "--no-verify") == 0
    counts = describe_photos("run", "photos", "ours.h5", max_keypoints=500)
    assert counts["a/two.png"] == 500 and counts["blank.png"] == 0
    np.testing.assert_equal(contents("ours.h5"), contents("features.h5"))
    assert match_photos("ours.h5", "python.h5", verify=False)[1:3] == (6, 10)
    np.testing.assert_equal(contents("python.h5"), contents("shell.h5"))

    model, partners = open_model("run"), contents("shell.h5")["a-left one.png/a-two.png/matches0"]
    (_, first), (_, second) = (describe(model, f"photos/a/{n}.png", max_keypoints=500) for n in ("left one", "two"))
    pairs, _ = match(first, second)
    assert len(pairs) > 200 and pairs.tolist() == [[i, j] for i, j in enumerate(partners) if j >= 0]
    assert train.describe is describe
    with pytest.raises(PatchmillError, match="describe_photos"):
        describe(model, "photos")


def test_an_exported_model_needs_no_torch():
    sequence(Path("wall"))
    commands = [
        "describe model.onnx photos/a --out new.h5 --max-keypoints 50",
        "match new.h5 --out matches.h5 --colmap database.db --photos photos/a",
        "draw model.onnx photos/a/two.png photos/b/turned.jpg --out m.png --max-keypoints 50",
        "eval model.onnx wall --max-keypoints 50",
    ]
    program = f"""
import sys
from patchmill.features import describe, match
from patchmill.tools.cli import main
assert [main(command.split()) for command in {commands}] == [0, 0, 0, 0]
_, descriptors = describe("model.onnx", "photos/a/two.png", max_keypoints=9)
assert len(match(descriptors, descriptors).pairs) == 9
assert not [name for name in sys.modules if name.partition(".")[0] == "torch"]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("missing", "extra", "command"),
    [
        ("onnxruntime", "export", "describe model.onnx photos --out new.h5"),
        ("pycolmap", "photos", "match features.h5 --out matches.h5"),
        ("cv2", "photos", "draw model.onnx photos/a/two.png photos/blank.png --out m.png"),
    ],
)
def test_a_missing_library_names_its_extra(missing, extra, command):
    program = f"import sys; sys.modules[{missing!r}] = None; from patchmill.tools.cli import main; sys.exit(main())"
    result = subprocess.run([sys.executable, "-c", program, *command.split()], capture_output=True, text=True)
    assert result.returncode == 2 and f"patchmill[{extra}]" in result.stderr


def test_a_path_comes_before_a_models_name():
    assert open_model("pixels").checkpoint is None
    Path("run").rename("pixels")
    assert open_model("pixels").checkpoint.step == 40


def test_many_keypoints_keep_their_order():
    """More than are cut at once."""
    keypoints, descriptors = describe("run", ROOM.photo(1), max_keypoints=97)
    np.testing.assert_allclose(
        describe("run", ROOM.photo(1), np.tile(keypoints, (175, 1)))[1], np.tile(descriptors, (175, 1)), atol=1e-4
    )


def test_the_manuals_calls_run():
    save(Path("a.jpg"), ROOM.photo(0))
    (snippet,) = re.findall(
        r"```python\n(from patchmill.features.*?)```",
        (Path(__file__).parents[2] / "docs/reference/python.md").read_text(),
        re.DOTALL,
    )
    exec(snippet, found := {})
    np.testing.assert_allclose(found["again"], found["descriptors"][:100], atol=1e-5)


def test_a_photo_gives_the_same_descriptors_however_it_is_stored():
    save_turned(Path("turned.png"), ROOM.photo(1), 8)
    (ours, same), (theirs, wanted) = (describe("run", file, max_keypoints=50) for file in ("turned.png", ROOM.photo(1)))
    np.testing.assert_allclose(ours[:, :2], np.stack([359 - theirs[:, 1], theirs[:, 0]], 1), atol=1e-3)
    np.testing.assert_allclose(same, wanted, atol=0.01)


def test_radii_are_never_guessed(tmp_path, capsys):
    assert patchmill("train", make_corpus(tmp_path).path, "--out", "theirs", *TINY, "--steps", 1) == 0
    words = "photos/blank.png", "--out", "new.h5"
    assert "does not record how its patches were cut" in refusal(capsys, "describe", "theirs", *words)
    assert "leave out the radii" in refusal(capsys, "describe", "model.onnx", *words, "--radii", "1,2")
    assert "only Cartesian ones start at 0" in refusal(capsys, "describe", "theirs", *words, "--radii", "0,6")
    assert patchmill("describe", "theirs", *words, "--radii", "1,6") == 0
    with pytest.raises(PatchmillError, match="size=32"):
        describe(torch.nn.Flatten(), painting(0))
    assert describe(torch.nn.Flatten(), painting(0), [[9, 9, 2]], size=4, radii=(0, 6))[1].shape == (1, 16)


def test_given_keypoints_must_fit_their_photos(capsys):
    words = "describe", "run", "photos", "--keypoints", "features.h5", "--out"
    assert "written over" in refusal(capsys, *words, "features.h5")
    with h5py.File("features.h5", "r+") as file:
        del file["a/two.png/scales"], file["blank.png"]
    assert "--scale" in refusal(capsys, *words, "new.h5", "--skip-bad", "--detector", "sift")
    assert "has no keypoints for blank.png" in refusal(capsys, *words, "new.h5", "--scale", 3)
    assert patchmill(*words, "new.h5", "--scale", 3, "--skip-bad") == 0
    assert set(contents("new.h5")["a/two.png/scales"]) == {3}
    with h5py.File("features.h5", "r+") as file:
        file["b/turned.jpg/image_size"][:] = 480, 360
    assert "before any EXIF rotation" in refusal(capsys, *words, "new.h5", "--scale", 3, "--skip-bad")


def test_an_unreadable_photo_is_named_and_skipped_on_request(capsys):
    Path("photos/broken.jpg").write_text("not a photo")
    words = "describe", "run", "photos", "--out", "new.h5", "--max-keypoints", 5
    assert "broken.jpg: it is not a JPEG, PNG" in refusal(capsys, *words)
    assert patchmill(*words, "--skip-bad") == 0 and contents("new.h5").keys() == contents("features.h5").keys()


def test_the_mapper_takes_the_database_as_it_is(capsys):
    words = "match", "features.h5", "--out", "matches.h5", "--colmap", "database.db", "--photos", "photos"
    assert patchmill(*words) == 0 and "nothing matches blank.png" in capsys.readouterr().err
    features, partners = contents("features.h5"), contents("matches.h5")["a-left one.png/a-two.png/matches0"]
    first, second = (
        features["a/left one.png/keypoints"][partners >= 0],
        features["a/two.png/keypoints"][partners[partners >= 0]],
    )
    errors = np.hypot(
        *(ROOM.camera.img_from_cam(ROOM.poses[1] * ROOM.hits(0, first + np.float64(0.5))) - 0.5 - second).T
    )
    assert len(errors) > 200 and (errors < 2).mean() > 0.95
    with pycolmap.Database.open("database.db") as database:
        stored = database.read_keypoints(database.read_image_with_name("b/turned.jpg").image_id)
    np.testing.assert_array_equal(stored[:, :2], features["b/turned.jpg/keypoints"] + 0.5)

    (model,) = pycolmap.incremental_mapping(
        "database.db", "photos", "sparse", {"num_threads": 1, "random_seed": 0}
    ).values()
    assert model.num_reg_images() == 4 and model.num_points3D() > 200 and model.compute_mean_reprojection_error() < 0.5
    assert "may hold your own work" in refusal(capsys, *words)
    assert patchmill(*words, "--overwrite") == 0 and not list(Path().glob(".*"))


def test_verification_only_removes_matches_and_workers_change_nothing():
    for name, flags in ("one", ["--workers", 1]), ("three", ["--workers", 3]), ("raw", ["--no-verify"]):
        assert patchmill("match", "features.h5", "--out", name, "--ratio", 1, *flags) == 0
    one, three, raw = map(contents, ("one", "three", "raw"))
    np.testing.assert_equal(one, three)
    kept, every = (found["a-two.png/b-turned.jpg/matches0"] for found in (one, raw))
    assert 100 < (kept >= 0).sum() < (every >= 0).sum() and (kept == every)[kept >= 0].all()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_of_pairs_may_have_spaces_in_its_names(capsys, encoding):
    text = "# pairs\r\nb/Zoe\u0308.png\ta/left one.png \r\n\r\na/left one.png b/Zoë.png\r\na/two.png a/two.png\r\n"
    Path("pairs.txt").write_text(text, encoding)
    words = "match", "features.h5", "--out", "matches.h5", "--pairs", "pairs.txt"
    assert patchmill(*words) == 0
    assert list(contents("matches.h5")) == [
        f"b-Zoë.png/a-left one.png/{key}" for key in ("matches0", "matching_scores0")
    ]
    Path("pairs.txt").write_text(text + "a/two.png three.png", encoding)
    assert "line 6" in refusal(capsys, *words)


def test_match_refuses_what_it_would_misread(capsys):
    words = "match", "features.h5", "--out", "matches.h5"
    assert "go together" in refusal(capsys, *words, "--colmap", "database.db")
    assert "not a whole HDF5 file" in refusal(capsys, "match", "model.json", "--out", "matches.h5")
    assert "finds no photo of 480×360" in refusal(capsys, *words, "--colmap", "database.db", "--photos", "plain")
    assert "is no folder" in refusal(capsys, *words, "--colmap", "database.db", "--photos", "nowhere")
    assert "not written by this command" in refusal(capsys, *words[:-1], shutil.copy("features.h5", "other.h5"))
    assert "have one size" in refusal(capsys, *words, "--colmap", "x.db", "--photos", "photos", "--cameras", "single")
    save(Path("photos/a/two.png"), painting(0))
    assert "--photos must be the folder that was described" in refusal(
        capsys, *words, "--colmap", "x.db", "--photos", "photos"
    )
    with h5py.File("features.h5", "r+") as file:
        file["a/two.png/descriptors"] = file.pop("a/two.png/descriptors")[:].T
    assert "have the shape (500, 128), not (any, 500)" in refusal(capsys, *words)


def test_draw_shows_both_photos_upright_with_their_matches():
    assert (
        patchmill("draw", "run", "photos/a/two.png", "photos/b/turned.jpg", "--out", "m.png", "--max-keypoints", 300)
        == 0
    )
    picture = np.asarray(Image.open("m.png")).astype(int)
    coloured = picture.max(2) > picture.min(2)
    assert picture.shape == (360, 968, 3) and coloured[:, 480:488].any() and 0.02 < coloured.mean() < 0.4
    assert abs(picture[:, 488:, 0] - ROOM.photo(3))[~coloured[:, 488:]].mean() < 8


@pytest.mark.parametrize("drawing", ["m.png", "m.jpg"])
def test_only_a_file_of_its_own_kind_is_replaced(capsys, drawing):
    draw = "draw", "model.onnx", "photos/a/two.png", "photos/b/turned.jpg", "--max-keypoints", 20, "--out"
    assert patchmill(*draw, drawing) == patchmill(*draw, drawing) == 0
    words = "match", "features.h5", "--out", "m.h5", "--photos", "photos", "--colmap"
    for kept, told, *flags in (
        (save(Path(drawing), ROOM.photo(0)), "--overwrite"),
        (Path(draw[2]), "twice", "--overwrite"),
    ):
        before = kept.read_bytes()
        assert told in refusal(capsys, *draw, kept, *flags) and told in refusal(capsys, *words, kept, *flags)
        assert kept.read_bytes() == before
    assert patchmill(*draw, drawing, "--overwrite") == 0 and Image.open(drawing).width == 968


def test_a_logo_is_not_drawn_as_a_match(capsys):
    for seed in 1, 2:
        pixels = painting(seed, (400, 300))
        pixels[100:200, 120:280] = painting(7, (160, 100))
        save(Path(f"{seed}.png"), pixels)
    assert patchmill("draw", "model.onnx", "1.png", "2.png", "--out", "m.png") == 0
    verified, found = map(int, re.search(r"(\d+) of (\d+)", capsys.readouterr().out).groups())
    assert verified == 0 and found > 50


def test_a_run_may_be_named_like_an_exported_file():
    Path("run").rename("run.onnx")
    ours, theirs = (describe(model, ROOM.photo(1), max_keypoints=9)[1] for model in ("run.onnx", "model.onnx"))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_eval_counts_correct_matches_beside_root_sift(capsys):
    Room().project(sequence(Path("scenes/wall"), turn=3).parent / "room")
    words = "eval", "run", "model.onnx", "scenes", "--max-keypoints", 200
    assert patchmill(*words, "--json") == 0
    scenes = json.loads(capsys.readouterr().out)["scenes"]
    assert {name: scene["pairs"] for name, scene in scenes.items()} == {"room": 6, "wall": 2}
    for scene in scenes.values():
        assert scene["right"]["run"] == pytest.approx(scene["right"]["model.onnx"], abs=2)
        assert all(50 < right / scene["pairs"] <= 200 for right in scene["right"].values())

    assert "no model verified a match" in refusal(capsys, "eval", "run", "plain")

"""Masks, as people save them."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from photo_scenes import painting, pycolmap, save, save_turned
from PIL import Image
from training import patchmill

from patchmill.features import describe, describe_photos, open_model
from patchmill.ingest import PatchmillError

MODEL = open_model(Path(__file__).parents[1] / "data/shipped-v1/model.onnx")
PHOTO = painting(0)
MASK = np.zeros(PHOTO.shape, bool)
MASK[42:, :102] = MASK[120:] = True
WHITE, BLACK = np.full(PHOTO.shape, 255, np.uint8), np.zeros(PHOTO.shape, np.uint8)
GRAY = WHITE * MASK


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(Path("photos/in/a.bmp"), PHOTO)


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setattr("patchmill.ingest.base.progress.log.warning", (told := []).append)
    return told


def points(photos="photos", masks="masks", **options):
    counts = describe_photos(MODEL, photos, "f.h5", masks=masks, max_keypoints=60, overwrite=True, **options)
    with h5py.File("f.h5") as file:
        return {name: file[name]["keypoints"][:].tolist() for name in counts}


def is_allowed(keypoints, mask=MASK):
    x, y = np.rint(keypoints[:, :2]).astype(int).T
    return mask[y, x]


def wanted(image=PHOTO, mask=MASK, most=60, **options):
    every, _ = describe(MODEL, image, **options)
    return every[is_allowed(every, mask)][:most, :2].tolist()


@pytest.mark.parametrize("detector", ["corners", "sift"])
@pytest.mark.parametrize("side", [1600, 200])
def test_the_strongest_are_chosen_within_the_mask(detector, side):
    options = {"detector": detector, "max_side": side}
    found, descriptors = describe(MODEL, PHOTO, mask=MASK, max_keypoints=25, **options)
    assert len(descriptors) == 25 and found[:, :2].tolist() == wanted(most=25, **options)
    plain, white = (describe(MODEL, PHOTO, mask=mask, max_keypoints=25, **options) for mask in (None, WHITE))
    np.testing.assert_equal(plain, white)


def with_palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(colours)
    return image


SAVED = {
    "one bit": ("a.bmp.png", Image.fromarray(MASK)),
    "without the suffix": ("a.png", Image.fromarray(GRAY)),
    "0 and 1": ("a.bmp.PNG", Image.fromarray(GRAY // 255)),
    "16 bits": ("a.bmp.png", Image.fromarray(np.uint16(MASK))),
    "floats": ("a.tif", Image.fromarray(np.float32(MASK))),
    "palette": ("a.png", with_palette(np.uint8(~MASK), [128, 0, 0, 0, 0, 0])),
    "blue": ("a.png", Image.fromarray(np.dstack([BLACK, BLACK, GRAY]))),
    "opaque": ("a.png", Image.fromarray(np.dstack([GRAY, GRAY, GRAY, WHITE]))),
    "erased": ("a.png", Image.fromarray(np.dstack([WHITE, WHITE, WHITE, GRAY]))),
    "black strokes": ("a.png", Image.fromarray(np.dstack([GRAY, ~GRAY]))),
    "JPEG": ("a.bmp.jpg", Image.fromarray(GRAY)),
    "WebP": ("a.webp", Image.fromarray(GRAY)),
    "smaller": ("a.png", Image.fromarray(GRAY[::3, ::3])),
    "larger": ("a.png", Image.fromarray(GRAY.repeat(2, 0).repeat(2, 1))),
}


@pytest.mark.parametrize(("name", "image"), SAVED.values(), ids=SAVED)
def test_a_mask_means_the_same_however_it_is_saved(warnings, name, image):
    Path("masks/in").mkdir(parents=True)
    image.save(Path("masks/in", name))
    assert points() == {"in/a.bmp": wanted()} and not warnings


def test_python_takes_any_mask_and_drops_given_keypoints():
    every, descriptors = describe(MODEL, PHOTO)
    for mask in GRAY / 255, torch.tensor(MASK)[None], Image.fromarray(MASK), save(Path("masks/in/a.png"), MASK):
        found, some = describe(MODEL, PHOTO, every, mask=mask)
        np.testing.assert_array_equal(found, every[is_allowed(every)])
        np.testing.assert_allclose(some, descriptors[is_allowed(every)], atol=1e-5)
    describe_photos(MODEL, "photos", "given.h5")
    assert points(keypoints="given.h5") == {"in/a.bmp": wanted(most=None)}
    with pytest.raises(PatchmillError, match="the mask: it is 180×240, but its photo is 240×180"):
        describe(MODEL, PHOTO, mask=MASK.T)


@pytest.mark.parametrize("orientation", [3, 6, 7])
def test_a_mask_follows_its_photos_rotation(warnings, orientation):
    save_turned(Path("turned/a.png"), PHOTO, orientation)
    stored = save_turned(Path("masks/a.png"), GRAY, orientation)
    right = {"a.png": wanted("turned/a.png", stored > 0)}
    assert points("turned") == right and not warnings
    save(Path("masks/a.png"), stored)
    assert points("turned") == right and len(warnings) == (orientation == 3)
    if orientation != 3:
        save(Path("masks/a.png"), GRAY)
        assert points("turned") == right and not warnings


def test_colmap_reads_the_same_mask_in_the_same_way():
    save_turned(Path("turned/in/a.jpg"), PHOTO, 3)
    save(Path("masks/in/a.jpg.png"), GRAY // 255)
    save(Path("masks/in/a.png"), ~GRAY)
    options = {"reader_options": {"mask_path": "masks"}, "extraction_options": {"num_threads": 1}}
    pycolmap.extract_features("d.db", "turned", **options)
    with pycolmap.Database.open("d.db") as database:
        theirs = database.read_keypoints(1)[:, :2] - 0.5
    for found in theirs, np.array(points("turned")["in/a.jpg"]):
        assert len(found) > 50 and is_allowed(found).all()


@pytest.mark.parametrize("folder", ["photos", "photos/hide"])
def test_masks_among_the_photos_are_not_described(folder):
    save(Path(folder, "in/a.bmp.png"), np.maximum(PHOTO, 1) * MASK)
    save(Path("photos/hide/stray.png" if folder != "photos" else "stray.png"), PHOTO)
    assert points(masks=folder) == {"in/a.bmp": wanted()}


def test_one_image_masks_every_photo():
    shutil.copy("photos/in/a.bmp", "photos/b.bmp")
    assert points(masks=save(Path("photos/camera.png"), MASK)) == {"b.bmp": wanted(), "in/a.bmp": wanted()}


def test_missing_black_and_gray_masks_are_named(warnings):
    for name in "bc":
        shutil.copy("photos/in/a.bmp", f"photos/{name}.bmp")
    save(Path("masks/b.png"), BLACK)
    save(Path("masks/c.png"), GRAY.clip(min=16))
    assert points() == {"b.bmp": [], "c.bmp": wanted(mask=WHITE > 0), "in/a.bmp": wanted(mask=WHITE > 0)}
    for told, warning in zip(["no mask for in/a.bmp", "only black", "no keypoints in b.bmp"], warnings, strict=True):
        assert told in warning


@pytest.mark.parametrize(
    ("name", "pixels", "told"),
    [
        ("masks/a.png", GRAY, "that of in/a.bmp would be masks/in/a.bmp.png"),
        ("elsewhere/a.png", GRAY, "masks does not exist"),
        ("masks/in/a.png", GRAY[:150], "it is 240×150, but its photo is 240×180"),
        ("masks/in/a.png", GRAY.T, "it is 180×240, but its photo is 240×180"),
        ("masks/in/a.jpg", PHOTO, "it is no mask"),
        ("masks/in/a.png", np.dstack([BLACK, GRAY]), "only black and transparent"),
    ],
)
def test_what_cannot_be_the_mask_is_refused(capsys, name, pixels, told):
    save(Path(name), pixels)
    before = sorted(Path().iterdir())
    assert patchmill("describe", MODEL.name, "photos", "--masks", "masks", "--out", "f.h5") == 2
    assert told in capsys.readouterr().err and sorted(Path().iterdir()) == before

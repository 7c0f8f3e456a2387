"""The one rule by which photos become 8-bit gray."""

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from photo_scenes import painting, save
from PIL import Image

from patchmill.ingest.photos.detector import detect
from patchmill.ingest.photos.reading import Photo

pytestmark = pytest.mark.filterwarnings("error")

SCENE, OTHER = (cv2.normalize(painting(seed), None, 0, 255, cv2.NORM_MINMAX) for seed in (0, 1))
Y, X = np.indices(SCENE.shape)
NOISE = np.random.default_rng(0).normal(size=SCENE.shape)
DIAMOND = abs(X - 120) / 120 + abs(Y - 90) / 90 < 1
DOTS = np.hypot(X % 60 - 30, Y % 60 - 30) < 3


def between(low, high, dtype):
    values = low + SCENE / 255 * (high - low)
    return (values if dtype[0] == "f" else values.round()).astype(dtype)


def assert_shows_the_scene(image, where=np.s_[:], levels=2):
    assert abs(Photo.of(image).pixels[where] - SCENE[where].astype(int)).max() <= levels


def keypoints_within(pixels, region):
    depth = cv2.distanceTransform(np.uint8(region), cv2.DIST_L2, 3)
    x, y = detect(pixels, "sift")[:, :2].round().astype(int).T
    return (depth[y, x] > 5).sum()


@pytest.mark.parametrize(
    "photo",
    [
        SCENE // 2 + 40,
        np.where(DIAMOND, SCENE, 0),
        np.where(DOTS, 20, 200 + NOISE).astype("u1"),
        np.where(DOTS, OTHER // 4, 200 + SCENE // 16),
        np.where(DOTS, 0, 255).astype("u1"),
        np.uint8(128 + 3 * NOISE),
        np.uint8(NOISE > 1),
        np.full((9, 9), 77, "u1"),
    ],
    ids=["soft", "black corners", "ink", "small subjects", "bilevel", "noise", "black", "blank"],
)
def test_an_ordinary_or_blank_photo_keeps_its_values(photo):
    for image in photo, torch.tensor(photo) / 255:
        np.testing.assert_array_equal(Photo.of(image).pixels, photo)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(29000, 29500, "u2"), (-900, -400, "i2"), (18, 31, "f4"), (0.4, 0.41, "f4"), (1e9, 1e9 + 1, "f8"), (20, 51, "u1")],
)
def test_a_narrow_range_is_stretched_in_a_file_and_in_memory(tmp_path, low, high, dtype):
    tifffile.imwrite(tmp_path / "a.tif", values := between(low, high, dtype))
    for image in tmp_path / "a.tif", values, np.dstack([values] * 3), torch.tensor(values)[None]:
        assert_shows_the_scene(image, levels=5 if dtype == "u1" else 1)


@pytest.mark.parametrize(
    ("values", "stuck"),
    [
        (between(7000, 7400, "u2"), [0, 16383]),
        (between(1000, 1500, "u2"), [0, 1900]),
        (between(-5, 30, "f4"), [-273, 3000, np.inf, np.nan]),
        (between(100, 163, "u1"), [0, 255]),
    ],
)
def test_stuck_pixels_and_columns_take_their_neighbours_values(values, stuck):
    rng, values = np.random.default_rng(0), values.copy()
    bad = (rng.random(values.shape) < 0.005) | (X == 77)
    values[bad] = rng.choice(stuck, bad.sum())
    assert_shows_the_scene(values, ~bad, levels=3)
    assert abs(Photo.of(values).pixels[bad] - SCENE[bad].astype(int)).mean() < 20


@pytest.mark.parametrize("data", [X > 7, X > 170, DIAMOND], ids=["narrow", "wide", "slanted"])
@pytest.mark.parametrize(
    ("values", "none"),
    [
        (between(29000, 29500, "u2"), 0),
        (between(0, 4095, "u2"), 65535),
        (between(300, 900, "i2"), -9999),
        (between(300, 900, "f4"), np.nan),
        (between(0.1, 0.3, "f4"), np.finfo("f4").min),
        (between(100, 163, "u1"), 0),
    ],
)
def test_a_margin_without_data_is_as_if_it_were_transparent(values, none, data):
    pixels = Photo.of(np.where(data, values, none)).pixels
    np.testing.assert_array_equal(pixels[data], cv2.normalize(pixels[data], None, 0, 255, cv2.NORM_MINMAX).ravel())
    assert np.corrcoef(pixels[data], SCENE[data])[0, 1] > 0.999
    assert abs(pixels - Photo.of(np.dstack([values, data])).pixels.astype(int)).max() <= 1


def test_a_small_hot_object_does_not_flatten_the_scene():
    values, hot = between(29000, 29500, "u2"), np.hypot(X - 50, Y - 50) < 12
    values[hot] = 50000 + 500 * NOISE[hot]
    assert_shows_the_scene(values, ~hot)
    assert Photo.of(values).pixels[50, 50] == 255


@pytest.mark.parametrize(
    "frame",
    [
        np.uint16(29000 + 5 * NOISE),
        np.uint16(120 + 20 * NOISE),
        np.uint16(9000 + 5 * NOISE + 5 * NOISE[0]),
        np.float32(-3 + 0.05 * NOISE + X / 500),
        np.where(DOTS & (X % 60 == 30) & (Y % 60 == 30), 16383, np.uint16(7000 + 5 * NOISE)),
        cv2.imdecode(cv2.imencode(".jpg", np.uint8(30 + 3 * NOISE), [cv2.IMWRITE_JPEG_QUALITY, 60])[1], 0),
        np.full((50, 50), -7.0),
        np.zeros((50, 50, 4), "u1"),
    ],
    ids=["thermal", "dark", "striped", "shaded", "stuck", "jpeg", "constant", "transparent"],
)
def test_noise_is_not_blown_up_into_keypoints(frame):
    assert len(detect(Photo.of(frame).pixels, "sift")) == 0


def test_sparse_blobs_on_a_noisy_ground_are_the_picture():
    blobs = cv2.GaussianBlur(np.float32(DOTS), (0, 0), 0.7)
    found = detect(Photo.of(np.uint16(3000 - 2500 * blobs + 10 * NOISE)).pixels, "sift")
    gaps = np.hypot(found[:, 0] % 60 - 30, found[:, 1] % 60 - 30)
    assert gaps.max() < 8 and len(np.unique(found[:, :2] // 60, axis=0)) == 12


def test_ink_on_a_faint_ground_is_not_taken_for_missing_data():
    pixels = Photo.of(np.where(DOTS, 20, 200 + SCENE // 16)).pixels
    assert not pixels[30::60, 30::60].any()


def with_alpha(gray, colours, dtype="u1"):
    return np.dstack([gray] * colours + [DIAMOND * np.uint8(255)]).astype(dtype) * {"u1": 1, "u2": 257}[dtype]


def with_mask_page(file, gray):
    with tifffile.TiffWriter(file) as tiff:
        tiff.write(gray, metadata=None)
        tiff.write(DIAMOND, photometric="mask", subfiletype=4, metadata=None)


def with_palette(file, gray):
    image = Image.fromarray(np.where(DIAMOND, gray, 1).astype("u1"))
    image.putpalette([level for level in range(256) for _ in range(3)])
    image.save(file, "PNG", transparency=1)


def declared(file, values, none):
    tifffile.imwrite(file, values, extratags=[(42113, "s", 0, str(none), True)])


@pytest.mark.parametrize(
    "write",
    [
        lambda file, gray: save(file, with_alpha(gray, 3), format="PNG"),
        lambda file, gray: save(file, with_alpha(gray, 1), format="PNG"),
        lambda file, gray: save(file, with_alpha(gray, 3), format="WEBP", lossless=True, exact=True),
        lambda file, gray: file.write_bytes(imagecodecs.png_encode(with_alpha(gray, 3, "u2"))),
        lambda file, gray: file.write_bytes(imagecodecs.png_encode(with_alpha(gray, 1, "u2"))),
        lambda file, gray: tifffile.imwrite(file, with_alpha(gray, 3)),
        lambda file, gray: tifffile.imwrite(file, with_alpha(gray, 3, "u2"), extrasamples=["assocalpha"]),
        lambda file, gray: tifffile.imwrite(file, with_alpha(gray, 1, "u2"), extrasamples=["unassalpha"]),
        lambda file, gray: tifffile.imwrite(file, with_alpha(gray, 3) / 255, photometric="rgb"),
        with_mask_page,
        with_palette,
        lambda file, gray: save(file, np.where(DIAMOND, gray, 1), format="PNG", transparency=1),
        lambda file, gray: save(file, np.where(DIAMOND, gray * np.uint16(257), 1), format="PNG", transparency=1),
        lambda file, gray: declared(file, np.dstack([np.where(DIAMOND, gray, 1)] * 3), 1),
        lambda file, gray: declared(file, np.where(DIAMOND, gray, np.float32(99.9)), 99.9),
        lambda _, gray: with_alpha(gray, 3),
        lambda _, gray: Image.fromarray(with_alpha(gray, 1)),
        lambda _, gray: torch.tensor(with_alpha(gray, 3)).movedim(2, 0) / 255,
    ],
)
def test_nothing_of_what_is_hidden_shows(tmp_path, write):
    shown = SCENE & 254  # so that 1 is free to stand for hidden pixels
    image = write(file := tmp_path / "a", np.where(DIAMOND, shown, OTHER))
    pixels = Photo.of(file if file.exists() else image).pixels
    np.testing.assert_array_equal(pixels[DIAMOND], shown[DIAMOND])
    np.testing.assert_array_equal(pixels, Photo.of(with_alpha(shown, 1)).pixels)


@pytest.mark.parametrize("shown", [X < 120, DIAMOND, ~DIAMOND])
def test_no_keypoints_lie_in_what_is_hidden(shown):
    assert keypoints_within(Photo.of(np.dstack([SCENE, shown])).pixels, ~shown) == 0
    assert keypoints_within(SCENE, ~shown) > 100


def test_transparency_is_rotated_with_the_photo(tmp_path):
    stored, exif = np.dstack([SCENE] * 3 + [np.uint8(X < 100) * 255]), Image.Exif()
    exif[274] = 6
    tifffile.imwrite(tmp_path / "deep.tif", stored / 255, photometric="rgb", extratags=[(274, "H", 1, 6, True)])
    for file in tmp_path / "deep.tif", *(save(tmp_path / name, stored, exif=exif) for name in ("a.png", "a.tif")):
        np.testing.assert_array_equal(Photo.read(file).pixels, Photo.of(np.rot90(stored, -1)).pixels)

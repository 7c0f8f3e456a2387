"""Photos as people have them."""

import io
import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
import torch
from photo_scenes import painting, save, save_turned
from PIL import Image

from patchmill.ingest import PatchmillError
from patchmill.ingest.photos.reading import Photo, check_photo, photos_in

GRAY = painting(0, (40, 30))
GRAY[0, :2] = 0, 255
RGB = np.dstack([GRAY] * 3)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_photo_is_upright_and_its_keypoints_are_in_the_stored_frame(tmp_path, suffix, orientation):
    stored = save_turned(file := tmp_path / f"a{suffix}", GRAY, orientation)
    photo = Photo.read(file)
    assert photo.size == stored.shape[::-1]
    image = Image.open(io.BytesIO(file.read_bytes()))
    np.testing.assert_array_equal(Photo.of(image).pixels, photo.pixels)
    assert Photo.of(image).size == image.size
    assert abs(photo.pixels - GRAY.astype(int)).mean() <= (12 if suffix == ".jpg" else 0)

    keypoints = np.float32([[3, 5, 2, 0], [30, 21, 1.5, 90]])
    x, y, sigmas, angles = photo.to_stored(keypoints).T
    assert stored[y.round().astype(int), x.round().astype(int)].tolist() == [GRAY[5, 3], GRAY[21, 30]]
    x, y = (np.round(values).astype(int) for values in (x + np.cos(np.deg2rad(angles)), y + np.sin(np.deg2rad(angles))))
    assert stored[y, x].tolist() == [GRAY[5, 4], GRAY[22, 30]] and sigmas.tolist() == [2, 1.5]
    np.testing.assert_allclose(photo.to_upright(photo.to_stored(keypoints)), keypoints, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("colour.png", lambda file: save(file, RGB)),
        ("alpha.png", lambda file: save(file, np.dstack([RGB, GRAY]))),
        ("deep.png", lambda file: save(file, GRAY * np.uint16(257))),
        ("deep colour.png", lambda file: cv2.imwrite(file, RGB * np.uint16(257))),
        ("twelve bits.tif", lambda file: tifffile.imwrite(file, GRAY * np.uint16(16))),
        ("float.tif", lambda file: tifffile.imwrite(file, GRAY / np.float32(255))),
        ("signed.tif", lambda file: tifffile.imwrite(file, GRAY * np.int16(9) - 1000)),
        ("COLOUR.PPM", lambda file: save(file, RGB)),
    ],
)
def test_every_depth_and_colour_gives_the_same_pixels(tmp_path, name, write):
    write(tmp_path / name)
    np.testing.assert_array_equal(Photo.read(photos_in(tmp_path)[name]).pixels, GRAY)


@pytest.mark.parametrize(
    "image",
    [
        RGB,
        GRAY[..., None],
        GRAY / 255,
        GRAY.astype(int),
        Image.fromarray(GRAY).convert("P"),
        torch.tensor(GRAY),
        torch.tensor(GRAY)[None, None] / 255,
        torch.tensor(RGB).movedim(2, 0),
    ],
)
def test_an_image_in_memory_gives_them_too(image):
    np.testing.assert_array_equal(Photo.of(image).pixels, GRAY)


def test_a_hot_pixel_darkens_nothing():
    deep = GRAY * np.uint16(16)
    deep[9, 9] = 65535
    assert np.argwhere(Photo.of(deep).pixels != GRAY).tolist() == [[9, 9]]


@pytest.mark.parametrize("image", [None, np.ones((3, 20, 20)), torch.ones(2, 1, 20, 20), np.full((9, 9), np.nan)])
def test_what_is_no_image_is_refused(image):
    with pytest.raises(PatchmillError, match="image"):
        Photo.of(image)


@pytest.mark.parametrize("size", [(12_000, 11_000), (40_000, 10)])
def test_a_photo_past_the_limit_is_refused_by_its_header(tmp_path, size):
    data = bytearray(save(file := tmp_path / "huge.png", GRAY).read_bytes())
    data[16:24] = struct.pack(">II", *size)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    file.write_bytes(data)
    for read in check_photo, Photo.read:
        with pytest.raises(PatchmillError, match=rf"huge.png: the image is {size[0]}×{size[1]}.* 120 megapixels"):
            read(file)


def test_other_formats_are_named_and_a_raw_files_thumbnail_is_no_photo(tmp_path, logged):
    save(tmp_path / "day 1/a.jpg", GRAY)
    save(tmp_path / "day 1/a.NEF", GRAY, format="TIFF")
    for name in "b.heic", "._a.jpg", "notes.txt":
        (tmp_path / name).write_text("x")
    assert list(photos_in(tmp_path)) == ["day 1/a.jpg"]
    assert "left out b.heic, day 1/a.NEF;" in logged()

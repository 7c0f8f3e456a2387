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
from patchmill.ingest.photos.reading import BadPhotoError, Photo, check_photo, photos_in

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
        ("alpha.png", lambda file: save(file, np.dstack([RGB, GRAY // 4 + 192]))),
        ("deep.png", lambda file: save(file, GRAY * np.uint16(257))),
        ("deep colour.png", lambda file: cv2.imwrite(file, RGB * np.uint16(257))),
        ("twelve bits.tif", lambda file: tifffile.imwrite(file, GRAY * np.uint16(16))),
        ("float.tif", lambda file: tifffile.imwrite(file, GRAY / np.float32(255))),
        ("signed.tif", lambda file: tifffile.imwrite(file, GRAY * np.int16(9) - 1000)),
        ("lossless.webp", lambda file: save(file, RGB, lossless=True)),
        ("webp.tif", lambda file: tifffile.imwrite(file, RGB, compression="webp", compressionargs={"lossless": True})),
        (
            "infrared.tif",
            lambda file: tifffile.imwrite(file, np.dstack([RGB, ~GRAY]) / 255, photometric="rgb", extrasamples=[0]),
        ),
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


def exif(*tags, order="<"):
    entries = b"".join(struct.pack(f"{order}HHI4s", *tag) for tag in tags)
    return (
        b"Exif\0\0"
        + {"<": b"II*\0", ">": b"MM\0*"}[order]
        + struct.pack(f"{order}IH", 8, len(tags))
        + entries
        + bytes(4)
    )


QUARTER_TURN = 274, 3, 1, b"\6"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
@pytest.mark.parametrize(
    ("block", "orientation"),
    [
        (exif(QUARTER_TURN, (282, 2, 2, b"7"), (296, 3, 1, b"\2")), 6),
        (exif(QUARTER_TURN, (296, 4, 1, b"\0\0\2")), 6),
        (exif((271, 2, 90, b"\0\0\1"), QUARTER_TURN), 6),
        (exif(QUARTER_TURN, (34665, 4, 1, b"\0\0\1"), (40000, 99, 1, b"")), 6),
        (exif((274, 4, 1, b"\0\0\0\6"), order=">"), 6),
        (exif(QUARTER_TURN, (305, 2, 2, b"a"))[:-9], 6),
        (exif((274, 3, 1, b"\0")), 1),
        (exif((274, 3, 1, b"\x09")), 1),
        (exif((274, 2, 3, b"up")), 1),
        (b"Exif\0\0nothing of the kind", 1),
    ],
)
def test_odd_exif_changes_nothing_but_the_orientation(tmp_path, suffix, block, orientation):
    plain = Photo.read(save(tmp_path / f"plain{suffix}", GRAY)).pixels
    check_photo(file := save(tmp_path / f"odd{suffix}", GRAY, exif=block))
    photo = Photo.read(file)
    assert (photo.orientation, photo.size) == (orientation, (40, 30))
    np.testing.assert_array_equal(photo.pixels, np.rot90(plain, -1) if orientation == 6 else plain)


@pytest.mark.parametrize("dtype", ["u1", "f8"])
@pytest.mark.parametrize("tag", [(274, "H", 1, 0), (274, "H", 1, 9), (700, "H", 2, (1, 2)), (42113, "s", 0, "none")])
def test_odd_tags_of_a_tiff_change_nothing(tmp_path, dtype, tag):
    tifffile.imwrite(tmp_path / "a.tif", GRAY.astype(dtype), extratags=[(*tag, True)])
    photo = Photo.read(tmp_path / "a.tif")
    assert photo.orientation == 1
    np.testing.assert_array_equal(photo.pixels, GRAY)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("print.jpg", "CMYK", {}),
        ("stereo.mpo", "RGB", {"save_all": True, "append_images": [Image.fromarray(~RGB)]}),
        ("phone.jpg", "RGB", {"format": "MPO", "save_all": True, "append_images": [Image.fromarray(~RGB)]}),
        ("web.avif", "RGB", {}),
        ("lab.tif", "LAB", None),
    ],
)
def test_other_kinds_of_photo_are_read(tmp_path, name, mode, options):
    if options is None:
        Image.merge(mode, [Image.fromarray(GRAY)] * 3).save(tmp_path / name)
    else:
        Image.fromarray(RGB).convert(mode).save(tmp_path / name, quality=98, **options)
    assert abs(Photo.read(photos_in(tmp_path)[name]).pixels - GRAY.astype(int)).mean() < 2


def test_xmp_gives_the_orientation_where_exif_does_not(tmp_path):
    file = save(tmp_path / "a.jpg", GRAY, xmp=b'<x tiff:Orientation="8"/>', exif=exif((305, 2, 2, b"a")))
    assert Photo.read(file).orientation == Photo.of(Image.open(io.BytesIO(file.read_bytes()))).orientation == 8


@pytest.mark.parametrize("dtype", ["u1", "i2"])
@pytest.mark.parametrize(
    "pages",
    [
        [(1, {}), (2, {"subfiletype": 1}), (4, {"subfiletype": 1})],
        [(1, {}), (2, {})],
        [(4, {"subfiletype": 1}), (1, {})],
        [(1, {"subifds": 1}), (2, {"subfiletype": 1})],
        [(4, {"subifds": 1, "subfiletype": 1}), (1, {})],
    ],
    ids=["overviews", "unmarked", "thumbnail first", "overview below", "picture below"],
)
def test_a_tiff_is_its_largest_page(tmp_path, dtype, pages):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for step, options in pages:
            tiff.write(GRAY[::step, ::step].astype(dtype), metadata=None, **options)
    np.testing.assert_array_equal(Photo.read(tmp_path / "a.tif").pixels, GRAY)


@pytest.mark.parametrize("compression", [32809, 60001])
def test_a_codec_that_nobody_has_is_blamed(tmp_path, compression):
    tifffile.imwrite(file := tmp_path / "a.tif", GRAY.astype("i2"))
    with tifffile.TiffFile(file, mode="r+b") as tiff:
        tiff.pages[0].tags["Compression"].overwrite(compression)
    with pytest.raises(PatchmillError, match="its codec is missing"):
        Photo.read(file)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".bmp", ".ppm", ".webp", ".avif"])
def test_the_check_notices_a_missing_end_and_allows_a_trailer(tmp_path, suffix):
    thumbnail = {"comment": b"\xff\xd9"} if suffix == ".jpg" else {}
    data = save(file := tmp_path / f"a{suffix}", painting(1), **thumbnail).read_bytes()
    file.write_bytes(data + bytes(999))
    check_photo(file)
    file.write_bytes(data[: len(data) * 2 // 3])
    with pytest.raises(PatchmillError, match="cut short"):
        check_photo(file)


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


def test_a_heic_or_raw_file_is_named_and_never_read(tmp_path, caplog):
    save(tmp_path / "day 1/a.jpg", GRAY)
    for name in "raw/a.NEF", "raw/c.dng":  # whose first page is a thumbnail
        save(tmp_path / name, GRAY, format="TIFF")
    for name in "b.heic", "._a.jpg", "notes.txt":
        (tmp_path / name).write_text("x")
    assert list(photos_in(tmp_path)) == ["day 1/a.jpg"]
    assert "left out b.heic, raw/a.NEF, raw/c.dng" in caplog.text
    for name, read in ("b.heic", check_photo), ("raw/c.dng", Photo.read):
        with pytest.raises(BadPhotoError, match="files are not read; save it as JPEG"):
            read(tmp_path / name)

import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from image_sources import encoded, noise
from PIL import Image, ImageOps

from patchmill.ingest.sources.images.decoding import UnreadableError, decode, read_header
from patchmill.ingest.sources.images.sheets import tiles_of

WEIGHTS = [0.299, 0.587, 0.114]


def read_image(source):
    return decode(source)[0]


def assert_reads_as(source, expected):
    np.testing.assert_array_equal(read_image(source), expected, strict=True)
    assert read_header(source).shape == expected.shape


def assert_luma(source, colour):
    gray = read_image(source)
    assert gray.dtype == colour.dtype
    np.testing.assert_allclose(gray, colour[..., :3] @ WEIGHTS, atol=1 if colour.dtype.kind == "u" else 1e-4)


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        *((form, np.uint8) for form in ("PNG", "TIFF", "BMP", "PPM")),
        *((form, np.uint16) for form in ("PNG", "TIFF", "PPM")),
        ("TIFF", np.float32),
    ],
)
def test_gray_comes_back_exactly(form, dtype):
    pixels = noise(9, 12, dtype=dtype)
    assert_reads_as(encoded(pixels, form), pixels)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("compression", [None, "lzw", "zlib"])
def test_every_kind_of_gray_tiff(tmp_path, dtype, order, compression):
    pixels = noise(9, 12, dtype=dtype)
    tifffile.imwrite(tmp_path / "a.tif", pixels, byteorder=order, compression=compression)
    assert_reads_as(tmp_path / "a.tif", pixels)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [3, 4])
def test_colour_png_keeps_its_depth(dtype, channels):
    colour = noise(9, 12, channels, dtype=dtype)
    assert_luma(imagecodecs.png_encode(colour), colour)
    assert_reads_as(imagecodecs.png_encode(colour[..., [0] * channels].copy()), colour[..., 0])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_alpha_is_ignored(dtype):
    pixels = noise(9, 12, 2, dtype=dtype)
    assert_reads_as(imagecodecs.png_encode(pixels), pixels[..., 0])
    assert read_header(imagecodecs.png_encode(pixels)).kind == f"{pixels.dtype} PNG"


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize("layout", [{}, {"rowsperstrip": 4}, {"tile": (16, 16)}, {"planarconfig": "separate"}], ids=str)
@pytest.mark.parametrize("channels", [3, 4])
def test_colour_tiff_keeps_its_depth(tmp_path, dtype, order, compression, layout, channels):
    colour = noise(20, 24, channels, dtype=dtype)
    stored = np.moveaxis(colour, -1, 0) if "planarconfig" in layout else colour
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", byteorder=order, compression=compression, **layout)
    assert_luma(tmp_path / "a.tif", colour)


def test_the_base_install_reads_deep_colour_and_names_the_extra_for_the_rest(tmp_path):
    gray = noise(9, 12, dtype=np.uint16)
    tifffile.imwrite(tmp_path / "deep.tif", np.dstack([gray] * 3), compression="lzw", predictor=True)
    tifffile.imwrite(tmp_path / "wide.tif", noise(9, 12, dtype="f8"), compression="lzw")
    script = (
        "import sys, pathlib; sys.modules['imagecodecs'] = None\n"
        "from patchmill.ingest.sources.images.decoding import decode\n"
        "for name in sys.argv[1:]: print(decode(pathlib.Path(name))[0].tolist())"
    )
    files = [tmp_path / "deep.tif", tmp_path / "wide.tif"]
    run = subprocess.run([sys.executable, "-c", script, *files], capture_output=True, text=True)
    assert run.stdout.strip() == str(gray.tolist())
    assert "patchmill[tiff]" in run.stderr.splitlines()[-1]


@pytest.mark.filterwarnings("error")
def test_palettes_bilevel_images_and_jpeg():
    palette = Image.fromarray(noise(9, 12, 3)).quantize(16)
    assert_luma(encoded(palette, transparency=bytes(range(16))), np.asarray(palette.convert("RGB")))
    bits = noise(9, 12) > 127
    assert_reads_as(encoded(bits), bits * np.uint8(255))
    ramp = np.add.outer(np.arange(16), np.arange(16)).astype(np.uint8) * 8
    np.testing.assert_allclose(read_image(encoded(np.dstack([ramp] * 3), "JPEG", quality=98)), ramp, atol=2)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_white_is_zero(tmp_path, dtype):
    pixels = noise(9, 12, dtype=dtype)
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="miniswhite")
    assert_reads_as(tmp_path / "a.tif", ~pixels)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_format_is_turned_upright(tmp_path, orientation):
    pixels = noise(9, 12)
    image = Image.fromarray(pixels)
    image.getexif()[274] = orientation
    upright = np.asarray(ImageOps.exif_transpose(image))
    assert_reads_as(encoded(pixels, exif=image.getexif()), upright)
    jpeg = encoded(pixels, "JPEG", exif=image.getexif(), quality=100)
    np.testing.assert_allclose(read_image(jpeg), upright, atol=2)
    assert read_header(jpeg).shape == upright.shape
    for stored in (pixels, pixels.astype("f8"), np.dstack([pixels.astype("u2")] * 3)):
        tifffile.imwrite(tmp_path / "a.tif", stored, extratags=[(274, "H", 1, orientation, True)])
        assert_reads_as(tmp_path / "a.tif", upright.astype(stored.dtype))


@pytest.mark.parametrize("dtype", ["u1", "f8"])
def test_a_stack_of_pages_is_refused(tmp_path, dtype):
    tifffile.imwrite(tmp_path / "a.tif", noise(5, 9, 12, dtype=dtype))
    with pytest.raises(UnreadableError, match="5 pages"):
        read_image(tmp_path / "a.tif")


def test_deep_colour_ppm_is_refused_rather_than_cut_to_8_bits():
    with pytest.raises(UnreadableError, match="16-bit colour PPM"):
        read_image(b"P6 2 2 65535\n" + bytes(24))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["PNG", "JPEG", "TIFF", "BMP", "PPM"])
def test_a_file_cut_anywhere_is_refused(form):
    data = encoded(noise(32, 32), form)
    for length in range(0, len(data) - 16, 37):
        with pytest.raises(UnreadableError):
            read_image(data[:length])


def test_a_flipped_bit_in_a_png_is_noticed():
    data = bytearray(encoded(noise(32, 32)))
    data[500] ^= 1
    with pytest.raises(UnreadableError, match="damaged"):
        read_image(bytes(data))


def test_sizes_are_refused_by_the_header_alone():
    data = encoded(noise(8, 8))
    header = b"IHDR" + struct.pack(">II", 60000, 60000) + data[24:29]
    huge = data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    with pytest.raises(UnreadableError, match=r"60000×60000.*1024"):
        read_image(huge)
    with pytest.raises(UnreadableError, match="256 MB"):
        tiles_of(huge, (60000, 60000), 60)

"""Encoded images to gray arrays, at the depth that they were saved in.

Pillow decodes them, but alone it keeps only 8 bits of 16-bit colour, and refuses or misreads signed and 64-bit TIFFs,
which go to tifffile. imagecodecs reads them all, but installs 80 MB and cannot give a size without decoding.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ImageOps
from PIL.BmpImagePlugin import BmpImageFile
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.TiffImagePlugin import TiffImageFile

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import MAX_SIDE
from patchmill.ingest.sources.image_files import SIGNATURE_BYTES, image_format
from patchmill.ingest.sources.pixels import luma

CUT_PHOTOS = "To make patches from whole photos, use `patchmill cut`"

_PLUGINS = {plugin.format: plugin for plugin in (PngImageFile, JpegImageFile, BmpImageFile, PpmImageFile)}


class UnreadableError(PatchmillError):
    """One image or cell cannot be read. The message is the reason; the caller knows the file and the row."""


class Header(NamedTuple):
    """What an image says of itself before any pixel is decoded."""

    shape: tuple[int, int]
    kind: str


Decoded = tuple[NDArray[Any], int]
"""Upright pixels, and the EXIF orientation that they were stored in."""


def check_patch_size(height: int, width: int) -> None:
    if not 0 < min(height, width) <= max(height, width) <= MAX_SIDE:
        raise UnreadableError(
            f"it is {height}×{width}, and a patch's side is 1 to {MAX_SIDE}; crop or shrink it. {CUT_PHOTOS}"
        )


def read_header(source: Path | bytes) -> Header:
    with _opened(source) as (header, _):
        return header


def decode(source: Path | bytes, check_size: Callable[[int, int], None] = check_patch_size) -> Decoded:
    """`check_size` is given the height and the width before anything is decoded."""
    with _opened(source) as (header, pixels):
        check_size(*header.shape)
        return pixels()


@contextmanager
def _opened(source: Path | bytes) -> Iterator[tuple[Header, Callable[[], Decoded]]]:
    try:
        if isinstance(source, Path) and not source.is_file():
            raise UnreadableError("the file is missing; restore it or correct its path")
        with source.open("rb") if isinstance(source, Path) else BytesIO(source) as stream:
            name = image_format(stream.read(SIGNATURE_BYTES))
            if name is None:
                raise UnreadableError(
                    "it is not a PNG, JPEG, TIFF, BMP or PGM image, or is empty; copy or save it again"
                )
            image = _sound_tiff(stream) if name == "TIFF" else _reopened(stream, _PLUGINS[name])
            yield _with_tifffile(stream) if image is None else _with_pillow(stream, image)
    except UnreadableError:
        raise
    except PermissionError as error:
        raise UnreadableError("permission to read it is denied; change its mode") from error
    except Exception as error:  # on damaged bytes the decoders raise nearly every kind
        raise UnreadableError(f"it is cut short or damaged ({error}); copy or save it again") from error


def _reopened(stream: IO[bytes], plugin: type[ImageFile]) -> ImageFile:
    stream.seek(0)
    return plugin(stream)


def _check_one_page(pages: int) -> None:
    if pages > 1:
        raise UnreadableError(f"it has {pages} pages or frames; save each patch as an image of its own")


def _sound_tiff(stream: IO[bytes]) -> ImageFile | None:
    """None for one that Pillow refuses or would misread: signed, wide, or 16-bit with a plane for each channel."""
    stream.seek(0)
    try:
        image = TiffImageFile(stream)
    except SyntaxError:
        return None
    tags = image.tag_v2
    if image.mode == "F":
        return image if tags.prefix == b"II" else None
    bits = max(tags.get(Tag.BitsPerSample, (1,)))
    unsigned = set(tags.get(Tag.SampleFormat, (1,))) == {1}
    plain = tags.get(Tag.PlanarConfiguration, 1) == 1 and tags.get(Tag.PhotometricInterpretation) in (1, 2)
    return image if unsigned and (bits <= 8 or (bits <= 16 and plain)) else None


def _with_pillow(stream: IO[bytes], image: ImageFile) -> tuple[Header, Callable[[], Decoded]]:
    _check_one_page(getattr(image, "n_frames", 1))
    width, height = image.size
    if "exif" in image.info and image.format != "TIFF" and image.getexif().get(Tag.Orientation) in (5, 6, 7, 8):
        width, height = height, width
    arguments: Any = image.tile[0].args
    layout = arguments[0] if isinstance(arguments, tuple) else arguments  # such as RGB;16B
    if image.format == "PPM" and image.mode == "RGB" and image.tile[0].codec_name != "raw" and arguments[-1] > 255:
        raise UnreadableError("16-bit colour PPM is not read; save it as PNG or TIFF")
    deep = image.mode.startswith("I") or (";16" in layout and image.format != "BMP")  # a BMP's 16 bits hold 3 colours
    dtype = "uint16" if deep else "uint8"
    if image.mode == "F":
        dtype = "float32"
    return Header((height, width), f"{dtype} {image.format}"), partial(_pillow_pixels, stream, image, layout, dtype)


def _pillow_pixels(stream: IO[bytes], image: ImageFile, layout: str, dtype: str) -> Decoded:
    if image.format == "PNG":
        image.verify()  # decoding alone skips the checksums
        image = _reopened(stream, PngImageFile)
    orientation = image.getexif().get(Tag.Orientation, 1)  # rotating the pixels removes it
    if dtype == "uint16" and len(image.getbands()) > 1:
        return _deep_colour_pixels(stream, type(image), layout.replace("RGBa", "RGBA")), orientation
    ImageOps.exif_transpose(image, in_place=True)
    image.info.pop("transparency", None)  # ignored like alpha, and converting would warn of it
    return np.asarray(image.convert("L") if dtype == "uint8" and image.mode != "L" else image, dtype), orientation


def _deep_colour_pixels(stream: IO[bytes], plugin: type[ImageFile], layout: str) -> NDArray[Any]:
    """Pillow keeps the high byte of each 16-bit colour sample. Told the other byte order, it keeps the low one."""

    def decoded_as(raw_mode: str) -> NDArray[np.uint16]:
        image = _reopened(stream, plugin)
        image.tile = [
            tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
            for tile in image.tile
        ]
        return np.asarray(ImageOps.exif_transpose(image), np.uint16)

    if layout == "LA;16B":
        four_bytes = decoded_as("RGBA")
        return four_bytes[..., 0] << 8 | four_bytes[..., 1]
    big_endian = layout.endswith("B") or (layout.endswith("N") and not np.little_endian)
    return luma(decoded_as(layout) << 8 | decoded_as(layout[:-1] + ("L" if big_endian else "B")))


def _with_tifffile(stream: IO[bytes]) -> tuple[Header, Callable[[], Decoded]]:
    import tifffile

    pages: Any = tifffile.TiffFile(stream, offset=0).pages
    page = pages[0]
    _check_one_page(len(pages))
    if page.photometric not in (0, 1, 2) or page.imagedepth > 1 or page.samplesperpixel > 4:
        raise UnreadableError("it is neither a gray nor an RGB image; save it as one")
    orientation = int(page.tags.valueof("Orientation", 1))
    shape = (page.imagewidth, page.imagelength) if orientation > 4 else (page.imagelength, page.imagewidth)
    return Header(shape, f"{page.dtype.name} TIFF"), partial(_tifffile_pixels, page, orientation)


def _tifffile_pixels(page: Any, orientation: int) -> Decoded:
    try:
        pixels = page.asarray(maxworkers=1)
    except (ValueError, ImportError) as error:
        if page.compression == 1 or find_spec("imagecodecs"):
            raise
        raise UnreadableError(f"{error}; this kind of TIFF may need `pip install 'patchmill[tiff]'`") from error
    if "S" in page.axes:
        pixels = np.moveaxis(pixels, page.axes.index("S"), -1)
        pixels = luma(pixels) if pixels.shape[-1] > 2 else pixels[..., 0]
    if page.photometric == 0 and pixels.dtype.kind == "u":
        pixels = ~pixels  # white is zero
    if orientation > 4:
        pixels = pixels.T
    down = -1 if orientation in (3, 4, 7, 8) else 1
    across = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::down, ::across], orientation

"""Encoded images to gray arrays, at the depth that they were saved in.

Pillow decodes them, but alone it keeps only 8 bits of 16-bit colour, and refuses or misreads signed and 64-bit TIFFs,
which go to tifffile. imagecodecs reads them all, but installs 80 MB and cannot give a size without decoding.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.BmpImagePlugin import BmpImageFile
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.TiffImagePlugin import TiffImageFile

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import MAX_DECODED_BYTES, MAX_SIDE
from patchmill.ingest.sources.image_files import SIGNATURE_BYTES, image_format
from patchmill.ingest.sources.pixels import luma

CUT_PHOTOS = "To make patches from whole photos, use `patchmill cut`"

_PLUGINS = {
    plugin.format: plugin for plugin in (PngImageFile, JpegImageFile, TiffImageFile, BmpImageFile, PpmImageFile)
}


class UnreadableError(PatchmillError):
    """One image or cell cannot be read. The message is the reason; the caller knows the file and the row."""


@dataclass(frozen=True)
class Header:
    """What an image says of itself before any pixel is decoded."""

    format: str
    shape: tuple[int, int]
    bits: int
    channels: int
    alpha: bool = False
    floating: bool = False

    def __str__(self) -> str:
        colour = "colour" if self.channels - self.alpha > 1 else "gray"
        depth = f"{self.bits}-bit float" if self.floating else f"{self.bits}-bit"
        return f"{depth} {colour} {self.format}" + (" with alpha" if self.alpha else "")


def check_patch_size(height: int, width: int) -> None:
    if not 0 < min(height, width) <= max(height, width) <= MAX_SIDE:
        raise UnreadableError(
            f"it is {height}×{width}, and a patch's side is 1 to {MAX_SIDE}; crop or shrink it. {CUT_PHOTOS}"
        )


def read_header(source: Path | bytes) -> Header:
    with _opened(source) as (stream, plugin):
        image = _with_pillow(stream, plugin)
        return _tifffile_header(stream) if image is None else _pillow_header(image)


def read_image(source: Path | bytes, *, sheet: bool = False) -> NDArray[Any]:
    """(height, width), upright. A `sheet` holds many patches, so only its bytes are limited."""

    def check(header: Header) -> None:
        height, width = header.shape
        if not sheet:
            check_patch_size(height, width)
        if height * width * header.channels * header.bits > 8 * MAX_DECODED_BYTES:
            raise UnreadableError(f"its {height}×{width} pixels exceed {MAX_DECODED_BYTES >> 20} MB; cut it up")

    return decode(source, check)[0]


def decode(source: Path | bytes, check: Callable[[Header], None]) -> tuple[NDArray[Any], int]:
    """The upright pixels of an image whose header passes `check`, and the EXIF orientation that they were stored in."""
    with _opened(source) as (stream, plugin):
        image = _with_pillow(stream, plugin)
        header = _tifffile_header(stream) if image is None else _pillow_header(image)
        check(header)
        if image is None:
            return _tifffile_pixels(stream)
        if plugin is PngImageFile:
            image.verify()  # decoding alone skips the checksums
            image = _reopened(stream, plugin)
        if header.bits == 16 and header.channels > 1:
            return _deep_colour_pixels(stream, image), image.getexif().get(Tag.Orientation, 1)
        orientation = image.getexif().get(Tag.Orientation, 1)  # rotating the pixels removes it
        return _pillow_pixels(image, header), orientation


@contextmanager
def _opened(source: Path | bytes) -> Iterator[tuple[IO[bytes], type[ImageFile]]]:
    try:
        if isinstance(source, Path) and not source.is_file():
            raise UnreadableError("the file is missing; restore it or correct its path")
        with source.open("rb") if isinstance(source, Path) else BytesIO(source) as stream:
            head = stream.read(SIGNATURE_BYTES)
            name = image_format(head)
            if name is None:
                fault = "not a PNG, JPEG, TIFF, BMP or PGM image" if head else "empty (0 bytes)"
                raise UnreadableError(f"it is {fault}; copy or save it again")
            yield stream, _PLUGINS[name]
    except UnreadableError:
        raise
    except PermissionError as error:
        raise UnreadableError("permission to read it is denied; change its mode") from error
    except Exception as error:  # on damaged bytes the decoders raise nearly every kind
        raise UnreadableError(f"it is cut short or damaged ({error}); copy or save it again") from error


def _reopened(stream: IO[bytes], plugin: type[ImageFile]) -> ImageFile:
    stream.seek(0)
    return plugin(stream)


def _with_pillow(stream: IO[bytes], plugin: type[ImageFile]) -> ImageFile | None:
    """None for a TIFF that Pillow refuses or would misread: signed, wide, or 16-bit with a plane for each channel."""
    try:
        image = _reopened(stream, plugin)
    except SyntaxError:
        if plugin is TiffImageFile:
            return None
        raise
    if not isinstance(image, TiffImageFile):
        return image
    tags = image.tag_v2
    bits = max(tags.get(Tag.BitsPerSample, (1,)))
    if image.mode == "F":
        return image if tags.prefix == b"II" else None
    unsigned = set(tags.get(Tag.SampleFormat, (1,))) == {1}
    plain = tags.get(Tag.PlanarConfiguration, 1) == 1 and tags.get(Tag.PhotometricInterpretation) in (1, 2)
    return image if unsigned and (bits <= 8 or (bits <= 16 and plain)) else None


def _pillow_header(image: ImageFile) -> Header:
    _check_one_page(getattr(image, "n_frames", 1))
    width, height = image.size
    if "exif" in image.info and image.format != "TIFF" and image.getexif().get(Tag.Orientation) in (5, 6, 7, 8):
        width, height = height, width
    layout = _raw_mode(image)
    deep = ";16" in layout and image.format != "BMP"  # a BMP's 16 bits hold all three colours
    if image.format == "PPM" and image.mode == "RGB" and _largest_ppm_value(image) > 255:
        raise UnreadableError("16-bit colour PPM is not read; save it as PNG or TIFF")
    if image.mode == "F":
        return Header(str(image.format), (height, width), bits=32, channels=1, floating=True)
    bits = 16 if deep or image.mode.startswith("I") else 8
    channels = 3 if image.mode == "P" else len(image.getbands())
    if layout.startswith("LA"):  # Pillow opens 16-bit gray with alpha as RGBA
        channels = 2
    return Header(str(image.format), (height, width), bits, channels, alpha=image.mode.endswith("A"))


def _check_one_page(pages: int) -> None:
    if pages > 1:
        raise UnreadableError(f"it has {pages} pages or frames; save each patch as an image of its own")


def _raw_mode(image: ImageFile) -> str:
    """Pillow's name for how the file lays out a pixel, such as `RGB;16B`."""
    arguments = image.tile[0][3] if image.tile else None
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _largest_ppm_value(image: ImageFile) -> int:
    decoder, _, _, arguments = image.tile[0]
    return int(arguments[-1]) if decoder != "raw" and isinstance(arguments, tuple) else 255


def _upright(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _pillow_pixels(image: ImageFile, header: Header) -> NDArray[Any]:
    if header.bits > 8:
        return np.asarray(_upright(image), np.float32 if header.floating else np.uint16)
    upright = _upright(image)
    upright.info.pop("transparency", None)  # ignored like alpha, and converting would warn of it
    return np.asarray(upright if upright.mode == "L" else upright.convert("L"))


def _deep_colour_pixels(stream: IO[bytes], image: ImageFile) -> NDArray[Any]:
    """Pillow keeps the high byte of each 16-bit colour sample. Told the other byte order, it keeps the low one."""

    def decoded_as(raw_mode: str) -> NDArray[np.uint16]:
        again = _reopened(stream, type(image))
        again.tile = [
            tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
            for tile in again.tile
        ]
        return np.asarray(_upright(again), np.uint16)

    layout = _raw_mode(image).replace("RGBa", "RGBA")
    if layout == "LA;16B":
        four_bytes = decoded_as("RGBA")
        return four_bytes[..., 0] << 8 | four_bytes[..., 1]
    big_endian = layout.endswith("B") or (layout.endswith("N") and not np.little_endian)
    return luma(decoded_as(layout) << 8 | decoded_as(layout[:-1] + ("L" if big_endian else "B")))


@contextmanager
def _tiff_page(stream: IO[bytes]) -> Iterator[Any]:
    import tifffile

    stream.seek(0)
    with tifffile.TiffFile(stream) as tiff:
        if not tiff.pages:
            raise UnreadableError("it is cut short or damaged (no page is left); copy or save it again")
        _check_one_page(len(tiff.pages))
        yield tiff.pages[0]


def _tifffile_header(stream: IO[bytes]) -> Header:
    with _tiff_page(stream) as page:
        shape = (page.imagelength, page.imagewidth)
        transposed = page.tags.valueof("Orientation", 1) > 4
        channels = page.samplesperpixel
        if page.photometric not in (0, 1, 2) or page.imagedepth > 1 or channels > 4:
            raise UnreadableError("it is neither a gray nor an RGB image; save it as one")
        floating = page.dtype.kind == "f"
        return Header(
            "TIFF", shape[::-1] if transposed else shape, page.bitspersample, channels, channels % 2 == 0, floating
        )


def _tifffile_pixels(stream: IO[bytes]) -> tuple[NDArray[Any], int]:
    with _tiff_page(stream) as page:
        try:
            pixels: NDArray[Any] = page.asarray(maxworkers=1)
        except (ValueError, ImportError) as error:
            if page.compression == 1 or find_spec("imagecodecs"):
                raise
            raise UnreadableError(f"{error}; this kind of TIFF may need `pip install 'patchmill[tiff]'`") from error
        if "S" in page.axes:
            pixels = np.moveaxis(pixels, page.axes.index("S"), -1)
            pixels = luma(pixels) if pixels.shape[-1] > 2 else pixels[..., 0]
        if page.photometric == 0 and pixels.dtype.kind == "u":
            pixels = ~pixels  # white is zero
        orientation = page.tags.valueof("Orientation", 1)
    if orientation > 4:
        pixels = pixels.T
    down = -1 if orientation in (3, 4, 7, 8) else 1
    across = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::down, ::across], int(orientation)

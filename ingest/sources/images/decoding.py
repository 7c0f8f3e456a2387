"""Encoded images to upright gray arrays, at the depth that they were saved in.

Pillow decodes them, but alone it keeps only 8 bits of 16-bit colour, and refuses or misreads signed and 64-bit TIFFs,
which go to tifffile. imagecodecs reads them all, but installs 80 MB and cannot give a size without decoding.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.ExifTags import Base as Tag
from PIL.Image import Exif
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import MAX_SIDE
from patchmill.ingest.sources.image_files import FORMATS, SIGNATURE_BYTES, image_format
from patchmill.ingest.sources.images.channels import Decoded, orientation_of, upright, valid_orientation
from patchmill.ingest.sources.pixels import as_numbers

CUT_PHOTOS = "To make patches from whole photos, use `patchmill cut`"


class UnreadableError(PatchmillError):
    """One image or cell cannot be read. The message is the reason; the caller knows the file and the row."""


class Header(NamedTuple):
    """What an image says of itself before any pixel is decoded."""

    shape: tuple[int, int]
    kind: str


class _Opened(NamedTuple):
    header: Header
    decode: Callable[[], Decoded]
    looks_whole: Callable[[], bool]


class _Jpeg(JpegImageFile):
    def getexif(self) -> Exif:
        """Pillow looks for the resolution here as it opens a file, and fails on an odd one."""
        return Exif()


class _Tiff(TiffImageFile):
    def getexif(self) -> Exif:
        """Pillow rotates a TIFF by this as it loads it, and fails on odd tags that it has no use for."""
        exif = Exif()
        exif[Tag.Orientation] = self.tag_v2.get(Tag.Orientation, 1)
        return exif


_PLUGINS = {
    kind.format: kind for kind in (PngImageFile, _Jpeg, BmpImageFile, PpmImageFile, WebPImageFile, AvifImageFile)
}
_ENDINGS: dict[str | None, bytes] = {"JPEG": b"\xff\xd9", "PNG": b"IEND", "WEBP": b"", "AVIF": b""}
"""What follows the pixels. A WebP or an AVIF that is cut short does not open at all."""


def check_patch_size(height: int, width: int) -> None:
    if not 0 < min(height, width) <= max(height, width) <= MAX_SIDE:
        raise UnreadableError(
            f"it is {height}×{width}, and a patch's side is 1 to {MAX_SIDE}; crop or shrink it. {CUT_PHOTOS}"
        )


def read_header(source: Path | bytes) -> Header:
    with _opened(source) as image:
        return image.header


def decode(source: Path | bytes, check_size: Callable[[int, int], None] = check_patch_size) -> Decoded:
    """`check_size` is given the height and the width before anything is decoded."""
    with _opened(source) as image:
        check_size(*image.header.shape)
        return image.decode()


def check_whole(source: Path, check_size: Callable[[int, int], None]) -> None:
    """Refuse a file that is cut short. Only one that may be so is decoded, and the decoder has the last word."""
    with _opened(source) as image:
        check_size(*image.header.shape)
        if not image.looks_whole():
            image.decode()


@contextmanager
def _opened(source: Path | bytes) -> Iterator[_Opened]:
    try:
        if isinstance(source, Path) and not source.is_file():
            raise UnreadableError("the file is missing; restore it or correct its path")
        with source.open("rb") if isinstance(source, Path) else BytesIO(source) as stream:
            name = image_format(stream.read(SIGNATURE_BYTES))
            if name is None:
                raise UnreadableError(f"it is not a {FORMATS} image, or is empty; copy or save it again")
            yield _open_tiff(stream) if name == "TIFF" else _open_with_pillow(stream, _PLUGINS[name])
    except UnreadableError:
        raise
    except PermissionError as error:
        raise UnreadableError("permission to read it is denied; change its mode") from error
    except Exception as error:  # on damaged bytes the decoders raise nearly every kind
        raise UnreadableError(f"it is cut short or damaged ({error}); copy or save it again") from error


def _check_one_page(pages: int) -> None:
    if pages > 1:
        raise UnreadableError(f"it has {pages} pages or frames; save each as an image of its own")


def _header(height: int, width: int, orientation: int, kind: str) -> Header:
    return Header((width, height) if orientation > 4 else (height, width), kind)


def _reopened(stream: IO[bytes], plugin: type[ImageFile]) -> ImageFile:
    stream.seek(0)
    return plugin(stream)


def _open_with_pillow(stream: IO[bytes], plugin: type[ImageFile]) -> _Opened:
    image = _reopened(stream, plugin)
    start = stream.tell()  # past any thumbnail, which has an ending of its own
    _check_one_page(getattr(image, "n_frames", 1))
    if image.format == "PPM" and image.mode == "RGB" and image.tile[0].codec_name != "raw":
        arguments: Any = image.tile[0].args
        if arguments[-1] > 255:
            raise UnreadableError("16-bit colour PPM is not read; save it as PNG or TIFF")
    layout = _deep_layout(image)
    dtype = "float32" if image.mode == "F" else "uint16" if layout or image.mode.startswith("I") else "uint8"

    def decode() -> Decoded:
        loaded = image
        if image.format == "PNG":
            image.verify()  # decoding alone skips the checksums
            loaded = _reopened(stream, plugin)
        if layout:
            decoded = Decoded.of(_deep_colour(stream, loaded, layout), loaded.info.get("transparency"))
        else:
            decoded = Decoded.of_pillow(loaded)
        return Decoded(np.asarray(decoded.pixels, dtype), decoded.shown).rotated(orientation_of(loaded))

    def looks_whole() -> bool:
        if (ending := _ENDINGS.get(image.format)) is None:
            return False
        stream.seek(-SIGNATURE_BYTES, os.SEEK_END)
        if ending in stream.read():
            return True
        stream.seek(start)
        return ending in stream.read()  # phones append data of their own

    header = _header(image.height, image.width, orientation_of(image), f"{dtype} {image.format}")
    return _Opened(header, decode, looks_whole)


def _deep_layout(image: ImageFile) -> str:
    """Such as RGB;16B, if the image has several channels of 16 bits."""
    if image.format not in ("PNG", "TIFF") or len(image.getbands()) == 1:
        return ""
    arguments: Any = image.tile[0].args
    layout: str = arguments[0] if isinstance(arguments, tuple) else arguments
    return layout.replace("RGBa", "RGBA") if ";16" in layout else ""


def _deep_colour(stream: IO[bytes], image: ImageFile, layout: str) -> NDArray[Any]:
    """Pillow keeps the high byte of each 16-bit colour sample. Told the other byte order, it keeps the low one."""

    def decoded_as(image: ImageFile, raw_mode: str) -> NDArray[np.uint16]:
        image.tile = [
            tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
            for tile in image.tile
        ]
        return np.asarray(image, np.uint16)

    if layout == "LA;16B":
        four_bytes = decoded_as(image, "RGBA")
        return four_bytes[..., ::2] << 8 | four_bytes[..., 1::2]
    big_endian = layout.endswith("B") or (layout.endswith("N") and not np.little_endian)
    high = decoded_as(image, layout)
    return high << 8 | decoded_as(_reopened(stream, type(image)), layout[:-1] + ("L" if big_endian else "B"))


def _open_tiff(stream: IO[bytes]) -> _Opened:
    import tifffile

    file = tifffile.TiffFile(stream, offset=0)
    page, mask = _picture_and_mask(file)
    image = _tiff_in_pillow(stream, page)
    if image is None and (page.photometric not in (0, 1, 2) or page.imagedepth > 1 or page.samplesperpixel > 4):
        raise UnreadableError("it is neither a gray nor an RGB image; save it as one")
    orientation = valid_orientation(page.tags.valueof("Orientation"))

    def decode() -> Decoded:
        no_data = None
        with suppress(TypeError, ValueError):
            no_data = float(page.tags.valueof("GDAL_NODATA"))
        if image is None:
            decoded = Decoded.of(upright(_tiff_channels(page), orientation), no_data)
        elif layout := _deep_layout(image):
            decoded = Decoded.of(_deep_colour(stream, image, layout), no_data)
        else:
            decoded = Decoded.of_pillow(image)
            if no_data is not None:
                decoded = decoded.within((np.atleast_3d(np.asarray(image)) != no_data).any(2))
        if mask is not None:
            decoded = decoded.within(upright(_tiff_channels(mask)[..., 0] > 0, orientation))
        return Decoded(np.asarray(decoded.pixels, dtype), decoded.shown, orientation)

    def looks_whole() -> bool:
        return bool(np.add(page.dataoffsets, page.databytecounts).max() <= file.filehandle.size)

    dtype = "uint8" if page.dtype.kind == "b" else page.dtype.name
    return _Opened(_header(page.imagelength, page.imagewidth, orientation, f"{dtype} TIFF"), decode, looks_whole)


def _picture_and_mask(file: Any) -> tuple[Any, Any]:
    """A TIFF's largest page, and its mask if it has one. Overviews and thumbnails are not always marked as such."""
    pages = [*file.pages, *(file.pages[0].pages or ())]
    pictures = [page for page in pages if not page.is_mask]
    largest = max(pictures, key=lambda page: page.imagewidth * page.imagelength)
    size = largest.imagelength, largest.imagewidth
    _check_one_page(sum(not page.is_reduced and page.imagewidth > 0.6 * size[1] for page in pictures))
    return largest, next((page for page in pages if page.is_mask and page.shape == size), None)


def _tiff_in_pillow(stream: IO[bytes], page: Any) -> ImageFile | None:
    """None for one that Pillow refuses or would misread: signed, wide, or 16-bit with a plane for each channel."""
    if page.index != 0 or page.is_subifd or page.compression == 50001:  # WebP, which its wheels' libtiff lacks
        return None
    if page.compression == 1 and page.photometric in (1, 2) and page.bitspersample % 8 == 0:  # it needs no codec
        return None
    try:
        image = _reopened(stream, _Tiff)
    except SyntaxError:
        return None
    if page.dtype.kind == "f":
        return image if image.mode == "F" and page.parent.byteorder == "<" else None
    plain = page.planarconfig == 1 and page.photometric in (1, 2)
    return image if page.dtype.kind in "bu" and page.dtype.itemsize <= (2 if plain else 1) else None


def _tiff_channels(page: Any) -> NDArray[Any]:
    try:
        channels = page.asarray(maxworkers=1)
    except (ValueError, ImportError, NotImplementedError) as error:
        if not any(words in str(error) for words in ("imagecodecs", "not supported", "not a known")):
            raise
        raise UnreadableError(
            f"its codec is missing ({error}); `pip install 'patchmill[tiff]'`, or save it with another compression"
        ) from error
    channels = np.moveaxis(channels, page.axes.index("S"), -1) if "S" in page.axes else channels[..., None]
    if channels.shape[2] in (2, 4) and page.extrasamples[-1:] == (0,):  # not alpha, but such as near infrared
        channels = channels[..., :-1]
    channels = as_numbers(channels)
    if page.photometric == 0 and channels.dtype.kind == "u":
        channels[..., 0] = ~channels[..., 0]  # white is zero
    return channels

"""What a decoded image's channels and tags mean: its gray values, which of them are shown, and which way is up."""

import struct
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ExifTags import Base as Tag

from patchmill.ingest.sources.pixels import as_numbers, luma

Mask = NDArray[np.bool_]


class Decoded(NamedTuple):
    pixels: NDArray[Any]
    """Gray, at the depth that they were saved in."""
    shown: Mask | None = None
    """False where the image says that it is transparent or has no data."""
    orientation: int = 1
    """The EXIF orientation that both were rotated upright from."""

    @classmethod
    def of(cls, channels: NDArray[Any], transparent: Any = None) -> Self:
        """From gray or RGB, with or without alpha, on the last axis. One colour may stand for `transparent`."""
        channels = np.atleast_3d(as_numbers(channels))
        decoded = cls(luma(channels) if channels.shape[2] > 2 else channels[..., 0])
        if channels.shape[2] in (2, 4):
            alpha = channels[..., -1]
            opaque = np.fmax.reduce(alpha, None)  # a photo that is translucent all over is still shown
            return decoded.within(alpha > opaque / 2)
        return decoded if transparent is None else decoded.within((channels != transparent).any(2))

    @classmethod
    def of_pillow(cls, image: Image.Image) -> Self:
        if image.mode.startswith(("I", "F")):
            return cls.of(np.asarray(image), image.info.get("transparency"))
        if image.has_transparency_data:
            return cls.of(np.asarray(image.convert("LA" if image.mode in ("LA", "La") else "RGBA").convert("LA")))
        if image.mode != "L":
            image = image.getchannel("L") if image.mode == "LAB" else image.convert("L")
        return cls(np.asarray(image))

    def within(self, shown: Mask) -> Self:
        return self if shown.all() else self._replace(shown=shown if self.shown is None else shown & self.shown)

    def rotated(self, orientation: int) -> Self:
        shown = None if self.shown is None else upright(self.shown, orientation)
        return type(self)(upright(self.pixels, orientation), shown, orientation)


def upright(stored: NDArray[Any], orientation: int) -> NDArray[Any]:
    down = -1 if orientation in (3, 4, 7, 8) else 1
    across = -1 if orientation in (2, 3, 6, 7) else 1
    return (stored.swapaxes(0, 1) if orientation > 4 else stored)[::down, ::across]


def valid_orientation(value: Any) -> int:
    """Viewers show an image with any other value as it is stored."""
    return int(value) if value in range(1, 9) else 1


def orientation_of(image: Image.Image) -> int:
    """By its EXIF block, or else by its XMP. What is broken in them says nothing."""
    if not image.info.keys() & {"exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"}:
        return 1
    with suppress(struct.error):
        if (value := _exif_orientation(image.info.get("exif") or b"")) is not None:
            return valid_orientation(value)
    rest = Image.Image()
    rest.info = {key: value for key, value in image.info.items() if key != "exif"}
    with suppress(SyntaxError, TypeError, ValueError, struct.error):
        return valid_orientation(rest.getexif().get(Tag.Orientation))
    return 1


def _exif_orientation(block: bytes) -> Any:
    """Pillow would give up at the first tag that is broken, and so lose this one."""
    block = block.removeprefix(b"Exif\0\0").removeprefix(b"Exif\0\0")  # some writers repeat it
    order = "<" if block.startswith(b"II") else ">"
    (start,) = struct.unpack_from(f"{order}I", block, 4)
    (count,) = struct.unpack_from(f"{order}H", block, start)
    for entry in range(start + 2, start + 2 + 12 * count, 12):
        tag, kind = struct.unpack_from(f"{order}HH", block, entry)
        if tag == Tag.Orientation:
            return struct.unpack_from(order + {1: "B", 4: "I", 9: "i"}.get(kind, "H"), block, entry + 8)[0]
    return None

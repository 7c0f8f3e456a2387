"""A contact sheet's text: its font, and captions that are legible and fit."""

import unicodedata
from contextlib import suppress
from functools import cache

from PIL import ImageFont

from patchmill.ingest.base.wording import written

# Labels are often names, and Pillow's own font has no accented, Greek or Cyrillic letters. So these are tried first.
FONTS = ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "LiberationSans-Regular.ttf", "Arial Unicode.ttf", "Arial.ttf")
SIZE = 13


@cache
def font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, SIZE)
    return ImageFont.load_default(SIZE)


def legible(text: str) -> str:
    """Pillow draws every letter that the font lacks as the same box, so those are written as escapes."""
    box, letters = bytes(font().getmask("\uffff")), unicodedata.normalize("NFC", written(text))
    return "".join(c if c.isascii() or bytes(font().getmask(c)) != box else ascii(c)[1:-1] for c in letters)


def text_width(text: str) -> int:
    return round(font().getlength(legible(text)))


def shortened(text: str, width: int) -> str:
    """Legible, and cut in the middle until it fits: long labels tend to differ at their ends."""
    text = short = legible(text)
    kept = min(len(text) // 2, width // 4)
    while kept and font().getlength(short) > width:
        short, kept = f"{text[:kept]}...{text[-kept:]}", kept - 1
    return short

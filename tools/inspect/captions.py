"""Captions that stay legible whichever fonts a machine has."""

import unicodedata
from contextlib import suppress

from PIL import ImageFont

# Pillow's own font lacks most accented letters, so the system's are tried first.
FONTS = ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "LiberationSans-Regular.ttf", "Arial Unicode.ttf", "Arial.ttf")
SIZE = 13

_NO_CHARACTER = "\uffff"


class Lettering:
    def __init__(self, fonts: tuple[str, ...] = FONTS) -> None:
        self.font = _first_font(fonts)
        self._blank = self._glyph(_NO_CHARACTER)

    def legible(self, text: str) -> str:
        """`text`, where a letter that the font lacks has lost its accent or become an escape, and is never a box."""
        return "".join(map(self._stand_in, unicodedata.normalize("NFC", text)))

    def width(self, text: str) -> int:
        return round(self.font.getlength(self.legible(text)))

    def fitted(self, text: str, width: int) -> str:
        """Legible, and shortened in the middle: long labels tend to differ at their ends."""
        text = shortened = self.legible(text)
        kept = min(len(text) // 2, width // 4)
        while kept and self.font.getlength(shortened) > width:
            shortened, kept = f"{text[:kept]}...{text[-kept:]}", kept - 1
        return shortened

    def _stand_in(self, letter: str) -> str:
        if letter.isascii() or self._glyph(letter) != self._blank:
            return letter
        plain = unicodedata.normalize("NFKD", letter)[0]
        return plain if plain.isascii() else ascii(letter)[1:-1]

    def _glyph(self, letter: str) -> bytes:
        return bytes(self.font.getmask(letter))


def _first_font(names: tuple[str, ...]) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in names:
        with suppress(OSError):
            return ImageFont.truetype(name, SIZE)
    return ImageFont.load_default(SIZE)

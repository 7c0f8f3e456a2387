"""Names of files: how they are spelled, ordered and listed."""

import os
import re
import unicodedata
from collections.abc import Sequence

_DIGITS = re.compile(r"([0-9]+)")


def printable(name: str) -> str:
    """A file's name with any bytes that are not UTF-8 spelled out, so that it can be stored and shown."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def composed(name: str) -> str:
    """One spelling of each accent: macOS decomposes them, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def natural_order(name: str) -> tuple[list[int | str], str, str]:
    """`2.png` comes before `10.png`."""
    pieces = _DIGITS.split(composed(name).casefold())
    return [int(piece) if odd % 2 else piece for odd, piece in enumerate(pieces)], composed(name), name


def some_of(names: Sequence[str], shown: int = 5) -> str:
    """The first few names, and how many more there are."""
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(map(printable, names[:shown])) + rest

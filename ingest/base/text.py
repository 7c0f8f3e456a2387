"""Text that people wrote: the lists, tables and settings that they saved, and the names of their files."""

import json
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from patchmill.ingest.base.progress import log

_DIGITS = re.compile(r"([0-9]+)")


def read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))  # UTF-8, UTF-16 or UTF-32, with or without a BOM
    except UnicodeDecodeError:
        # Excel's plain CSV and PowerShell's Set-Content are Windows-1252. Libraries that detect it also mistake valid
        # UTF-8 for it: charset-normalizer 3.4 does so for a list whose labels are "€5", even given no other code page.
        text = data.decode("cp1252", errors="backslashreplace")
    word = "".join(re.findall(r"[^\x00-\x7f]\w{0,20}", text)[:1])
    log.warning(
        f"{path} is not Unicode, and was read as Windows-1252, as in {word!r}; if that is wrong, save it as UTF-8"
    )
    return text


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

"""Bytes to text, for the files that people write and save: lists, tables and settings."""

import json
import re
from pathlib import Path

from bs4.dammit import UnicodeDammit

from patchmill.ingest.base.progress import log

# A few labels are too little text for statistics, so the first encoding that fits is taken. Latin-1 fits any bytes.
CODE_PAGES = ("cp1252", "latin-1")


def decode(data: bytes) -> tuple[str, str | None]:
    """The text and its encoding."""
    # Without a BOM, UTF-16 shows by the zero half of a Latin character, so the sample begins at the first of those.
    unicode = json.detect_encoding(data[data.find(0) & ~1 :])
    found = UnicodeDammit(data, user_encodings=[unicode, *CODE_PAGES])
    return found.unicode_markup or "", found.original_encoding


def read_text(path: Path) -> str:
    """A file in a code page does not say which, so a warning shows how it came out."""
    text, encoding = decode(data) if (data := path.read_bytes()) else ("", None)
    if encoding in CODE_PAGES and (word := re.search(r"[^\x00-\x7f]\w{0,20}", text)):
        log.warning(
            f"{path} is not Unicode, and was read as {encoding}, as in {word[0]!r}; "
            "if it is in another encoding, save it as UTF-8"
        )
    return text

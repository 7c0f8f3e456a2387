"""Bytes to text, for the files that people write and save: lists, tables and settings."""

import re
from pathlib import Path

import chardet

from patchmill.ingest.base.progress import log

# A few labels are too little text to tell code pages apart: offered more, chardet takes a Western `año` for Cyrillic.
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def decode(data: bytes) -> tuple[str, str]:
    """The text and its encoding. Bytes that do not fit are spelled out, so that distinct labels stay distinct."""
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=ENCODINGS, compat_names=False)
    encoding = found["encoding"] or "utf-8"
    return data.decode(encoding, "backslashreplace"), encoding


def read_text(path: Path) -> str:
    """A file in a code page does not say which, so a notice shows how it came out."""
    text, encoding = decode(data := path.read_bytes())
    if encoding in ("utf-8", "cp1252") and text.encode() != data:
        word = re.search(r"([^\x00-\x7f]|\\x[89a-f])[\w\\]{0,20}", text)
        log.warning(
            f"{path} is not Unicode, and was read as {encoding}{f', as in `{word[0]}`' if word else ''}; "
            "if it is in another encoding, save it as UTF-8"
        )
    return text

"""Bytes to text, for the files that people write and save: lists, tables and settings."""

import json
import re
from pathlib import Path

from patchmill.ingest.base.progress import log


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

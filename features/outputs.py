"""Where a command may write."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from patchmill.ingest.base.errors import PatchmillError


def check_output(out: Path, is_own_kind: Callable[[Path], object], *others: Path | None) -> None:
    """`out` may replace only an empty file or an earlier output, and none of the command's `others`."""
    if any(out.resolve() == path.resolve() for path in others if path):
        raise PatchmillError(f"{out} is given twice, and would be written over; choose another name")
    out.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        if not out.exists() or (out.is_file() and (not out.stat().st_size or is_own_kind(out))):
            return
    raise PatchmillError(f"{out} is another kind of file, and would be lost; choose another name")


def starts_with(pattern: bytes) -> Callable[[Path], object]:
    def matches(path: Path) -> object:
        with path.open("rb") as file:
            return re.match(pattern, file.read(128), re.DOTALL)

    return matches

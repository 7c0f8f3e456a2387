"""From a path as a list spells it, perhaps on another computer, to the file here."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.text import composed
from patchmill.ingest.sources.images.cells import spread
from patchmill.ingest.sources.source import BadRows

_ANCHOR = re.compile(r"[A-Za-z]:/|//?")


class Finder:
    """Finds files as Windows and macOS would: in any case, and however their accents are spelled."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._listing = folder, cache(_by_folded_name)

    def __call__(self, name: str) -> Path | BadRows:
        found = self.existing(name) if name else None
        return found or BadRows(f"there is no file {name!r} in {self.folder}; restore it or correct its path")

    def existing(self, name: str) -> Path | None:
        name = os.fsdecode(name.encode())  # names on disk are UTF-8, even where the locale says ASCII
        try:
            if (self.folder / name).exists():
                return self.folder / name
            path = self.folder
            for step in Path(name).parts:
                spellings = [step] if (path / step).exists() else self._listing(path).get(_folded(step), [])
                if len(spellings) != 1:
                    return None
                path /= spellings[0]
        except (OSError, ValueError):
            return None
        return path


def _by_folded_name(folder: Path) -> dict[str, list[str]]:
    listing = defaultdict(list)
    for entry in folder.iterdir():
        listing[_folded(entry.name)].append(entry.name)
    return listing


def _folded(name: str) -> str:
    return composed(name).casefold()


def localised(listing: Path, cells: Sequence[str], finder: Finder) -> list[str]:
    """The paths with forward slashes and another computer's root cut off."""
    names = [cell.replace("\\", "/").removeprefix("./") for cell in cells]
    anchored: dict[str, list[int]] = defaultdict(list)
    for row, name in enumerate(names):
        if anchor := _ANCHOR.match(name):
            anchored[anchor[0]].append(row)
    for rows in anchored.values():
        root = _foreign_root(listing, [names[row] for row in rows], finder)
        for row in rows:
            names[row] = names[row].removeprefix(root)
    return names


def _foreign_root(listing: Path, names: list[str], finder: Finder) -> str:
    """One root for all the paths: cut one by one, a/0.png and b/0.png could both end up as 0.png."""
    sample = spread(names)
    if any(map(finder.existing, sample)):
        return ""
    shared = posixpath.commonprefix(names)
    roots = [shared[: slash.end()] for slash in re.finditer("/+", shared)]
    found = {root: sum(finder.existing(name.removeprefix(root)) is not None for name in sample) for root in roots}
    best = [root for root in roots if found[root] == max(found.values()) > 0]
    if len(best) > 1:
        raise PatchmillError(f"{listing}: its folder could be {' or '.join(best)}; write the paths relative to it")
    return best[0] if best else ""

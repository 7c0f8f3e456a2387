"""From a path as a list spells it, perhaps on another computer, to the file here."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.names import composed
from patchmill.ingest.sources.images.files import spread
from patchmill.ingest.sources.source import BadRows

_ANCHOR = re.compile(r"[A-Za-z]:/|//?")


@dataclass(frozen=True)
class Finder:
    """Finds files as Windows and macOS would: in any case, and however their accents are spelled."""

    folder: Path
    _listings: dict[Path, dict[str, list[str]]] = field(default_factory=dict)

    def __call__(self, name: str) -> Path | BadRows:
        if not name:
            return BadRows("its path is empty; fill it in, or delete the row")
        return self.existing(name) or BadRows(f"there is no file {self.folder / name}; restore it or correct its path")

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

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._listings:
            listing = defaultdict(list)
            for entry in folder.iterdir():
                listing[_folded(entry.name)].append(entry.name)
            self._listings[folder] = listing
        return self._listings[folder]


def _folded(name: str) -> str:
    return composed(name).casefold()


def localised(listing: Path, cells: Sequence[str], finder: Finder) -> tuple[list[str], list[str]]:
    """The paths with forward slashes and another computer's root cut off, and a line on each root that was."""
    names = [cell.replace("\\", "/").removeprefix("./") for cell in cells]
    anchored: dict[str, list[int]] = defaultdict(list)
    for row, name in enumerate(names):
        if anchor := _ANCHOR.match(name):
            anchored[anchor[0]].append(row)
    lines = []
    for rows in anchored.values():
        if root := _foreign_root(listing, [names[row] for row in rows], finder):
            lines.append(f"paths that start with {root} are looked for in the list's folder")
            for row in rows:
                names[row] = names[row].removeprefix(root)
    return names, lines


def portable(names: Sequence[str], folder: Path) -> list[str]:
    """Absolute paths as seen from the list's folder, so that a corpus does not depend on where its source lay."""
    start = str(folder.absolute())
    return [posixpath.relpath(name, start) if posixpath.isabs(name) else name for name in names]


def _foreign_root(listing: Path, names: Sequence[str], finder: Finder) -> str | None:
    """One root for all the paths: cut one by one, a/0.png and b/0.png could both end up as 0.png."""
    sample = [names[row] for row in spread(len(names))]
    if any(map(finder.existing, sample)):
        return None
    shared = posixpath.commonprefix(list(names))
    roots = [shared[: slash.end()] for slash in re.finditer("/+", shared)]
    found = {root: sum(finder.existing(name.removeprefix(root)) is not None for name in sample) for root in roots}
    best = [root for root in roots if found[root] == max(found.values()) > 0]
    if len(best) > 1:
        name = next(name for name in sample if finder.existing(name.removeprefix(best[0])))
        choices = " or ".join(str(finder.folder / name.removeprefix(root)) for root in best)
        raise PatchmillError(f"{listing}: {name} could be {choices}; write the paths relative to the list")
    return best[0] if best else None

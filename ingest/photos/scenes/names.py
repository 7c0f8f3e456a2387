"""The files that a COLMAP model's names stand for. It may come from another system, or from before a conversion."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from patchmill.ingest.base.text import composed
from patchmill.ingest.photos.companions import names_a_role
from patchmill.ingest.sources.folders import entries, is_folder
from patchmill.ingest.sources.image_files import has_image_suffix

LEVELS = 4
PROBES = 16


def plain_name(name: str) -> str:
    """Without what its spellings differ in: the case, the form of accents, the slashes and the extension."""
    name = composed(name).casefold().replace("\\", "/")
    return name.rpartition(".")[0] if has_image_suffix(name) else name


def levels_above(model: Path) -> list[Path]:
    return [Path(os.path.normpath(model.joinpath(*[".."] * steps))) for steps in range(LEVELS)]


class PhotoFinder:
    def __init__(self, names: Sequence[str]) -> None:
        self._steps = {name: re.findall(r"[^\\/]+", name) for name in names}
        folders = zip(*(steps[:-1] for steps in self._steps.values()), strict=False)
        self._shared = len(list(takewhile(lambda level: len(set(level)) == 1, folders)))
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def roots(self, model: Path) -> list[Path]:
        """The nearest folders that hold photos of these names. Several may, of which only one made the model."""
        for level in levels_above(model):
            counts = {root: self._count(root) for root in dict.fromkeys([level / "images", *_folders(level), level])}
            if most := max(counts.values()):
                return [root for root, count in counts.items() if 2 * count >= most]
        absolute = any(map(os.path.isabs, self._steps))
        return [Path(os.sep)] if absolute and self._count(Path(os.sep)) else []

    def files(self, root: Path) -> dict[str, Path]:
        """Each name's file; or, for one that has none, where it should be. It is empty if none has a file."""
        skipped, count = self._start(root)
        literal = {name: root.joinpath(*steps[skipped:]) for name, steps in self._steps.items() if count}
        taken, files = set(literal.values()), {}
        for name, file in literal.items():
            found = self._find(root, self._steps[name][skipped:])
            files[name] = file if found is None or found in taken else found
            taken.add(files[name])
        return files

    def _count(self, root: Path) -> int:
        return self._start(root)[1]

    def _start(self, root: Path) -> tuple[int, int]:
        """How many leading folders of the names lie above `root`, and how many of a sample of them it then holds."""
        probes = list(self._steps.values())[:: max(1, len(self._steps) // PROBES)]
        counts = [
            sum(self._find(root, steps[skipped:]) is not None for steps in probes)
            for skipped in range(self._shared + 1)
        ]
        return counts.index(max(counts)), max(counts)

    def _find(self, path: Path, steps: Sequence[str]) -> Path | None:
        for step in steps:
            if os.path.exists(path / step):  # noqa: PTH110 (Path's raises for a name that is too long)
                path /= step
                continue
            alike = self._listing(path).get(plain_name(step), [])
            if len(alike) > 1:  # a photo and its mask, perhaps
                alike = [name for name in alike if Path(name).suffix.lower() == Path(step).suffix.lower()]
            if len(alike) != 1:
                return None
            path /= alike[0]
        return path if path.is_file() else None

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._listings:
            self._listings[folder] = listing = defaultdict[str, list[str]](list)
            with suppress(OSError):
                for entry in entries(folder):
                    listing[plain_name(entry.name)].append(entry.name)
        return self._listings[folder]


def _folders(level: Path) -> Iterator[Path]:
    with suppress(OSError):
        yield from (level / entry.name for entry in entries(level, is_folder) if not names_a_role(entry.name))

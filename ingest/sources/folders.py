"""The images under a folder, in an order that no file system changes, without what operating systems leave behind."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import MAX_NESTING
from patchmill.ingest.base.text import natural_order
from patchmill.ingest.sources.image_files import SIGNATURE_BYTES, has_image_suffix, image_format

_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found", "icon\r"}


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def entries(folder: Path, wanted: Callable[[os.DirEntry[str]], object] | None = None) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        kept = [entry for entry in filter(wanted, found) if not is_litter(entry.name)]
    return sorted(kept, key=lambda entry: natural_order(entry.name))


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


@dataclass(frozen=True)
class Folder:
    steps: tuple[str, ...]
    """The names that lead here from the root."""
    images: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)

    def path_of(self, name: str) -> str:
        return "/".join((*self.steps, name))


def walk(root: Path) -> Iterator[Folder]:
    """Every folder once. Links are followed last, so a folder that is also linked to keeps its own name."""
    visited: set[Path] = set()
    pending: deque[tuple[tuple[str, ...], Path]] = deque([((), root.resolve())])
    above = set(root.resolve().parents)
    while pending:
        steps, real = pending.popleft()
        if real in visited or real in above:
            continue
        if len(steps) > MAX_NESTING:
            raise PatchmillError(f"{root.joinpath(*steps)} lies more than {MAX_NESTING} folders deep; flatten the tree")
        visited.add(real)
        folder, below = Folder(steps), []
        for entry in entries(real):
            if not is_folder(entry):
                names = folder.images if has_image_suffix(entry.name) or _begins_like_image(entry) else folder.others
                names.append(entry.name)
            elif not entry.is_symlink():
                below.append(((*steps, entry.name), real / entry.name))
            elif (target := Path(entry.path).resolve()) not in real.parents:
                pending.append(((*steps, entry.name), target))
        pending.extendleft(reversed(below))
        yield folder


def _begins_like_image(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):
        if entry.is_file():
            with Path(entry.path).open("rb") as file:
                return image_format(file.read(SIGNATURE_BYTES)) is not None
    return False

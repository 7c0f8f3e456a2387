"""The one rule for writing a file whose name the user chose."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from patchmill.ingest.base.durable import atomic_path
from patchmill.ingest.base.errors import PatchmillError

Loss = Callable[[Path], str | None]
"""What replacing an existing file would lose, as words that follow its name. None if it would lose nothing."""

FOREIGN = "was not written by this command"


@dataclass(frozen=True)
class Output:
    """It replaces only a file that Patchmill wrote, and whose work this command makes again, unless told to.

    Making one checks that, so make it before any work is done. It is checked again when the file takes its name.
    """

    path: Path
    loss: Loss
    overwrite: bool = False
    others: Sequence[Path] = ()
    """The command's inputs and its other outputs, which not even `overwrite` replaces."""
    companion: "Output | None" = None
    """A file that describes this one, and takes its name next. The old one goes first, so the two never disagree."""

    def __post_init__(self) -> None:
        if any(_is_same(self.path, other) for other in self.others):
            raise PatchmillError(f"{self.path} is given twice, and would be written over; choose another name")
        self._check()

    @contextmanager
    def partial(self) -> Iterator[Path]:
        """A path to write to. If the block ends well, that file takes the name; otherwise nothing is left of it."""
        target = self.path.resolve() if self.path.is_symlink() else self.path
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(target, rename=self._rename) as partial:
            yield partial

    def write_bytes(self, data: bytes) -> None:
        with self.partial() as partial:
            partial.write_bytes(data)

    def _rename(self, partial: Path, target: Path) -> None:
        if self.companion:
            self._check()
            self.companion._check()
            self.companion.path.resolve().unlink(missing_ok=True)
        try:
            target.hardlink_to(partial)  # of several writers, on any nodes, this succeeds for only one
        except OSError:  # the name is taken, or the file system has no links
            self._check()
            partial.replace(target)

    def _check(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_file():
            raise PatchmillError(f"{self.path} is a folder or a device; give the name of a file to write")
        if self.overwrite or not self.path.stat().st_size:
            return
        loss: str | None = FOREIGN
        with suppress(Exception):  # a file of any kind may be there, and no reader expects them all
            loss = self.loss(self.path)
        if loss:
            raise PatchmillError(f"{self.path} {loss}; choose another name, or replace it with --overwrite")


def unless_signed(pattern: bytes, within: int = 1024) -> Loss:
    """For files that only show other work, such as pictures. Ours have `pattern` within their first bytes."""

    def loss(path: Path) -> str | None:
        with path.open("rb") as file:
            return None if re.search(pattern, file.read(within)) else FOREIGN

    return loss


def _is_same(a: Path, b: Path) -> bool:
    with suppress(OSError):
        return a.samefile(b)
    return os.path.realpath(a) == os.path.realpath(b)

"""hloc's lists of pairs, with two photos' names on each line."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from patchmill.features.files.hloc import FeatureFile
from patchmill.features.pairs import Pair
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.outputs import FOREIGN, Output
from patchmill.ingest.base.text import read_text, some_of

SHOWN = 120
"""The characters of a bad line that an error repeats."""


def read_pairs(path: Path, first: FeatureFile, second: FeatureFile) -> list[Pair]:
    """A name may hold spaces, so a line is split wherever that gives two known ones.

    `second` is a map, or `first` again. A line may name the map's photo first, if that is its only reading.
    """
    pairs: dict[Pair, None] = {}
    longest = 4 * max(map(len, first.names + second.names))  # in any spelling of its accents
    for number, line in enumerate(map(str.strip, read_text(path).splitlines()), 1):
        gaps = [gap for gap in re.finditer(r"\s+|$", line) if gap.start() <= longest]
        halves = [(line[: gap.start()], line[gap.end() :][:longest]) for gap in gaps]
        readings = _known(halves, first, second) or _known([(b, a) for a, b in halves], first, second)
        is_comment = line.startswith("#") and not any(first.find(a) or second.find(a) for a, _ in halves)
        if len(readings) == 1:
            a, b = readings[0]
            if first is not second or (a != b and (b, a) not in pairs):
                pairs[a, b] = None
        elif line and not is_comment:
            wanted = f"two of {some_of(first.names)}"
            if first is not second:
                wanted = f"one of {some_of(first.names, 2)}, and one of {some_of(second.names, 2)}"
            raise PatchmillError(
                f"{path}, line {number}: {line[:SHOWN]!r}{'…' if line[SHOWN:] else ''} must split at just one space "
                f"into {wanted}"
            )
    return list(pairs)


def _known(halves: list[Pair], first: FeatureFile, second: FeatureFile) -> list[Pair]:
    named = [(first.find(a), second.find(b)) for a, b in halves]
    return [(a, b) for a, b in named if a and b]


def list_text(pairs: Iterable[Pair]) -> bytes:
    return "".join(f"{a} {b}\n" for a, b in sorted(pairs)).encode()


def list_output(
    path: Path,
    first: FeatureFile,
    second: FeatureFile,
    is_tried: Callable[[Pair], bool],
    overwrite: bool,
    others: list[Path],
) -> Output:
    """hloc reads no comment that could sign a list. One is replaced if it has our form, and its pairs are tried."""
    if spaced := [name for name in dict.fromkeys(first.names + second.names) if len(name.split()) > 1]:
        raise PatchmillError(
            f"hloc cannot read a list with spaces in its names; rename {some_of(spaced)}, or leave out --pairs-out"
        )

    def loss(old: Path) -> str | None:
        with old.open("rb") as file:
            pairs = [(a, b) for a, b in (line.decode().split() for line in file)]
        if old.read_bytes() != list_text(pairs):
            return FOREIGN
        return None if _known(pairs, first, second) == pairs and all(map(is_tried, pairs)) else "lists other pairs"

    return Output(path, loss, overwrite, others)

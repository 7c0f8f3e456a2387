"""What a reader hands to ingest, inspect and embed: a source's labels up front, and its pixels in sequence."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.labels import CONFUSER, Label

NEGATIVE_LABELS = ("confusers", "identities")
NAME_THE_LABELS = "name them with --labels-key (`patchmill inspect` shows what is there)"

BLOCK_BYTES = 4 * 2**20
"""About how much a reader should yield at once: small enough to stay in the processor's cache."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The user's corrections to how a source is read. Keys are names joined by `/`."""

    patches_key: str | None = None
    labels_key: tuple[str, ...] = ()
    confusers_key: str | None = None
    axes: str | None = None
    """The stored array's axes as `inspect` lists them, in the letters n, c, h (angle) and w (radius): `nwh`."""
    track_ids: Literal["global", "per-sequence"] | None = None
    negative_labels: Literal["confusers", "identities"] | None = None
    """What labels below -1 are. A source that has any is refused until this is given."""

    def __post_init__(self) -> None:
        if self.negative_labels not in (None, *NEGATIVE_LABELS):
            raise PatchmillError(f"negative_labels cannot be {self.negative_labels!r}; choose confusers or identities")


@dataclass(frozen=True)
class Labels:
    """Each row's label, with every distinct label held once."""

    values: Sequence[Label]
    codes: NDArray[np.int32]
    """For each row, a position in `values`, or CONFUSER."""
    missing: int = 0
    """How many of the rows coded CONFUSER merely lack a label. They are read as BadRows."""

    @property
    def confuser_count(self) -> int:
        return int(np.count_nonzero(self.codes == CONFUSER)) - self.missing

    @classmethod
    def of(cls, labels: Iterable[Label | None]) -> Self:
        """Gather labels one row at a time; None marks a confuser."""
        seen: dict[Label, int] = {}
        codes = np.fromiter((CONFUSER if x is None else seen.setdefault(x, len(seen)) for x in labels), np.int32)
        return cls(list(seen), codes)

    @classmethod
    def confusers(cls, rows: int) -> Self:
        return cls([], np.full(rows, CONFUSER, np.int32))


@dataclass(frozen=True)
class Block:
    """Consecutive rows of one size. The arrays may be strided views: readers transpose, but never copy to do so."""

    pixels: NDArray[Any]
    """(rows, height, width), gray. uint8 and uint16 are fractions of their full scale; other types are values."""
    mask: NDArray[Any] | None = None
    """Validity, shaped and scaled like the pixels: 0 is invalid and 1 is valid."""

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, rows: slice) -> "Block":
        return Block(self.pixels[rows], None if self.mask is None else self.mask[rows])


@dataclass(frozen=True)
class BadRows:
    """Consecutive rows that could not be read. They end an ingest, or are listed under `--skip-bad`."""

    reason: str
    rows: int = 1
    spoils_part: bool = False
    """The fault may lie in the rows already read, as when a stream fails the checksum at its end."""

    def __len__(self) -> int:
        return self.rows


class Piece(NamedTuple):
    """Some rows of a part, yet to be read. Any thread may do so, while others read other pieces."""

    rows: range
    blocks: Iterable[Block | BadRows]


@dataclass(frozen=True, kw_only=True)
class Part:
    """A run of patches stored in one place: an array, a table, a folder of images. It holds no file open."""

    file: Path
    """The source's path, or a file or folder inside it."""
    key: str = ""
    rows: int
    labels: Labels | None = None
    """None where the source has no labels: it can be embedded, but not ingested."""
    shape: tuple[int, int]
    """Height and width of the typical patch. Blocks of other sizes are for ingest to resize or refuse."""
    masked: bool = False
    read: Callable[[int], Iterator[Block | BadRows]]
    """Every row from the given one to the last, in order, in bounded memory."""
    pieces: Callable[[int], Iterator[Piece]] | None = None
    """The same rows in pieces of about one block, where decoding is worth sharing out. It may yield none at all."""
    split: str | Sequence[str] | None = None
    """The split that the source itself declares, for all rows or for each. File names are not the reader's concern."""
    names: Sequence[str] | None = None
    """Each row's own name, where it has one: a path inside the folder `file`, or a member or entry of that file."""
    other_files: Callable[[], Iterable[Path]] = tuple
    """The files besides `file` that pixels or masks are read from."""
    warnings: Sequence[str] = ()
    """Choices that a user may have meant otherwise, each with its remedy."""
    held_back: str | None = None
    """An unused column, or a value in one, which suggests that some rows are not for training."""
    remedy_unlabelled: str = NAME_THE_LABELS
    is_reference: bool = False
    """Its labelled rows show the board's own rendering."""
    angles: NDArray[np.float32] | None = None
    """Each row's obliquity in radians, or NaN."""
    boards: Labels | None = None
    """Each row's board, where the source says so apart from the labels, as it must for confusers."""
    global_ids: bool = False
    """A label's last field is a track id, which names the identity even without its board."""
    patch_type: str | None = None
    """As declared: `log-polar`, `cartesian` or `original`."""
    scale: float | None = None
    """The declared outer radius, in blob sigmas."""

    @property
    def place(self) -> str:
        return f"{self.file}, {self.key}" if self.key else str(self.file)

    def locate(self, row: int) -> str:
        """Where a row is, for a message."""
        name = f" ({self.names[row]})" if self.names is not None else ""
        return f"{self.place}, row {row}{name}"


@dataclass(frozen=True, kw_only=True)
class Source:
    """A file or folder, as a reader understood it. Its parts come in the source's own order."""

    path: Path
    format: str
    parts: Sequence[Part]
    reading: Sequence[str] = ()
    """How it is read, a line a decision: keys, axis order, channels, and the flags that change them."""
    left_out: Sequence[str] = ()
    """Patch-shaped arrays, or files, that no part takes."""
    bad_files: Sequence[tuple[Path, str]] = ()
    """Files of a folder that could not be opened, each with the reason."""
    log_polar: bool | None = None
    """Known for some layouts; otherwise ingest judges by the pixels."""
    local_labels: bool = False
    """Labels are mere positions or counters, so an equal label in another source is another identity."""
    pairs: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    """A benchmark's evaluation pairs by name: (pairs, 2) rows of the first part."""

    def name_of(self, file: Path) -> str:
        """A file's path from the source's own name on, which does not depend on where the source lies."""
        return "/".join((Path(os.path.normpath(self.path.absolute())).name, *file.relative_to(self.path).parts))


class Reader(Protocol):
    """One source format. A module with these three functions is a reader."""

    def recognises(self, path: Path) -> bool:
        """Judge by content, cheaply."""

    def outline(self, path: Path) -> list[str]:
        """The tree of what is there, with shapes and types. Works also where `open_source` would refuse."""

    def open_source(self, path: Path, options: ReadOptions) -> Source:
        """Read the labels, and no more pixels than it takes to learn their shape. Raises PatchmillError."""

"""What an array container holds, whatever its format: a tree of groups and arrays that keeps no file open."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from operator import itemgetter
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.text import some_of
from patchmill.ingest.sources.source import BLOCK_BYTES

OUTLINE_MEMBERS = 20
OUTLINE_LINES = 200

Slicer = Callable[[int, int], NDArray[Any]]
"""The entries from start to stop along one axis. Calls go forwards through the array."""


class ReadError(Exception):
    """Some stored bytes cannot be read. The message is the reason; whoever catches it knows the file and the row."""


class CutOffError(ReadError):
    """Nothing further on in the array can be read either."""


class StreamError(CutOffError):
    """A compressed stream is damaged. Its checksum lies at its end, so nothing that it has given can be trusted."""


class Storage(Protocol):
    """Where an array's values are."""

    def open(self, axis: int) -> AbstractContextManager[Slicer]: ...

    def entries_at_once(self, axis: int) -> int:
        """How many entries along the axis are best read together."""


@runtime_checkable
class Divisible(Protocol):
    """Storage that is slow to decode, so that it pays to share the work out."""

    def for_threads(self, axis: int) -> Storage | None:
        """The same values in a storage that many threads can open and read at once, if there is one."""


@dataclass(frozen=True, kw_only=True)
class Node:
    names: tuple[str, ...]
    """The way here from the root."""
    alias: str = ""
    """Stands for the key where the node is a file of its own."""

    @property
    def key(self) -> str:
        return self.alias or "/".join(self.names)

    @property
    def name(self) -> str:
        return self.names[-1] if self.names else ""


@dataclass(frozen=True, kw_only=True)
class Array(Node):
    file: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    storage: Storage
    gathered: bool = False
    """The first axis runs over a vector whose elements are stored apart."""
    runs: NDArray[np.int64] | None = None
    """Where the first axis joins inner vectors end to end, their lengths."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def slices(self) -> Iterator[NDArray[Any]]:
        """The values in slices along the first axis; a scalar is one slice of one."""
        length = self.shape[0] if self.shape else 1
        step = self.storage.entries_at_once(0)
        if self.size:
            with self.storage.open(0) as entries:
                for start in range(0, length, step):
                    yield entries(start, min(start + step, length))


@dataclass(frozen=True, kw_only=True)
class Group(Node):
    """Named members: a group, a struct, a Dict, an archive, or the fields of an array of records."""

    kind: str = "group"
    members: dict[str, Node] = field(default_factory=dict)
    refusal: str = ""
    """Set where it may be a wrapper, whose members are not its value. Only a key that names one of them reaches it."""


@dataclass(frozen=True, kw_only=True)
class Unreadable(Node):
    """Kept in the tree, so that what cannot be read never looks absent."""

    reason: str


@dataclass(frozen=True, eq=False)
class Held:
    """Storage for a value small enough to have been read already."""

    values: NDArray[Any]

    @contextmanager
    def open(self, axis: int) -> Iterator[Slicer]:
        yield lambda start, stop: self.values[along(axis, start, stop)]

    def entries_at_once(self, axis: int) -> int:
        return max(1, self.values.size)


@dataclass(frozen=True)
class Derived:
    """Storage for a function of another's values, such as one field of its records."""

    stored: Storage
    function: Callable[[NDArray[Any]], NDArray[Any]]

    @contextmanager
    def open(self, axis: int) -> Iterator[Slicer]:
        with self.stored.open(axis) as entries:
            yield lambda start, stop: self.function(entries(start, stop))

    def entries_at_once(self, axis: int) -> int:
        return self.stored.entries_at_once(axis)


def along(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))


def entries_within(shape: tuple[int, ...], dtype: np.dtype[Any], axis: int, budget: int = BLOCK_BYTES) -> int:
    """How many entries along an axis fit in a budget of bytes; at least one."""
    # A string's pointer takes 8 bytes, and the Python object behind it several times that.
    item = dtype.itemsize * (8 if dtype.hasobject else 1)
    return max(1, budget // max(1, item * math.prod(shape[:axis] + shape[axis + 1 :])))


def metadata(dtype: np.dtype[Any]) -> dict[str, Any]:
    return dict(dtype.metadata or {})


def wide_integer(signed: bool) -> np.dtype[Any]:
    """128 bits, such as a UUID, for which NumPy has no type."""
    return np.dtype("V16", metadata={"signed": signed})


def is_wide(dtype: np.dtype[Any]) -> bool:
    return "signed" in metadata(dtype)


def is_pixel_type(dtype: np.dtype[Any]) -> bool:
    """Numbers, also inside Julia's RGB or inside wrappers of one field, as in Gray{N0f8}."""
    fields = dtype.names or ()
    if {"r", "g", "b"} <= set(fields):
        return is_pixel_type(dtype["r"])
    return is_pixel_type(dtype[0]) if len(fields) == 1 else dtype.kind in "buif"


def split_fields(array: Array) -> Node:
    """An array of records becomes a group of columns, so that keys reach its fields. Pixel types stay whole."""
    if not array.dtype.names or (len(array.shape) > 1 and is_pixel_type(array.dtype)):
        return array
    columns = {
        name: replace(
            array,
            names=(*array.names, name),
            alias="",
            shape=array.shape + array.dtype[name].shape,
            dtype=array.dtype[name].base,
            storage=Derived(array.storage, itemgetter(name)),
            gathered=array.gathered or (len(array.shape) == 1 and bool(array.dtype[name].shape)),
        )
        for name in array.dtype.names
    }
    members = {name: split_fields(column) for name, column in columns.items()}
    return Group(names=array.names, alias=array.alias, kind="records", members=members)


def walk(node: Node) -> Iterator[Node]:
    yield node
    if isinstance(node, Group):
        for member in node.members.values():
            yield from walk(member)


def type_name(dtype: np.dtype[Any]) -> str:
    if dtype.names:
        return f"colour {type_name(dtype['r'])}" if "r" in dtype.names else type_name(dtype[0])
    if is_wide(dtype):
        return "int128"
    if dtype.kind == "V" or isinstance(metadata(dtype).get("vlen"), np.dtype):
        return "bytes"
    return "text" if dtype.kind in "OSU" else dtype.name


def summary(node: Node) -> str:
    if isinstance(node, Unreadable):
        return f"cannot be read: {node.reason}"
    if isinstance(node, Group):
        return node.kind
    assert isinstance(node, Array)
    runs = "" if node.runs is None else f", from {len(node.runs):,} inner vectors"
    return f"{' × '.join(map(str, node.shape)) or 'one'} {type_name(node.dtype)}{runs}"


def listed(nodes: Sequence[Node], most: int = 12) -> str:
    """Keys with their shapes, for a message."""
    return some_of([f"{node.key} ({summary(node)})" for node in nodes], most) or "nothing"


def leaves(node: Node) -> list[Node]:
    return [leaf for leaf in walk(node) if not isinstance(leaf, Group)]


def outline_of(root: Group) -> list[str]:
    lines = list(_lines(root, ""))
    if len(lines) > OUTLINE_LINES:
        return [*lines[:OUTLINE_LINES], f"... and {len(lines) - OUTLINE_LINES:,} more lines"]
    return lines


def _lines(group: Group, indent: str) -> Iterator[str]:
    for member in list(group.members.values())[:OUTLINE_MEMBERS]:
        yield f"{indent}{member.alias or member.name}{'/' if isinstance(member, Group) else ''}  {summary(member)}"
        if isinstance(member, Group):
            yield from _lines(member, indent + "  ")
    if len(group.members) > OUTLINE_MEMBERS:
        yield f"{indent}... and {len(group.members) - OUTLINE_MEMBERS:,} more"

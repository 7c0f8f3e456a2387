"""Routes that find an array again in a reopened HDF5 file, and the storage that reads along them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.limits import MAX_DECODED_BYTES
from patchmill.ingest.sources.arrays.flat import GATHER_BYTES
from patchmill.ingest.sources.arrays.tree import ReadError, Slicer, entries_within
from patchmill.ingest.sources.hdf5.objects import OpenFile, hdf5_errors
from patchmill.ingest.sources.hdf5.opening import opened
from patchmill.ingest.sources.hdf5.values import Dataset, Scalar, Value, is_nothing

EACH = None

Route = tuple[str | int | None, ...]
"""Steps from the root: a member's name, a position in a vector, or EACH element of one."""

Starts = dict[Route, NDArray[np.int64]]
"""For a route to many vectors, where each begins when they are joined end to end, and where the last ends."""


def follow(file: OpenFile, route: Route, starts: Starts, first: int = 0) -> Iterator[Value]:
    """Every value at the end of a route, from the given one on."""
    if not route:
        yield file.root
        return
    before, step = route[:-1], route[-1]
    if step is EACH:
        vector, skip = _place(starts[before], first) if first else (0, 0)
        for value in follow(file, before, starts, vector):
            yield from file.elements(value, skip)
            skip = 0
    else:
        for value in follow(file, before, starts, first):
            yield file.member(value, step) if isinstance(step, str) else next(file.elements(value, step))


def _place(starts: NDArray[np.int64], entry: int) -> tuple[int, int]:
    """Which vector holds an entry, and where in it."""
    vector = int(np.searchsorted(starts, entry, side="right")) - 1
    return vector, entry - int(starts[vector])


@dataclass(frozen=True)
class Sliced:
    """Storage for an array that HDF5 has to decode, such as many chunks or strings, or for a view."""

    path: Path
    route: Route
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk: tuple[int, ...] | None

    @contextmanager
    def open(self, axis: int) -> Iterator[Slicer]:
        with opened(self.path) as file:
            with hdf5_errors():
                dataset = next(follow(file, self.route, {}))
                if not isinstance(dataset, Dataset) or dataset.shape != self.shape:
                    raise ReadError("the file changed while it was being read")
                entries = file.datasets.slicer(dataset, axis)
            yield hdf5_errors()(entries)

    def entries_at_once(self, axis: int) -> int:
        entries = entries_within(self.shape, self.dtype, axis)
        if self.chunk is None:
            return entries
        # Whole chunks, so that each is inflated once.
        whole = max(1, entries // self.chunk[axis]) * self.chunk[axis]
        return min(whole, entries_within(self.shape, self.dtype, axis, GATHER_BYTES))


@dataclass(frozen=True)
class Gathered:
    """Storage for the values at the end of a route through vectors: stacked, or joined along their first axes."""

    path: Path
    route: Route
    starts: Starts
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    joined: bool = False

    @contextmanager
    def open(self, axis: int) -> Iterator[Slicer]:
        with opened(self.path) as file:
            yield hdf5_errors()(partial(self._slice, file))

    def entries_at_once(self, axis: int) -> int:
        return entries_within(self.shape, self.dtype, 0)

    def _slice(self, file: OpenFile, start: int, stop: int) -> NDArray[Any]:
        if self.joined:
            return _alike(self._pieces(file, start, stop - start))
        values = islice(follow(file, self.route, self.starts, start), stop - start)
        if len(self.shape) == 1:
            return np.fromiter(map(_scalar, values), object, stop - start)
        return _alike(file.datasets.whole(self._dataset(value))[None] for value in values)

    def _pieces(self, file: OpenFile, start: int, wanted: int) -> Iterator[NDArray[Any]]:
        vector, skip = _place(self.starts[self.route], start)
        for value in follow(file, self.route, self.starts, vector):
            if count := min(wanted, length_of(value) - skip):
                yield file.datasets.read(self._dataset(value), skip, skip + count)
            skip, wanted = 0, wanted - count
            if not wanted:
                return

    def _dataset(self, value: Value) -> Dataset:
        axes = len(self.shape) if self.joined else len(self.shape) - 1
        if not isinstance(value, Dataset) or len(value.shape) != axes or 0 in value.shape:
            raise ReadError("the element is missing or empty, or is not an array like the others")
        return value


def length_of(value: Value) -> int:
    if is_nothing(value):
        return 0
    if not isinstance(value, Dataset):
        raise ReadError("an element is not an array like the others")
    return value.shape[0]


def _scalar(value: Value) -> Any:
    if not isinstance(value, Scalar):
        raise ReadError("an element is an array, where the others are single values")
    return value.value.item() if isinstance(value.value, np.generic) else value.value


def _alike(pieces: Iterator[NDArray[Any]]) -> NDArray[Any]:
    """Joins the pieces. Unlike ones are an error, after which the caller takes them one at a time."""
    taken: list[NDArray[Any]] = []
    size = 0
    for piece in pieces:
        size += piece.nbytes
        if taken and (piece.shape[1:] != taken[0].shape[1:] or piece.dtype != taken[0].dtype):
            raise ReadError("the elements differ in size or type")
        if size > MAX_DECODED_BYTES:
            raise ReadError("the elements are far larger than the first")
        taken.append(piece)
    return np.concatenate(taken)

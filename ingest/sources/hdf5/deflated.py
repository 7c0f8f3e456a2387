"""Arrays in many deflated chunks, which threads can read without HDF5.

HDF5 inflates with zlib, under a lock that admits one thread. libdeflate is nearly twice as fast, and releases the GIL.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, BinaryIO

import numpy as np
from h5py import h5o
from numpy.typing import NDArray

from patchmill.ingest.base.page_cache import done_reading
from patchmill.ingest.sources.arrays.tree import ReadError, Slicer, Storage, along, entries_within
from patchmill.ingest.sources.hdf5.btree import Places, btree_of, chunk_places
from patchmill.ingest.sources.hdf5.chunks import DEFLATE, SHUFFLE, filters_of
from patchmill.ingest.sources.hdf5.objects import OpenFile
from patchmill.ingest.sources.hdf5.routes import Route, Sliced
from patchmill.ingest.sources.hdf5.types import memory_type
from patchmill.ingest.sources.hdf5.values import Dataset

REMEMBERED_BYTES = 2**16
GAP_BYTES = 2**16
"""Chunks that lie no further apart than this come in one read."""


@dataclass(frozen=True)
class Deflated(Sliced):
    """Its chunks are looked up only when threads are about to read them, since a file may have millions."""

    chunk: tuple[int, ...]
    shuffled: bool
    base: int
    btree: int

    def for_threads(self, axis: int) -> Storage | None:
        if self.chunk[axis] > entries_within(self.shape, self.dtype, axis):  # each would hold more than a block
            return None
        with self.path.open("rb") as file:
            places = chunk_places(file, self.base, self.btree, self.shape, self.chunk)
        return _Located(self, places) if places["size"].all() else None


def deflated(file: OpenFile, route: Route, dataset: Dataset) -> Deflated | None:
    """None for an array that only HDF5 can decode."""
    if dataset.view is not None or dataset.dtype.hasobject or dataset.dtype.shape:
        return None
    settings = dataset.id.get_create_plist()
    filters = filters_of(settings)
    if filters not in ([DEFLATE], [SHUFFLE, DEFLATE]) or dataset.id.get_type() != memory_type(dataset.dtype):
        return None
    btree = btree_of(file.heaps.file, file.base, h5o.get_info(dataset.id).addr)
    if btree is None:
        return None
    shuffled = SHUFFLE in filters
    return Deflated(file.path, route, dataset.shape, dataset.dtype, settings.get_chunk(), shuffled, file.base, btree)


@dataclass(frozen=True, eq=False)
class _Located:
    """Storage that is quick to open, and that many threads can read at once."""

    array: Deflated
    places: Places

    @contextmanager
    def open(self, axis: int) -> Iterator[Slicer]:
        with self.array.path.open("rb", buffering=0) as file:
            yield partial(self._slice, file, axis)

    def entries_at_once(self, axis: int) -> int:
        return self.array.entries_at_once(axis)

    def _slice(self, file: BinaryIO, axis: int, start: int, stop: int) -> NDArray[Any]:
        chunk, dtype = self.array.chunk, self.array.dtype
        first, skipped = divmod(start, chunk[axis])
        places = self.places[along(axis, first, math.ceil(stop / chunk[axis]))]
        raw = _chunks(file, places.ravel(), math.prod(chunk) * dtype.itemsize)
        done_reading(file, int(places["offset"].min()), int(places["size"].sum()))
        if self.array.shuffled:
            planes = raw.reshape(places.size, dtype.itemsize, -1).swapaxes(0, 1)
            raw = np.stack(list(planes), axis=-1)
        values = _joined(raw.view(dtype).reshape(places.shape + chunk))
        # Chunks at the array's edges reach beyond it.
        wanted = [slice(side) for side in self.array.shape]
        wanted[axis] = slice(skipped, skipped + stop - start)
        return values[tuple(wanted)]


def _chunks(file: BinaryIO, places: Places, size: int) -> NDArray[np.uint8]:
    """Inflated to `size` bytes each, one after another."""
    raw = np.empty(len(places) * size, np.uint8)
    into = raw.data
    for number, packed in _stored(file, places, longest=2 * size + GAP_BYTES):
        # A small chunk that shrinks this far is a mask or a blank, and those recur.
        recurs = 64 * len(packed) < size <= REMEMBERED_BYTES
        chunk = _remembered(bytes(packed), size) if recurs else _inflated(packed, size)
        into[number * size : (number + 1) * size] = chunk
    return raw


def _stored(file: BinaryIO, places: Places, longest: int) -> Iterator[tuple[int, memoryview]]:
    """Each chunk's number and bytes, in the file's order. A damaged index may give a chunk any length."""
    order = np.argsort(places["offset"])
    starts = places["offset"][order]
    stops = starts + np.minimum(places["size"][order], longest)
    gaps = np.flatnonzero(starts[1:] - stops[:-1] > GAP_BYTES) + 1
    for run in np.split(np.stack([order, starts, stops], 1), gaps):
        first, last = int(run[0, 1]), int(run[:, 2].max())
        try:
            data = memoryview(os.pread(file.fileno(), last - first, first))
        except (OSError, ValueError, OverflowError) as error:
            raise ReadError(str(error)) from error
        for number, start, stop in run.tolist():
            yield number, data[start - first : stop - first]


def _inflated(packed: bytes | memoryview, size: int) -> bytearray:
    import deflate  # only here, so that all else works without it

    try:
        chunk = deflate.zlib_decompress(packed, size)
    except deflate.DeflateError as error:
        raise ReadError("its compressed chunk is damaged or cut off") from error
    if len(chunk) != size:
        raise ReadError(f"its chunk holds {len(chunk):,} bytes, and not {size:,}")
    return chunk


_remembered = lru_cache(maxsize=128)(_inflated)


def _joined(chunks: NDArray[Any]) -> NDArray[Any]:
    """One array from a grid of chunks. Chunks of whole patches need no copy."""
    rank = chunks.ndim // 2
    paired = chunks.transpose([axis + side for axis in range(rank) for side in (0, rank)])
    return paired.reshape(np.multiply(chunks.shape[:rank], chunks.shape[rank:]))

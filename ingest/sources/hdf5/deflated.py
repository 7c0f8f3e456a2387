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
from numpy.typing import NDArray

from patchmill.ingest.base.page_cache import done_reading
from patchmill.ingest.sources.arrays.tree import ReadError, Slicer, Storage, along, entries_within
from patchmill.ingest.sources.hdf5.btree import Places, chunk_places
from patchmill.ingest.sources.hdf5.chunks import DEFLATE, SHUFFLE, filters_of
from patchmill.ingest.sources.hdf5.headers import RawFile, header_of, raw_file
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
    header: int

    def for_threads(self, axis: int) -> Storage | None:
        if self.chunk[axis] > entries_within(self.shape, self.dtype, axis):  # each would hold more than a block
            return None
        with raw_file(self.path, self.base) as raw:
            places = chunk_places(raw, self.header, self.shape, self.chunk)
        return None if places is None else _Located(self, places)


def sliced(raw: RawFile, route: Route, dataset: Dataset) -> Sliced:
    """Storage that reads through HDF5, and offers itself to threads if it can."""
    path, shape, dtype = raw.path, dataset.shape, dataset.dtype
    if dataset.view is not None:
        return Sliced(path, route, shape, dtype, None)
    settings = dataset.id.get_create_plist()
    filters = filters_of(settings)
    chunk = settings.get_chunk() if filters else None
    as_in_memory = not dtype.hasobject and not dtype.shape and dataset.id.get_type() == memory_type(dtype)
    if chunk and as_in_memory and filters in ([DEFLATE], [SHUFFLE, DEFLATE]):
        return Deflated(path, route, shape, dtype, chunk, SHUFFLE in filters, raw.base, header_of(dataset.id))
    return Sliced(path, route, shape, dtype, chunk)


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
        size = math.prod(chunk) * dtype.itemsize
        raw = _inflated(_stored(file, places.ravel(), size), size)
        done_reading(file, int(places["offset"].min()), int(places["size"].sum()))
        if self.array.shuffled:
            planes = raw.reshape(places.size, dtype.itemsize, -1).swapaxes(0, 1)
            raw = np.stack(list(planes), axis=-1)
        values = _joined(raw.view(dtype).reshape(places.shape + chunk))
        # Chunks at the array's edges reach beyond it.
        wanted = [slice(side) for side in self.array.shape]
        wanted[axis] = slice(skipped, skipped + stop - start)
        return values[tuple(wanted)]


def _stored(file: BinaryIO, places: Places, size: int) -> list[memoryview]:
    """Each chunk's bytes. They are read in the file's order, neighbours together."""
    order = np.argsort(places["offset"])
    starts = places["offset"][order]
    stops = starts + np.minimum(places["size"][order], 2 * size + GAP_BYTES)  # a damaged index may give any length
    gaps = np.flatnonzero(starts[1:] - stops[:-1] > GAP_BYTES) + 1
    chunks: list[memoryview] = []
    for run in np.split(np.stack([starts, stops], 1), gaps):
        first, last = int(run[0, 0]), int(run[:, 1].max())
        try:
            data = memoryview(os.pread(file.fileno(), last - first, first))
        except (OSError, ValueError, OverflowError) as error:
            raise ReadError(str(error)) from error
        chunks += [data[start:stop] for start, stop in (run - first).tolist()]
    return [chunks[rank] for rank in np.argsort(order).tolist()]


def _inflated(chunks: list[memoryview], size: int) -> NDArray[np.uint8]:
    """`size` bytes from each chunk, one after another."""
    # A small chunk that shrinks this far is a mask or a blank, and those recur.
    recurring = size // 64 if size <= REMEMBERED_BYTES else 0
    parts = [_remembered(bytes(chunk), size) if len(chunk) < recurring else _inflate(chunk, size) for chunk in chunks]
    return np.frombuffer(b"".join(parts), np.uint8)


def _inflate(packed: bytes | memoryview, size: int) -> bytes:
    import deflate  # only here, so that all else works without it

    try:
        chunk = deflate.zlib_decompress(packed, size)
    except deflate.DeflateError as error:
        raise ReadError("its compressed chunk is damaged or cut off") from error
    if len(chunk) != size:
        raise ReadError(f"its chunk holds {len(chunk):,} bytes, and not {size:,}")
    return bytes(chunk)  # `join` releases the GIL for bytes, but not for bytearrays


_remembered = lru_cache(maxsize=128)(_inflate)


def _joined(chunks: NDArray[Any]) -> NDArray[Any]:
    """One array from a grid of chunks. Chunks of whole patches need no copy."""
    rank = chunks.ndim // 2
    paired = chunks.transpose([axis + side for axis in range(rank) for side in (0, rank)])
    return paired.reshape(np.multiply(chunks.shape[:rank], chunks.shape[rank:]))

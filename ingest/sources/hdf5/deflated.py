"""Arrays in many deflated chunks, which threads can read without HDF5.

HDF5 inflates with zlib, under a lock that admits one thread. libdeflate is nearly twice as fast, and releases the GIL.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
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

READ_BYTES = 2**17
"""Neighbouring chunks come in one read of this size."""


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
        with self.array.path.open("rb", buffering=READ_BYTES) as file:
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
    longest = 2 * size + READ_BYTES  # a damaged index may give a chunk any length
    inflated = partial(_inflated, size=size)
    remembered = cache(inflated)
    for number, (offset, stored) in enumerate(places.tolist()):
        try:
            file.seek(offset)
            packed = file.read(min(stored, longest))
        except (OSError, ValueError) as error:
            raise ReadError(str(error)) from error
        # A chunk that shrinks this far is a mask or a blank, and those recur.
        chunk = remembered(packed) if stored < size // 64 else inflated(packed)
        into[number * size : (number + 1) * size] = chunk
    return raw


def _inflated(packed: bytes, size: int) -> bytearray:
    import deflate  # only here, so that all else works without it

    try:
        chunk = deflate.zlib_decompress(packed, size)
    except deflate.DeflateError as error:
        raise ReadError("its compressed chunk is damaged or cut off") from error
    if len(chunk) != size:
        raise ReadError(f"its chunk holds {len(chunk):,} bytes, and not {size:,}")
    return chunk


def _joined(chunks: NDArray[Any]) -> NDArray[Any]:
    """One array from a grid of chunks. Chunks of whole patches need no copy."""
    rank = chunks.ndim // 2
    paired = chunks.transpose([axis + side for axis in range(rank) for side in (0, rank)])
    return paired.reshape(np.multiply(chunks.shape[:rank], chunks.shape[rank:]))

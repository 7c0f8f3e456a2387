"""Arrays in many deflated chunks, read without HDF5.

HDF5 inflates with zlib, under a lock that admits one thread. So it only tells us where the chunks lie, and
libdeflate, which is nearly twice as fast and releases the GIL, inflates them.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from operator import floordiv
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from h5py import h5s
from numpy.typing import NDArray

from patchmill.ingest.base.page_cache import done_reading
from patchmill.ingest.sources.arrays.tree import ReadError, Slicer, along, entries_within
from patchmill.ingest.sources.hdf5.chunks import DEFLATE, SHUFFLE, filters_of
from patchmill.ingest.sources.hdf5.types import memory_type
from patchmill.ingest.sources.hdf5.values import Dataset

READ_BYTES = 2**17
"""Neighbouring chunks come in one read of this size."""

Offsets = NDArray[np.int64]
Sizes = NDArray[np.uint32]


@dataclass(frozen=True, eq=False)
class Deflated:
    """Storage that is quick to open, and that many threads can read at once."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk: tuple[int, ...]
    shuffled: bool
    offsets: Offsets
    sizes: Sizes
    """With the offsets, where each chunk of the grid lies in the file."""

    @contextmanager
    def open(self, axis: int) -> Iterator[Slicer]:
        with self.path.open("rb", buffering=READ_BYTES) as file:
            yield partial(self._slice, file, axis)

    def entries_at_once(self, axis: int) -> int:
        return entries_within(self.shape, self.dtype, axis) // self.chunk[axis] * self.chunk[axis]

    def _slice(self, file: BinaryIO, axis: int, start: int, stop: int) -> NDArray[Any]:
        length = self.chunk[axis]
        cells = along(axis, start // length, math.ceil(stop / length))
        offsets, sizes = self.offsets[cells], self.sizes[cells]
        raw = _chunks(file, offsets.ravel(), sizes.ravel(), math.prod(self.chunk) * self.dtype.itemsize)
        done_reading(file, int(offsets.min()), int(sizes.sum()))
        if self.shuffled:
            planes = raw.reshape(offsets.size, self.dtype.itemsize, -1).swapaxes(0, 1)
            raw = np.stack(list(planes), axis=-1)
        values = _joined(raw.view(self.dtype).reshape(offsets.shape + self.chunk))
        # Chunks at the array's edges reach beyond it.
        wanted = [slice(side) for side in self.shape]
        wanted[axis] = slice(start % length, start % length + stop - start)
        return values[tuple(wanted)]


def deflated(path: Path, dataset: Dataset, axis: int) -> Deflated | None:
    """None for an array that has to be left to HDF5."""
    settings, shape, dtype = dataset.id.get_create_plist(), dataset.shape, dataset.dtype
    filters = filters_of(settings)
    if filters not in ([DEFLATE], [SHUFFLE, DEFLATE]):
        return None
    if dtype.hasobject or dtype.shape or dataset.id.get_type() != memory_type(dtype):
        return None
    chunk = settings.get_chunk()
    if chunk[axis] > entries_within(shape, dtype, axis):  # every thread would hold more than a block
        return None
    _, *inner_limits = dataset.id.get_space().get_simple_extent_dims(maxdims=True)
    if h5s.UNLIMITED in inner_limits:  # HDF5 then lists the chunks with the wrong coordinates
        return None
    offsets, sizes = _places(dataset, chunk)
    # A writer may ask that chunks at the edges go unfiltered. Only their size shows it.
    plain_edge = np.remainder(shape, chunk).any() and math.prod(chunk) * dtype.itemsize in sizes
    if plain_edge or not sizes.all():
        return None
    return Deflated(path, shape, dtype, chunk, SHUFFLE in filters, offsets, sizes)


def _places(dataset: Dataset, chunk: tuple[int, ...]) -> tuple[Offsets, Sizes]:
    """The size stays 0 for a chunk that is missing, or that skipped a filter."""
    grid = [math.ceil(side / length) for side, length in zip(dataset.shape, chunk, strict=True)]
    offsets, sizes = np.zeros(grid, np.int64), np.zeros(grid, np.uint32)

    def note(info: Any) -> None:
        corner, skipped_filters, offset, size = info
        if not skipped_filters:
            cell = tuple(map(floordiv, corner, chunk))
            offsets[cell], sizes[cell] = offset, size

    try:
        dataset.id.chunk_iter(note)
    except IndexError as error:
        raise ReadError("its index lists a chunk outside the array") from error
    return offsets, sizes


def _chunks(file: BinaryIO, offsets: Offsets, sizes: Sizes, size: int) -> NDArray[np.uint8]:
    """Inflated to `size` bytes each, one after another."""
    raw = np.empty(len(offsets) * size, np.uint8)
    into = raw.data
    longest = 2 * size + READ_BYTES  # a damaged index may give a chunk any length
    inflated = partial(_inflated, size=size)
    remembered = cache(inflated)
    for number, (offset, stored) in enumerate(zip(offsets.tolist(), sizes.tolist(), strict=True)):
        try:
            file.seek(offset)
            packed = file.read(min(stored, longest))
        except OSError as error:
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

"""Where an array's chunks lie, by the B-tree in which HDF5 lists them by default.

h5py gives this through a call into Python for every chunk, which holds the GIL and so stalls the threads that inflate.
Even to count the chunks, HDF5 takes several times as long.
"""

import math
import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.sources.arrays.tree import ReadError
from patchmill.ingest.sources.hdf5.headers import LAYOUT, RawFile, number

PLACE = np.dtype([("offset", np.int64), ("size", np.uint32)])
Places = NDArray[np.void]

_CHUNKS_IN_A_BTREE = b"\x03\x02"
"""The version and class with which such a layout message begins."""
_NO_CHUNKS = 2**64 - 1
_NODE = struct.Struct("<5sBH16x")


def count_chunks(raw: RawFile, header: int, shape: tuple[int, ...], chunk: tuple[int, ...]) -> int | None:
    """None for the other kinds of index, which `libver="latest"` writes, and which have checksums."""
    layout = raw.message(header, LAYOUT)
    if not layout.startswith(_CHUNKS_IN_A_BTREE):
        return None
    corners = np.concatenate([np.empty((0, layout[2]), int), *(leaf["corner"] for leaf in _leaves(raw, layout))])
    # HDF5 reads zeros where a damaged entry hides a chunk. The last axis runs over a value's bytes.
    corners = corners[((corners >= 0) & (corners < (*shape, 1)) & (corners % (*chunk, 1) == 0)).all(1), :-1]
    cells = np.ravel_multi_index(tuple((corners // chunk).T), _grid(shape, chunk))
    return int(np.count_nonzero(np.diff(cells, prepend=-1) > 0))


def chunk_places(raw: RawFile, header: int, shape: tuple[int, ...], chunk: tuple[int, ...]) -> Places | None:
    """A grid of the chunks. None for another kind of index, or if a chunk is missing or skipped a filter."""
    layout = raw.message(header, LAYOUT)
    if not layout.startswith(_CHUNKS_IN_A_BTREE):
        return None
    places = np.zeros(_grid(shape, chunk), PLACE)
    try:
        for leaf in _leaves(raw, layout):
            cells = tuple((leaf["corner"][:, :-1] // chunk).T)  # the last axis runs over a value's bytes
            places["offset"][cells] = raw.base + leaf["address"]
            places["size"][cells] = np.where(leaf["skipped_filters"], 0, leaf["size"])
    except IndexError:  # a chunk lies outside the array
        return None
    return places if places["size"].all() else None


def _grid(shape: tuple[int, ...], chunk: tuple[int, ...]) -> list[int]:
    return [math.ceil(side / length) for side, length in zip(shape, chunk, strict=True)]


def _leaves(raw: RawFile, layout: bytes) -> Iterator[NDArray[np.void]]:
    entry = np.dtype([("size", "<u4"), ("skipped_filters", "<u4"), ("corner", "<i8", (layout[2],)), ("address", "<i8")])

    def below(address: int, parent_level: int) -> Iterator[NDArray[np.void]]:
        signature, level, count = _NODE.unpack(raw.read(address, _NODE.size))
        if signature != b"TREE\x01" or level >= parent_level:
            raise ValueError(f"there is no node at {address}")
        entries = np.frombuffer(raw.read(address + _NODE.size, count * entry.itemsize), entry, count)
        if level == 0:
            yield entries
        else:
            for child in entries["address"].tolist():
                yield from below(child, level)

    root = number(layout[3:11])
    try:
        if root != _NO_CHUNKS:
            yield from below(root, 256)
    except (ValueError, OverflowError, struct.error) as error:
        raise ReadError(f"its index of chunks is damaged ({error})") from error

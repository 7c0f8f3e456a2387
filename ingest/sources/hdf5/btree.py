"""Where an array's chunks lie, by the B-tree in which HDF5 lists them by default.

h5py gives this through a call into Python for every chunk, which holds the GIL and so stalls the threads that inflate.
"""

import math
import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.sources.arrays.tree import ReadError
from patchmill.ingest.sources.hdf5.headers import LAYOUT, version_1_messages, version_2_messages

PLACE = np.dtype([("offset", np.int64), ("size", np.uint32)])
Places = NDArray[np.void]

_CHUNKS_IN_A_BTREE = b"\x03\x02"
"""The version and class with which such a layout message begins."""
_NODE = struct.Struct("<5sBH16x")


def btree_of(file: BinaryIO, base: int, header: int) -> int | None:
    """The address of its root. Files written with `libver="latest"` have other kinds of index."""
    _, layout = version_2_messages(file, base + header).get(LAYOUT, (0, b""))
    layout = next(version_1_messages(file, base, header, LAYOUT), layout)
    return int.from_bytes(layout[3:11], "little") if layout.startswith(_CHUNKS_IN_A_BTREE) else None


def chunk_places(file: BinaryIO, base: int, root: int, shape: tuple[int, ...], chunk: tuple[int, ...]) -> Places:
    """A grid, in which the size stays 0 for a chunk that is missing, or that skipped a filter."""
    places = np.zeros([math.ceil(side / length) for side, length in zip(shape, chunk, strict=True)], PLACE)
    corner = ("corner", "<i8", (len(shape) + 1,))  # the last axis runs over a value's bytes
    entry = np.dtype([("size", "<u4"), ("skipped_filters", "<u4"), corner, ("address", "<i8")])
    try:
        for leaf in _leaves(file, base, root, entry):
            cells = tuple((leaf["corner"][:, :-1] // chunk).T)
            places["offset"][cells] = base + leaf["address"]
            places["size"][cells] = np.where(leaf["skipped_filters"], 0, leaf["size"])
    except (IndexError, ValueError, struct.error) as error:
        raise ReadError(f"its index of chunks is damaged ({error})") from error
    return places


def _leaves(
    file: BinaryIO, base: int, address: int, entry: np.dtype[np.void], above: int = 256
) -> Iterator[NDArray[np.void]]:
    file.seek(base + address)
    signature, level, count = _NODE.unpack(file.read(_NODE.size))
    if signature != b"TREE\x01" or level >= above:
        raise ValueError(f"there is no node at {address}")
    entries = np.frombuffer(file.read(count * entry.itemsize), entry, count)
    if level == 0:
        yield entries
    else:
        for child in entries["address"].tolist():
            yield from _leaves(file, base, child, entry, level)

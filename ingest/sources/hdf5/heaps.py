"""A look at the heaps that hold strings, before HDF5 reads them.

Heaps have no checksum, and HDF5 loops for ever on one in which a size has been zeroed, as a broken copy leaves it.
"""

import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from patchmill.ingest.base.limits import MAX_DECODED_BYTES
from patchmill.ingest.sources.arrays.tree import CutOffError
from patchmill.ingest.sources.source import BLOCK_BYTES

STRING = np.dtype([("length", "<u4"), ("heap", "<u8"), ("index", "<u4")])
"""A string of variable length, as its array stores it."""

_HEAP = struct.Struct("<5s3xQ")
_OBJECT = struct.Struct("<H6xQ")


class Heaps:
    def __init__(self, file: BinaryIO, base: int) -> None:
        self.file, self.base = file, base
        self.end = file.seek(0, 2) - base - _HEAP.size
        self.sound: set[int] = set()

    def check_strings(self, offset: int, size: int) -> None:
        """The heaps of a contiguous array of strings."""
        for raw in self._blocks(offset, size):
            for address in np.unique(np.frombuffer(raw, STRING, len(raw) // STRING.itemsize)["heap"]).tolist():
                self._check(address)

    def check_struct(self, raw: bytes) -> None:
        """The heaps that any eight bytes of a small value point to, which spares working out where its strings are."""
        for start in range(len(raw) - 7):
            self._check(int.from_bytes(raw[start : start + 8], "little"))

    def _blocks(self, offset: int, size: int) -> Iterator[bytes]:
        for start in range(0, size, BLOCK_BYTES):
            self.file.seek(offset + start)
            yield self.file.read(min(BLOCK_BYTES, size - start))

    def _check(self, address: int) -> None:
        if not 0 < address <= self.end or address in self.sound:
            return
        self.file.seek(self.base + address)
        signature, size = _HEAP.unpack(self.file.read(_HEAP.size))
        if signature != b"GCOL\x01":
            return
        if not _HEAP.size <= size <= MAX_DECODED_BYTES or not _adds_up(self.file.read(size - _HEAP.size)):
            raise CutOffError("the heap that holds its text is damaged")
        self.sound.add(address)


def _adds_up(objects: bytes) -> bool:
    position, last = 0, len(objects) - _OBJECT.size
    while position <= last:
        index, size = _OBJECT.unpack_from(objects, position)
        if not index and not size:
            return False
        # Object 0 is the free space, and its size includes its header.
        position += _OBJECT.size + (size + 7 & ~7) if index else size
    return position <= len(objects)

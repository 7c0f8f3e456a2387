"""A look at the heaps that hold strings, before HDF5 reads them.

Heaps have no checksum. HDF5 loops for ever on one in which a size has been zeroed, as a broken copy leaves it, and
takes all memory for one whose list of free blocks runs in a ring.
"""

import struct

import numpy as np

from patchmill.ingest.base.limits import MAX_DECODED_BYTES
from patchmill.ingest.sources.arrays.tree import CutOffError
from patchmill.ingest.sources.hdf5.headers import SYMBOL_TABLE, RawFile, number
from patchmill.ingest.sources.source import BLOCK_BYTES

_STRING = np.dtype([("length", "<u4"), ("heap", "<u8"), ("index", "<u4")])
"""A string of variable length, as its array stores it."""

_HEAP = struct.Struct("<5s3xQ")
_OBJECT = struct.Struct("<H6xQ")
_NAMES = struct.Struct("<5s3xQQQ")


class Heaps:
    def __init__(self, raw: RawFile) -> None:
        self.raw = raw
        self.end = raw.size - raw.base - _HEAP.size
        self.sound: set[int] = set()

    def check_strings(self, address: int, size: int) -> None:
        """The heaps of a contiguous array of strings."""
        for start in range(0, size, BLOCK_BYTES):
            block = self.raw.read(address + start, min(BLOCK_BYTES, size - start))
            for heap in np.unique(np.frombuffer(block, _STRING, len(block) // _STRING.itemsize)["heap"]).tolist():
                self._check(heap)

    def check_header(self, address: int, kind: int) -> None:
        """The heaps of an object's attributes, or of a small value that lies in its layout message."""
        for message in self.raw.messages(address):
            if message.kind == kind:
                self.check_value(message.body)

    def check_value(self, value: bytes) -> None:
        """The heaps that any eight bytes of a small value point to, which spares working out where its strings are."""
        for start in range(len(value) - 7):
            self._check(int.from_bytes(value[start : start + 8], "little"))

    def check_names(self, group: int) -> None:
        """The heap of the names in a group, if it is of the older kind that has one."""
        if not (table := self.raw.message(group, SYMBOL_TABLE)) or (address := number(table[8:16])) > self.end:
            return
        signature, size, free, data = _NAMES.unpack(self.raw.read(address, _NAMES.size).ljust(_NAMES.size))
        seen = set()
        while signature == b"HEAP\0" and free != 1 and free < size and data + free <= self.end:  # 1 ends the list
            if free in seen:
                raise CutOffError("the heap that holds its names is damaged")
            seen.add(free)
            free = number(self.raw.read(data + free, 8))

    def _check(self, address: int) -> None:
        if not 0 < address <= self.end or address in self.sound:
            return
        signature, size = _HEAP.unpack(self.raw.read(address, _HEAP.size))
        if signature != b"GCOL\x01":
            return
        if not _HEAP.size <= size <= MAX_DECODED_BYTES or not _adds_up(self.raw.read(address, size)):
            raise CutOffError("the heap that holds its text is damaged")
        self.sound.add(address)


def _adds_up(heap: bytes) -> bool:
    position, last = _HEAP.size, len(heap) - _OBJECT.size
    while position <= last:
        index, size = _OBJECT.unpack_from(heap, position)
        if not index and not size:
            return False
        # Object 0 is the free space, and its size includes its header.
        position += _OBJECT.size + (size + 7 & ~7) if index else size
    return position <= len(heap)

"""An HDF5 file's own bytes and object headers, for the few facts that HDF5 will not give."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from h5py import h5g

DATASPACE, DATATYPE, LAYOUT, FILTERS, ATTRIBUTE, _CONTINUATION, SYMBOL_TABLE = 1, 3, 8, 11, 12, 16, 17

_MAX_HEADER_BYTES = 2**20


class Message(NamedTuple):
    kind: int
    flags: int
    body: bytes


@dataclass(frozen=True)
class RawFile:
    path: Path
    descriptor: int
    size: int
    base: int
    """The size of the user block. HDF5's addresses count from its end."""

    def read(self, address: int, size: int) -> bytes:
        return os.pread(self.descriptor, size, self.base + address)

    def messages(self, address: int) -> Iterator[Message]:
        """The messages in the object header at an address. JLD2 writes version 2, and h5py by default version 1."""
        prefix = self.read(address, 34)
        if prefix.startswith(b"OHDR\x02"):
            flags, start = prefix[5], 6
            if flags & 0x20:  # times
                start += 16
            if flags & 0x10:  # attribute thresholds
                start += 4
            end = start + (1 << (flags & 3))
            blocks = [(address + end, number(prefix[start:end]))]
            head = struct.Struct("<BHB2x" if flags & 0x04 else "<BHB")
            margin = 4  # a further block has a signature and a checksum
        elif prefix.startswith(b"\x01"):
            blocks, head, margin = [(address + 16, number(prefix[8:12]))], struct.Struct("<HHB3x"), 0
        else:
            return
        for start, size in blocks:
            block, at = self.read(start, min(size, _MAX_HEADER_BYTES)), 0
            while at + head.size <= len(block):
                kind, length, flags = head.unpack_from(block, at)
                at += head.size + length
                body = block[at - length : at]
                if kind != _CONTINUATION:
                    yield Message(kind, flags, body)
                    continue
                further = number(body[:8]) + margin, number(body[8:16]) - 2 * margin
                if further not in blocks:
                    blocks.append(further)

    def message(self, address: int, kind: int) -> bytes:
        """The body of the first message of a kind, which is empty if there is none."""
        return next((message.body for message in self.messages(address) if message.kind == kind), b"")


@contextmanager
def raw_file(path: Path, base: int) -> Iterator[RawFile]:
    with path.open("rb", buffering=0) as file:
        yield RawFile(path, file.fileno(), file.seek(0, os.SEEK_END), base)


def header_of(found: Any) -> int:
    """The address of an open object's header. `h5o.get_info` has it too, but walks the object's whole index."""
    return int(h5g.get_objinfo(found, b".").objno[0])


def number(field: bytes) -> int:
    return int.from_bytes(field, "little")

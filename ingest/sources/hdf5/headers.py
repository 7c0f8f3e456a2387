"""The messages in an object's header, for the few facts that HDF5 will not give."""

import io
import struct
from collections.abc import Iterator
from typing import BinaryIO

from patchmill.ingest.sources.arrays.tree import ReadError

DATASPACE, DATATYPE, LAYOUT, FILTERS, ATTRIBUTE, _CONTINUATION = 1, 3, 8, 11, 12, 16

_MAX_HEADER_BYTES = 2**20
_PREFIX = struct.Struct("<B7xI4x")
_MESSAGE = struct.Struct("<HH4x")


def take_number(stream: BinaryIO, size: int) -> int:
    raw = stream.read(size)
    if len(raw) < size:
        raise ReadError("its header is damaged")
    return int.from_bytes(raw, "little")


def version_1_messages(file: BinaryIO, base: int, address: int, wanted: int) -> Iterator[bytes]:
    """The bodies of one kind, in a header as h5py writes them. HDF5 has opened the object, so the header is sound."""
    file.seek(base + address)
    version, size = _PREFIX.unpack(file.read(_PREFIX.size))
    blocks = [(address + _PREFIX.size, size)] if version == 1 else []
    for start, size in blocks:
        file.seek(base + start)
        block, at = file.read(size), 0
        while at + _MESSAGE.size <= len(block):
            kind, length = _MESSAGE.unpack_from(block, at)
            at += _MESSAGE.size + length
            if kind == _CONTINUATION:
                blocks.append(struct.unpack_from("<QQ", block, at - length))
            elif kind == wanted:
                yield block[at - length : at]


def version_2_messages(file: BinaryIO, offset: int) -> dict[int, tuple[int, bytes]]:
    """The flags and body of each message in a header of the only kind that JLD2 writes."""
    file.seek(offset)
    if file.read(5) != b"OHDR\x02":
        return {}
    flags = take_number(file, 1)
    file.read(16 * bool(flags & 0x20) + 4 * bool(flags & 0x10))  # times, attribute thresholds
    size = min(take_number(file, 1 << (flags & 3)), _MAX_HEADER_BYTES)
    header, messages = io.BytesIO(file.read(size)), {}
    while header.tell() + 4 <= size:
        kind, length, message_flags = take_number(header, 1), take_number(header, 2), take_number(header, 1)
        header.read(2 * bool(flags & 0x04))  # creation order
        messages[kind] = (message_flags, header.read(length))
    return messages

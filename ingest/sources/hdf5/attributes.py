"""A group's attributes."""

import struct
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import h5py
import numpy as np
from h5py import h5o

from patchmill.ingest.sources.hdf5.objects import OpenFile
from patchmill.ingest.sources.hdf5.values import OpenGroup, Value

_PREFIX = struct.Struct("<B7xI4x")
_MESSAGE = struct.Struct("<HH4x")
_ATTRIBUTE, _CONTINUATION = 12, 16


def attributes(file: OpenFile, group: Value, names: Sequence[str]) -> dict[str, object]:
    """Those of `names` that the group has. One number or string comes as Python's own, however it was stored."""
    if not isinstance(group, OpenGroup):
        return {}
    stored = h5py.Group(group.id).attrs
    names = [name for name in names if name in stored]
    if any(stored.get_id(name).dtype.hasobject for name in names):
        for message in _attribute_messages(file.heaps.file, file.base, h5o.get_info(group.id).addr):
            file.heaps.check_struct(message)
    return {name: _plain(stored[name]) for name in names}


def _plain(stored: object) -> object:
    values = np.asarray(stored)
    value = values.item() if values.size == 1 else tuple(values.ravel().tolist())
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _attribute_messages(file: BinaryIO, base: int, address: int) -> Iterator[bytes]:
    """Of a version 1 object header, as h5py writes them. HDF5 has opened the group, so the header is sound."""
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
            elif kind == _ATTRIBUTE:
                yield block[at - length : at]

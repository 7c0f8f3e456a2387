"""Arrays compressed as one chunk, as JLD2 writes them.

HDF5 2.0 refuses to open these, and earlier versions inflate the whole chunk for every slice. So we read the few
fields of the object header that locate the chunk, and stream it ourselves.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from h5py import h5t

from patchmill.ingest.sources.arrays.flat import ChunkBytes, FileBytes, Flat
from patchmill.ingest.sources.arrays.tree import ReadError
from patchmill.ingest.sources.hdf5.headers import DATASPACE, DATATYPE, FILTERS, LAYOUT, Message, RawFile, number
from patchmill.ingest.sources.hdf5.types import dtype_of

DEFLATE, SHUFFLE, ZSTD = 1, 2, 32015

# Each codec's name in pyarrow, and a ratio of compression that its format cannot reach.
_CODECS = {(): ("", 1), (DEFLATE,): ("gzip", 1_100), (ZSTD,): ("zstd", 50_000)}
_FILTER_NAMES = {307: "bzip2", 32001: "Blosc", 32004: "LZ4", 32008: "bitshuffle", ZSTD: "zstd", 32026: "Blosc2"}

_ONE_FILTERED_CHUNK = b"\x04\x02\x02"
"""The version, class and flags with which such a layout message begins."""


def filters_of(settings: Any) -> list[int]:
    """From a dataset's creation properties, in the order of writing."""
    return [settings.get_filter(index)[0] for index in range(settings.get_nfilters())]


def can_stream(filters: Sequence[int]) -> bool:
    return _codecs(filters) in _CODECS


def unknown_filter(filters: Sequence[int]) -> ReadError:
    names = " and ".join(_FILTER_NAMES.get(codec, f"filter {codec}") for codec in _codecs(filters))
    return ReadError(
        f"it is compressed with {names} in a way that Patchmill cannot undo; save it plain or with deflate (gzip)"
    )


def streamed_chunk(
    raw: RawFile, chunk: tuple[int, int, int], filters: Sequence[int], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Flat:
    """`chunk` has a bit for each filter that was skipped, the offset in the file, and the stored size."""
    skipped, offset, stored = chunk
    filters = [code for bit, code in enumerate(filters) if not skipped >> bit & 1]
    if not can_stream(filters) or dtype.hasobject:
        raise unknown_filter(filters)
    codec, ratio = _CODECS[_codecs(filters)]
    size = math.prod(shape) * dtype.itemsize
    if offset + stored > raw.size or size > stored * ratio:
        raise ReadError(f"it declares {size:,} bytes, more than the file holds")
    planes = dtype.itemsize if SHUFFLE in filters else 1
    if not codec and planes == 1:
        return Flat(FileBytes(raw.path, offset), shape, dtype)
    return Flat(ChunkBytes(raw.path, offset, stored, codec, size, planes), shape, dtype)


def single_chunk_at(raw: RawFile, address: int) -> Flat | None:
    """The array whose object header lies at an address, if it is one filtered chunk."""
    messages = {message.kind: message for message in raw.messages(address)}
    try:
        space, layout = messages[DATASPACE].body, messages[LAYOUT].body
        if not layout.startswith(_ONE_FILTERED_CHUNK):
            return None
        shape, dtype = struct.unpack_from(f"<{space[1]}Q", space, 4), _dtype(raw, messages[DATATYPE])
        rank, width = layout[3], layout[4]
        end = 5 + rank * width
        sides = tuple(number(layout[start : start + width]) for start in range(5, end, width))
        stored, skipped, chunk = struct.unpack_from("<xQIQ", layout, end)
        filters = _filters(messages[FILTERS].body)
    except (LookupError, struct.error):  # the header is damaged, which HDF5's own error says
        return None
    if sides != (*shape, dtype.itemsize):
        return None
    return streamed_chunk(raw, (skipped, raw.base + chunk, stored), filters, shape, dtype)


def _codecs(filters: Sequence[int]) -> tuple[int, ...]:
    return tuple(filters[1:] if filters and filters[0] == SHUFFLE else filters)


def _dtype(raw: RawFile, message: Message) -> np.dtype[Any]:
    if message.flags & 0x02:  # a named type such as Gray{Float32}, stored once elsewhere
        message = {shared.kind: shared for shared in raw.messages(number(message.body[2:10]))}[DATATYPE]
    # HDF5's serialised form of a type is its header message behind these two bytes.
    return dtype_of(h5t.decode(b"\x03\x00" + message.body))


def _filters(message: bytes) -> list[int]:
    filters, at = [], 2
    for _ in range(message[1]):
        filters.append(number(message[at : at + 2]))
        if filters[-1] < 256:  # HDF5's own filters have no name
            at += 6 + 4 * number(message[at + 4 : at + 6])
        else:
            name_bytes, settings = struct.unpack_from("<2xH2xH", message, at)
            at += 8 + name_bytes + 4 * settings
    return filters

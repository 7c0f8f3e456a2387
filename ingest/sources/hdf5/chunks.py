"""Arrays compressed as one chunk, as JLD2 writes them.

HDF5 2.0 refuses to open these, and earlier versions inflate the whole chunk for every slice. So we read the few
fields of the object header that locate the chunk, and stream it ourselves.
"""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from h5py import h5t

from patchmill.ingest.sources.arrays.flat import ChunkBytes, FileBytes, Flat
from patchmill.ingest.sources.arrays.tree import ReadError
from patchmill.ingest.sources.hdf5.headers import DATASPACE, DATATYPE, FILTERS, LAYOUT, take_number, version_2_messages
from patchmill.ingest.sources.hdf5.types import dtype_of

DEFLATE, SHUFFLE, ZSTD = 1, 2, 32015

# Each codec's name in pyarrow, and a ratio of compression that its format cannot reach.
_CODECS = {DEFLATE: ("gzip", 1_100), ZSTD: ("zstd", 50_000)}
_FILTER_NAMES = {307: "bzip2", 32001: "Blosc", 32004: "LZ4", 32008: "bitshuffle", ZSTD: "zstd", 32026: "Blosc2"}


def filters_of(settings: Any) -> list[int]:
    """From a dataset's creation properties, in the order of writing."""
    return [settings.get_filter(index)[0] for index in range(settings.get_nfilters())]


def can_stream(filters: Sequence[int]) -> bool:
    return _codec_filters(filters) in ([], [DEFLATE], [ZSTD])


def unknown_filter(filters: Sequence[int]) -> ReadError:
    names = " and ".join(_FILTER_NAMES.get(number, f"filter {number}") for number in _codec_filters(filters))
    return ReadError(
        f"it is compressed with {names} in a way that Patchmill cannot undo; save it plain or with deflate (gzip)"
    )


def streamed_chunk(
    path: Path, offset: int, stored: int, filters: Sequence[int], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Flat:
    if not can_stream(filters) or dtype.hasobject:
        raise unknown_filter(filters)
    codec, ratio = next((_CODECS[number] for number in _codec_filters(filters)), ("", 1))
    size = math.prod(shape) * dtype.itemsize
    if offset + stored > path.stat().st_size or size > stored * ratio:
        raise ReadError(f"it declares {size:,} bytes, more than the file holds")
    planes = dtype.itemsize if SHUFFLE in filters else 1
    if not codec and planes == 1:
        return Flat(FileBytes(path, offset), shape, dtype)
    return Flat(ChunkBytes(path, offset, stored, codec, size, planes), shape, dtype)


def single_chunk_at(path: Path, base: int, address: int) -> Flat | None:
    """The array whose object header lies at an address, if it is one filtered chunk."""
    with path.open("rb") as file:
        messages = version_2_messages(file, base + address)
        if not {DATASPACE, DATATYPE, LAYOUT, FILTERS} <= messages.keys():
            return None
        chunk = _chunk(messages[LAYOUT][1])
        if chunk is None:
            return None
        dtype = _dtype(file, base, *messages[DATATYPE])
    shape = _shape(messages[DATASPACE][1])
    dimensions, stored, skipped, chunk_address = chunk
    if dimensions != (*shape, dtype.itemsize):
        return None
    filters = [number for bit, number in enumerate(_filters(messages[FILTERS][1])) if not skipped >> bit & 1]
    return streamed_chunk(path, base + chunk_address, stored, filters, shape, dtype)


def compact_value(file: BinaryIO, offset: int) -> bytes:
    """The bytes of a small value that is stored in the object header at an offset, if there is one."""
    _, layout = version_2_messages(file, offset).get(LAYOUT, (0, b""))
    return layout[4:] if layout[1:2] == b"\0" else b""


def _codec_filters(filters: Sequence[int]) -> list[int]:
    return list(filters[1:] if filters and filters[0] == SHUFFLE else filters)


def _shape(message: bytes) -> tuple[int, ...]:
    body = io.BytesIO(message)
    version, rank = take_number(body, 1), take_number(body, 1)
    body.seek(8 if version == 1 else 4)
    return tuple(take_number(body, 8) for _ in range(rank))


def _dtype(file: BinaryIO, base: int, flags: int, message: bytes) -> np.dtype[Any]:
    if flags & 0x02:  # a named type such as Gray{Float32}, stored once elsewhere
        message = version_2_messages(file, base + int.from_bytes(message[2:10], "little"))[DATATYPE][1]
    # HDF5's serialised form of a type is its header message behind these two bytes.
    return dtype_of(h5t.decode(b"\x03\x00" + message))


def _chunk(message: bytes) -> tuple[tuple[int, ...], int, int, int] | None:
    """The dimensions, stored size, skipped filters and address in a layout of one filtered chunk."""
    body = io.BytesIO(message)
    version, layout, flags = (take_number(body, 1) for _ in range(3))
    if version < 4 or layout != 2 or not flags & 0x02:
        return None
    rank, width = take_number(body, 1), take_number(body, 1)
    dimensions = tuple(take_number(body, width) for _ in range(rank))
    if take_number(body, 1) != 1:  # the kind of chunk index
        return None
    return dimensions, take_number(body, 8), take_number(body, 4), take_number(body, 8)


def _filters(message: bytes) -> list[int]:
    body = io.BytesIO(message)
    version, count = take_number(body, 1), take_number(body, 1)
    body.seek(8 if version == 1 else 2)
    filters = []
    for _ in range(count):
        filters.append(take_number(body, 2))
        name_length = take_number(body, 2) if version == 1 or filters[-1] >= 256 else 0
        _, settings = take_number(body, 2), take_number(body, 2)
        body.read(name_length + 4 * (settings + (settings % 2 if version == 1 else 0)))
    return filters

"""A bundle of samples as the bytes of a tar.

They have `tarfile`'s headers, but it would take 15 µs over each and hold the GIL meanwhile.
"""

import json
import math
import tarfile
from functools import lru_cache
from tarfile import BLOCKSIZE
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from patchmill.ingest.base.labels import labels_as_json
from patchmill.ingest.corpus.bundle import Bundle
from patchmill.ingest.corpus.columns import as_text, grouped, joined, sizes_of, split
from patchmill.ingest.corpus.gather import Indices
from patchmill.ingest.corpus.index import SUFFIXES, Members
from patchmill.ingest.corpus.lz4_blocks import compress
from patchmill.ingest.corpus.sample import ALIGNMENT, VALID, Bytes

END_OF_TAR = bytes(2 * BLOCKSIZE)
BLANK_HEADER = np.frombuffer(tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT), np.uint8)
SIZE, CHECKSUM = np.s_[124:135], np.s_[148:154]
"""Fields of a tar's header. The numbers are in octal."""
ALIGNED = "pixels.npy", "mask.npy"
NPY_HEADER_BYTES = 128
"""Room for any shape, and a multiple of 64, as NumPy wants it."""
COMPACT = ",", ":"


class _Column(NamedTuple):
    """The members with one suffix. A sample whose content is empty has none."""

    suffix: str
    contents: pa.Array
    rows: NDArray[Any] | None = None
    """For a .npy, the array whose rows the contents are."""


def encode(bundle: Bundle, offset: int, codec: str | None) -> tuple[Bytes, Members]:
    """The bundle's bytes for its place at `offset` in a tar, and where its members lie there."""
    columns = _columns(bundle, codec)
    members = _placed(columns, offset)
    pieces = []
    for column in columns:
        own = members.suffix == SUFFIXES.index(column.suffix)
        has, heads, sizes = sizes_of(column.contents) > 0, members.head[own], members.size[own]
        names = np.char.add(np.array(bundle.keys, "S")[has], f".{column.suffix}".encode())
        pieces.append(split(_tar_headers(names, sizes), BLOCKSIZE * has))
        if column.rows is not None:
            pieces.append(_npy_headers(column.rows, bundle.counts, _spread(heads, has)))
        padding = _spread(-sizes % BLOCKSIZE, has)
        pieces += column.contents, split(np.zeros(padding.sum(), np.uint8), padding)
    return np.frombuffer(joined(*pieces, by=b"").buffers()[2], np.uint8, members.stops[-1] - offset), members


def _columns(bundle: Bundle, codec: str | None) -> list[_Column]:
    def npy(suffix: str, rows: NDArray[Any], counts: Indices = bundle.counts) -> _Column:
        return _Column(suffix, split(rows, counts * rows.itemsize * math.prod(rows.shape[1:])), rows)

    views, bounds = bundle.views, bundle.bounds
    columns = [_Column("json", _abouts(bundle).cast(pa.binary())), npy("range.npy", views.range)]
    if codec is None:
        columns.append(npy("pixels.npy", views.pixels))
    else:
        blocks = pa.array(compress(views.pixels), pa.binary())
        columns += npy("sizes.npy", sizes_of(blocks).astype("<u4")), _Column("pixels.lz4", grouped(blocks, bounds, b""))
    if views.mask is not None:
        has = np.minimum.reduceat(views.mask.min((1, 2)), bounds[:-1]) != VALID
        columns.append(npy("mask.npy", views.mask[has.repeat(bundle.counts)], bundle.counts * has))
    return columns


def _placed(columns: list[_Column], offset: int) -> Members:
    """The header of a .npy in ALIGNED takes a block, and as many more as align its data."""
    contents = np.stack([sizes_of(column.contents) for column in columns], 1)
    sample, kind = np.nonzero(contents)
    suffix = np.array([SUFFIXES.index(column.suffix) for column in columns])[kind]
    aligned = np.array([column.suffix in ALIGNED for column in columns])[kind]
    is_npy = np.array([column.rows is not None for column in columns])[kind]

    def laid_out(head: Indices) -> Members:
        size = head + contents[sample, kind]
        spans = BLOCKSIZE + size + -size % BLOCKSIZE
        return Members(sample, suffix, offset + spans.cumsum() - spans + BLOCKSIZE, head, size)

    head = np.where(aligned, BLOCKSIZE, NPY_HEADER_BYTES * is_npy)
    unaligned = (laid_out(head).start + head)[aligned]
    head[aligned] += -np.diff(unaligned, prepend=0) % ALIGNMENT
    return laid_out(head)


def _spread(values: Indices, has: NDArray[np.bool_]) -> Indices:
    every = np.zeros(len(has), np.int64)
    every[has] = values
    return every


def _tar_headers(names: NDArray[np.bytes_], sizes: Indices) -> Bytes:
    def octal(numbers: Indices, field: slice) -> Indices:
        powers = 8 ** np.arange(field.stop - field.start)[::-1]
        return np.asarray(ord("0") + numbers[:, None] // powers % 8)

    headers = np.tile(BLANK_HEADER, (len(names), 1))
    headers[:, : names.itemsize] = names.view(np.uint8).reshape(-1, names.itemsize)
    headers[:, SIZE] = octal(sizes, SIZE)
    added = headers[:, : names.itemsize].sum(1, int) + (headers[:, SIZE] - ord("0")).sum(1, int)
    headers[:, CHECKSUM] = octal(int(BLANK_HEADER[CHECKSUM].tobytes(), 8) + added, CHECKSUM)
    return headers


def _npy_headers(rows: NDArray[Any], counts: Indices, sizes: Indices) -> pa.Array:
    """For so many rows each, and padded to these sizes. Few are distinct."""
    _, firsts, kinds = np.unique(counts * 2 * ALIGNMENT + sizes, return_index=True, return_inverse=True)
    shapes = ((count, *rows.shape[1:]) for count in counts[firsts].tolist())
    headers = [_npy_header(rows.dtype.str, *both) for both in zip(shapes, sizes[firsts].tolist(), strict=True)]
    return pc.take(pa.array(headers, pa.binary()), kinds)


@lru_cache(maxsize=1024)
def _npy_header(kind: str, shape: tuple[int, ...], size: int) -> bytes:
    if not size:
        return b""
    text = f"{{'descr': '{kind}', 'fortran_order': False, 'shape': {shape}, }}"
    return b"\x93NUMPY\x01\x00" + (size - 10).to_bytes(2, "little") + text.ljust(size - 11).encode() + b"\n"


def _abouts(bundle: Bundle) -> pa.Array:
    """Each sample's JSON."""
    labels, scopes = pa.array(labels_as_json(bundle.labels, COMPACT)), as_text(bundle.scopes).fill_null("null")
    between = f',"split":{json.dumps(bundle.split)},"scope":'
    return joined('{"identity":', labels, between, scopes, ',"origins":[', _origins(bundle), "]", _notes(bundle), "}")


def _origins(bundle: Bundle) -> pa.Array:
    views, bounds = bundle.views, bundle.bounds
    begins = np.diff(views.place, prepend=-1, append=-1) != 0
    begins[bounds] = True
    firsts = np.flatnonzero(begins)
    places = pa.array([f"[{source},{json.dumps(file)},{json.dumps(key)},[" for source, file, key in views.places])
    origins = joined(places.take(views.place[firsts[:-1]]), grouped(as_text(views.row), firsts, ","), "]]")
    return grouped(origins, firsts.searchsorted(bounds), ",")


def _notes(bundle: Bundle) -> pa.Array:
    """The fields that only some samples have."""
    views, bounds, notes = bundle.views, bundle.bounds, [""] * len(bundle.keys)
    for sample in np.flatnonzero(np.logical_or.reduceat(views.is_reference, bounds[:-1])).tolist():
        references = np.flatnonzero(views.is_reference[bounds[sample] : bounds[sample + 1]]).tolist()
        notes[sample] += ',"references":' + json.dumps(references, separators=COMPACT)
    for sample in np.flatnonzero(np.logical_or.reduceat(~np.isnan(views.angles), bounds[:-1])).tolist():
        angles = views.angles[bounds[sample] : bounds[sample + 1]].tolist()
        notes[sample] += ',"angles":' + json.dumps(angles, separators=COMPACT).replace("NaN", "null")
    return pa.array(notes)

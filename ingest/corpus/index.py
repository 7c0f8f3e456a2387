"""A shard's Arrow and DALI indexes. They are a function of its tar alone, so a lost one can be made again."""

import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from sys import intern
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from patchmill.ingest.base.checksums import FileEntry, checksum, map_file
from patchmill.ingest.base.durable import atomic_write, write_atomically
from patchmill.ingest.corpus.manifest import Encoding, ShardEntry
from patchmill.ingest.corpus.sample import MEMBERS, Bytes, Sample, decode, extents

SAMPLES = pa.schema(
    {
        "key": pa.string(),
        "label": pa.string(),
        "board": pa.string(),
        "scope": pa.int32(),
        "split": pa.string(),
        "shard": pa.string(),
        "offset": pa.int64(),
        "size": pa.int64(),
        "views": pa.int64(),
        "checksum": pa.uint64(),
        **{f"{member}_offset": pa.int64() for member in MEMBERS},
    }
)


class Indexes(NamedTuple):
    """All in the tar's order."""

    samples: pa.Table
    patches: pa.Table
    dali: bytes


def row_digests(rows: Iterable[Any], seeds: Iterable[int]) -> Iterator[int]:
    return map(xxhash.xxh3_64_intdigest, rows, seeds)


def patch_digests(pixels: NDArray[Any], ranges: NDArray[np.float32]) -> NDArray[np.uint64]:
    """Equal for patches that are stored alike, whatever their masks."""
    seeds = np.ascontiguousarray(ranges).view(np.uint64).ravel().tolist()
    return np.fromiter(row_digests(pixels, seeds), np.uint64, len(pixels))


def index_shard(tar: Bytes, name: str, encoding: Encoding) -> Indexes:
    indexer = Indexer()
    for extent in extents(tar):
        indexer.add(decode(tar, extent, encoding), tar[extent.start : extent.stop])
    return indexer.indexes(name)


class Indexer:
    """Takes the samples of a tar one after another, into columns that cost little memory."""

    def __init__(self) -> None:
        self.size = 0
        """The bytes of the samples so far, and so the offset of the next."""
        self._names: list[str | int | None] = []
        self._places, self._checksums, self._dali = array("q"), array("Q"), bytearray()
        self._origins: list[str] = []
        self._sources, self._counts, self._rows = array("i"), array("q"), array("q")
        self._digests, self._flat, self._is_reference, self._angles = (bytearray() for _ in range(4))

    def add(self, sample: Sample, stored: Bytes) -> None:
        extent, offset = next(extents(stored)), self.size
        label = None if sample.label is None else json.dumps(sample.label)
        board = sample.board and intern(printable(sample.board))
        self._names += sample.key, label, board, sample.scope, intern(sample.split)
        self._places.extend([offset, extent.stop, len(sample)])
        self._places.extend([offset + extent.members[m].start if m in extent.members else -1 for m in MEMBERS])
        self._checksums.append(checksum(stored))
        # The line that DALI's `wds2idx` writes.
        members = (f"{suffix} {offset + at} {size} {extent.key}.{suffix}" for suffix, at, size in extent.files)
        self._dali += f"{' '.join(members)}\n".encode()
        for source, file, key, rows in sample.origins:
            self._origins += intern(file), intern(key)
            self._sources.append(source)
            self._counts.append(len(rows))
            self._rows.extend(rows)
        pixels = sample.pixels.reshape(len(sample), -1)
        self._digests += patch_digests(pixels, sample.range).tobytes()
        self._flat += _are_flat(pixels).tobytes()
        self._is_reference += sample.is_reference.tobytes()
        self._angles += sample.angles.tobytes()
        self.size += len(stored)

    def indexes(self, name: str) -> Indexes:
        count = len(self._checksums)
        offset, size, views, *members = np.frombuffer(self._places, np.int64).reshape(count, -1).T.copy()
        names = [self._names[column::5] for column in range(5)]
        samples = [*names, [name] * count, offset, size, views, np.frombuffer(self._checksums, np.uint64), *members]
        patches = {
            "source": np.repeat(self._sources, self._counts),
            "file": _repeated(self._origins[0::2], self._counts),
            "key": _repeated(self._origins[1::2], self._counts),
            "row": np.frombuffer(self._rows, np.int64),
            "digest": np.frombuffer(self._digests, np.uint64),
            "flat": np.frombuffer(self._flat, bool),
        }
        # These two columns are left out of a shard that has no use for them.
        is_reference, angles = np.frombuffer(self._is_reference, bool), np.frombuffer(self._angles, np.float32)
        if is_reference.any():
            patches["reference"] = is_reference
        if not np.isnan(angles).all():
            patches["angle"] = pa.array(angles, mask=np.isnan(angles))
        return Indexes(pa.table(samples, schema=SAMPLES), pa.table(patches), f"v1.2 {count}\n".encode() + self._dali)


def _repeated(names: Sequence[str], counts: Sequence[int]) -> pa.Array:
    codes: dict[str, int] = {}
    indices = np.fromiter((codes.setdefault(printable(name), len(codes)) for name in names), np.int32)
    return pa.DictionaryArray.from_arrays(indices.repeat(counts), pa.array(codes, pa.string()))


def _are_flat(rows: NDArray[Any]) -> NDArray[np.bool_]:
    flat: NDArray[np.bool_] = (rows[:, :: 1 + rows.shape[1] // 7] == rows[:, :1]).all(1)  # a few pixels clear most rows
    return rows.min(1) == rows.max(1) if flat.any() else flat


def printable(name: str) -> str:
    """File names need not be valid Unicode, but Arrow's strings must."""
    return name.encode(errors="backslashreplace").decode()


def write_table(path: Path, table: pa.Table) -> dict[str, FileEntry]:
    with atomic_write(path) as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)
    return {path.name: FileEntry.of(map_file(path))}


def write_file(path: Path, data: bytes) -> dict[str, FileEntry]:
    write_atomically(path, data)
    return {path.name: FileEntry.of(data)}


def write_indexes(folder: Path, shard: ShardEntry, indexes: Indexes) -> dict[str, FileEntry]:
    samples, patches, dali = indexes
    return {
        **write_table(folder / shard.sample_index, samples),
        **write_table(folder / shard.patch_index, patches),
        **write_file(folder / shard.dali_index, dali),
    }

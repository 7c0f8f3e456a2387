"""A shard's Arrow and DALI indexes. They are a function of its tar alone, so a lost one can be made again."""

import json
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from sys import intern
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from patchmill.ingest.base.durable import atomic_write
from patchmill.ingest.corpus.manifest import Encoding, FileEntry
from patchmill.ingest.corpus.sample import Bytes, Extent, decode, extents

MEMBERS = ("pixels", "range", "mask", "sizes")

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


def map_file(path: Path) -> Bytes:
    """A file's bytes, mapped read-only. Unlike `mmap`, Arrow keeps no descriptor open, so shards may be many."""
    with pa.memory_map(os.fsencode(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8)


def checksum(data: Bytes) -> int:
    hasher = xxhash.xxh3_64()
    hasher.update(data.data)  # `update` lets other threads run
    return hasher.intdigest()


def row_digests(rows: Iterable[Any], seeds: Iterable[int]) -> Iterator[int]:
    return map(xxhash.xxh3_64_intdigest, rows, seeds)


def patch_digests(pixels: NDArray[Any], ranges: NDArray[np.float32]) -> NDArray[np.uint64]:
    """Equal for patches that are stored alike, whatever their masks."""
    seeds = np.ascontiguousarray(ranges).view(np.uint64).ravel().tolist()
    return np.fromiter(row_digests(pixels, seeds), np.uint64, len(pixels))


def index_shard(tar: Bytes, name: str, encoding: Encoding) -> Indexes:
    samples: list[dict[str, Any]] = []
    origins: list[tuple[int, str, str, int]] = []
    source_rows, digests, flat, is_reference, angles = array("q"), array("Q"), bytearray(), bytearray(), array("f")
    walked = list(extents(tar))
    for extent in walked:
        sample = decode(tar, extent, encoding)
        samples.append(
            {
                "key": sample.key,
                "label": None if sample.label is None else json.dumps(sample.label, ensure_ascii=True),
                "board": None if sample.board is None else printable(sample.board),
                "scope": sample.scope,
                "split": sample.split,
                "shard": name,
                "offset": extent.start,
                "size": extent.stop - extent.start,
                "views": len(sample),
                "checksum": checksum(tar[extent.start : extent.stop]),
                **{f"{m}_offset": extent.members[m].start if m in extent.members else -1 for m in MEMBERS},
            }
        )
        for source, file, key, numbers in sample.origins:
            origins.append((source, intern(file), key, len(numbers)))
            source_rows.extend(numbers)
        rows = sample.pixels.reshape(len(sample), -1)
        digests.frombytes(patch_digests(rows, sample.range).tobytes())
        flat += _are_flat(rows).tobytes()
        is_reference += sample.is_reference.tobytes()
        angles.frombytes(sample.angles.tobytes())

    sources, files, keys, counts = zip(*origins, strict=True)
    patches = {
        "source": np.array(sources, np.int32).repeat(counts),
        "file": _repeated(files, counts),
        "key": _repeated(keys, counts),
        "row": np.frombuffer(source_rows, np.int64),
        "digest": np.frombuffer(digests, np.uint64),
        "flat": np.frombuffer(flat, bool),
    }
    # A shard without these has the index of format version 1.
    if (column := np.frombuffer(is_reference, bool)).any():
        patches["reference"] = column
    if not np.isnan(radians := np.frombuffer(angles, np.float32)).all():
        patches["angle"] = pa.array(radians, mask=np.isnan(radians))
    return Indexes(pa.Table.from_pylist(samples, SAMPLES), pa.table(patches), _dali_index(walked))


def _repeated(names: Sequence[str], counts: Sequence[int]) -> pa.Array:
    coded = pa.array(map(printable, names), pa.string()).dictionary_encode()
    return pa.DictionaryArray.from_arrays(coded.indices.to_numpy().repeat(counts), coded.dictionary)


def _dali_index(walked: list[Extent]) -> bytes:
    """What DALI's `wds2idx` writes: a line a sample."""
    lines = (" ".join(f"{suffix} {at} {size} {e.key}.{suffix}" for suffix, at, size in e.files) for e in walked)
    return "\n".join([f"v1.2 {len(walked)}", *lines, ""]).encode()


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

"""A shard's Arrow and DALI indexes. They are a function of its tar alone, so a lost one can be made again."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tarfile import BLOCKSIZE
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from patchmill.ingest.base.checksums import FileEntry, map_file
from patchmill.ingest.base.durable import atomic_write, write_atomically
from patchmill.ingest.base.labels import board_of, labels_as_json
from patchmill.ingest.corpus.bundle import Bundle, bundled
from patchmill.ingest.corpus.columns import as_text, grouped, joined
from patchmill.ingest.corpus.gather import Indices
from patchmill.ingest.corpus.manifest import Encoding, ShardEntry
from patchmill.ingest.corpus.sample import MEMBERS, Bytes, Extent, decode, extents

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

SUFFIXES = "json", "range.npy", "pixels.npy", "sizes.npy", "pixels.lz4", "mask.npy"


class Members(NamedTuple):
    """Where the members of a bundle's samples lie in their tar. Each array has a row for each member, in order."""

    sample: Indices
    suffix: Indices
    """A position in SUFFIXES."""
    start: Indices
    """Of its content, past the tar's header."""
    head: Indices
    """How much of the content is a .npy's header."""
    size: Indices

    @classmethod
    def of(cls, samples: Sequence[Extent]) -> Self:
        rows = [
            (number, SUFFIXES.index(suffix), start, extent.members[suffix.split(".")[0]].start - start, size)
            for number, extent in enumerate(samples)
            for suffix, start, size in extent.files
        ]
        return cls(*np.transpose(rows))

    @property
    def stops(self) -> Indices:
        return self.start + self.size + -self.size % BLOCKSIZE

    @property
    def bounds(self) -> Indices:
        """Each sample's first member, and then the number of members."""
        return np.append(0, np.bincount(self.sample).cumsum())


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
    indexer, every = Indexer(name), list(extents(tar))
    for some in bundled(np.array([extent.stop - extent.start for extent in every])):
        found = every[some]
        bundle = Bundle.of([decode(tar, extent, encoding) for extent in found])
        indexer.add(bundle, Members.of(found), tar[found[0].start : found[-1].stop])
    return indexer.indexes()


class Indexer:
    """Takes the bundles of a tar one after another."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._samples: list[pa.Table] = []
        self._patches: defaultdict[str, list[NDArray[Any]]] = defaultdict(list)
        self._codes: dict[str, dict[str, int]] = {"file": {}, "key": {}}
        self._dali: list[bytes] = []

    def add(self, bundle: Bundle, members: Members, stored: Bytes) -> None:
        self._samples.append(_sample_rows(bundle, members, stored, self._name))
        self._dali.append(_dali_lines(bundle.keys, members))
        views = bundle.views
        pixels = views.pixels.reshape(len(views.pixels), -1)
        sources, files, keys = zip(*views.places, strict=True)
        columns: dict[str, NDArray[Any]] = {
            "source": np.array(sources, np.int32)[views.place],
            "file": _coded(files, views.place, self._codes["file"]),
            "key": _coded(keys, views.place, self._codes["key"]),
            "row": views.row,
            "digest": patch_digests(pixels, views.range),
            "flat": _are_flat(pixels),
            "reference": views.is_reference,
            "angle": views.angles,
        }
        for name, column in columns.items():
            self._patches[name].append(column)

    def indexes(self) -> Indexes:
        samples = pa.concat_tables(self._samples).combine_chunks()
        patches = {name: np.concatenate(self._patches.pop(name)) for name in list(self._patches)}
        for name, codes in self._codes.items():
            patches[name] = pa.DictionaryArray.from_arrays(patches[name], pa.array(codes, pa.string()))
        # These two columns are left out of a shard that has no use for them.
        is_reference, angles = patches.pop("reference"), patches.pop("angle")
        if is_reference.any():
            patches["reference"] = is_reference
        if not np.isnan(angles).all():
            patches["angle"] = pa.array(angles, mask=np.isnan(angles))
        return Indexes(samples, pa.table(patches), b"".join([f"v1.2 {len(samples)}\n".encode(), *self._dali]))


def _sample_rows(bundle: Bundle, members: Members, stored: Bytes, shard: str) -> pa.Table:
    count, firsts = len(bundle.keys), members.bounds
    starts, stops = members.start[firsts[:-1]] - BLOCKSIZE, members.stops[firsts[1:] - 1]
    spans = map(slice, (starts - starts[0]).tolist(), (stops - starts[0]).tolist())
    checksums = np.fromiter(map(xxhash.xxh3_64_intdigest, map(stored.data.__getitem__, spans)), np.uint64, count)
    offsets = {suffix.split(".")[0]: np.full(count, -1) for suffix in SUFFIXES}
    for number, suffix in enumerate(SUFFIXES):
        own = members.suffix == number
        offsets[suffix.split(".")[0]][members.sample[own]] = (members.start + members.head)[own]
    labels = [None if text == "null" else text for text in labels_as_json(bundle.labels)]
    boards = [board and printable(board) for board in map(board_of, bundle.labels)]
    names = bundle.keys, labels, boards, bundle.scopes, pa.repeat(bundle.split, count), pa.repeat(shard, count)
    numbers = starts, stops - starts, bundle.counts, checksums, *(offsets[member] for member in MEMBERS)
    return pa.table([*names, *numbers], schema=SAMPLES)


def _dali_lines(keys: list[str], members: Members) -> bytes:
    """Those that DALI's `wds2idx` writes."""
    suffixes = pa.array(SUFFIXES).take(members.suffix)
    names = joined(pa.array(keys).take(members.sample), suffixes, by=".")
    lines = grouped(joined(suffixes, as_text(members.start), as_text(members.size), names, by=" "), members.bounds, " ")
    return "\n".join([*lines.to_numpy(zero_copy_only=False), ""]).encode()


def _coded(names: Sequence[str], chosen: Indices, codes: dict[str, int]) -> NDArray[np.int32]:
    """The code of each chosen name. Those that are new to `codes` get the next ones, as they are met."""
    lookup = np.zeros(len(names), np.int32)
    for number in pa.array(chosen).unique().to_numpy().tolist():
        lookup[number] = codes.setdefault(printable(names[number]), len(codes))
    return lookup[chosen]


def _are_flat(rows: NDArray[Any]) -> NDArray[np.bool_]:
    flat: NDArray[np.bool_] = (rows[:, :: 1 + rows.shape[1] // 7] == rows[:, :1]).all(1)  # a few pixels clear most rows
    flat[flat] = rows[flat].min(1) == rows[flat].max(1)
    return flat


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

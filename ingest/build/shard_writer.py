"""Ingest's second pass: turn one shard's spill into its tar and indexes."""

import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import reduce
from itertools import chain, pairwise
from operator import or_
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np

from patchmill.ingest.base.checksums import FileEntry, map_file
from patchmill.ingest.base.durable import atomic_write, write_atomically, write_buffers
from patchmill.ingest.base.page_cache import evict
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.build.plan import Plan, ShardPlan
from patchmill.ingest.build.quantise import Records, precision_of
from patchmill.ingest.build.spill import Spill
from patchmill.ingest.corpus.index import Indexer, Indexes, write_indexes
from patchmill.ingest.corpus.manifest import Precision, ShardEntry
from patchmill.ingest.corpus.reading import Indices
from patchmill.ingest.corpus.sample import END_OF_TAR, VALID, Sample, encode

RUN_BYTES = 8 * 2**20
WRITERS_BYTES = 200 * 2**20
"""The memory that the shards in hand may take together."""


class _Run(NamedTuple):
    """Consecutive samples that are written together, and their place in the tar."""

    start: int
    stop: int
    buffers: list[Any]


@dataclass(frozen=True)
class Receipt:
    """A finished shard's entries for the manifest. A shard whose every row was skipped has none."""

    shard: ShardEntry | None
    files: dict[str, FileEntry]

    @staticmethod
    def path(work: Path, shard: int) -> Path:
        return work / f"{shard:05}.done"

    @classmethod
    def load(cls, work: Path, shard: int, out: Path) -> Self | None:
        """The shard's receipt, if it has one and its files are still there."""
        try:
            fields = json.loads(cls.path(work, shard).read_bytes())
            files = {name: FileEntry(**entry) for name, entry in fields["files"].items()}
            receipt = cls(fields["shard"] and ShardEntry.from_json(fields["shard"]), files)
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            return None
        if not all(
            (out / name).exists() and FileEntry.of(map_file(out / name)) == entry for name, entry in files.items()
        ):
            return None
        return receipt


def writers_that_fit(plan: Plan) -> int:
    """A writer holds its shard's indexes, and up to two runs, each ended by a sample of any size."""
    needs = (50 * shard.patches + 600 * len(shard.samples) + 2 * shard.largest_sample for shard in plan.shards)
    return max(1, WRITERS_BYTES // (max(needs) + 2 * RUN_BYTES))


def write_shard(out: Path, spill: Spill, skipped: Indices, number: int) -> Receipt:
    plan, shard, records = spill.plan, spill.plan.shards[number], spill.records(number)
    kept = np.flatnonzero(~records["skipped"] & ~np.isin(spill.rows[number], skipped))
    precision = precision_of(records, kept)
    samples = _samples(plan, shard.samples, spill.rows[number], records, kept)
    del kept  # it goes with the last sample, and so makes room for the indexes
    receipt = Receipt(None, {})
    if (first := next(samples, None)) is not None:
        indexer = Indexer(plan.encoding)
        with atomic_write(out / f"{shard.name}.tar") as tar:
            _write_tar(tar, _runs(chain([first], samples), plan.encoding.codec), indexer)
            indexes = indexer.indexes(shard.name)
            entry = _entry(plan, shard, indexes, precision)
            # Before the sync, while the disk is still catching up.
            files = write_indexes(out, entry, indexes)
        receipt = Receipt(entry, {entry.tar: indexer.tar_entry(), **files})
    write_atomically(Receipt.path(spill.folder, number), json.dumps(asdict(receipt)).encode())
    spill.path(number).unlink(missing_ok=True)
    return receipt


def _runs(samples: Iterable[Sample], codec: str | None) -> Iterator[_Run]:
    start = stop = 0
    held: list[Any] = []
    for sample in samples:
        buffers = encode(sample, stop, codec)
        held += buffers
        stop += sum(map(len, buffers))
        if stop - start >= RUN_BYTES:
            yield _Run(start, stop, held)
            held, start = [], stop
    yield _Run(start, stop + len(END_OF_TAR), [*held, END_OF_TAR])


def _write_tar(tar: BinaryIO, runs: Iterable[_Run], indexer: Indexer) -> None:
    """A second thread writes each run, while this one indexes the run before it and encodes the next."""

    def write(run: _Run) -> int:
        write_buffers(tar.fileno(), run.start, run.buffers)
        evict(tar, run.start, run.stop - run.start)  # starts their writing, so the closing sync has little left to do
        return run.stop

    with closing(ordered_map(write, runs, 1)) as written:
        for stop in written:
            indexer.catch_up(map_file(Path(tar.name))[:stop])


def _entry(plan: Plan, shard: ShardPlan, indexes: Indexes, fresh: Precision | None) -> ShardEntry:
    samples, patches, _ = indexes
    labelled = not samples["label"].null_count
    precisions = [] if fresh is None else [fresh]
    if plan.base is not None and labelled:  # carried views bring their old shards' errors along
        replaced = (old for old in plan.base.manifest.shards if old.name in plan.replaced)
        precisions += [old.precision for old in replaced if old.split == shard.split]
    return ShardEntry(
        name=shard.name,
        split=shard.split,
        identities=len(samples) if labelled else 0,
        patches=len(patches) if labelled else 0,
        confusers=0 if labelled else len(patches),
        references=int(patches["reference"].to_numpy().sum()) if "reference" in patches.column_names else 0,
        angles=len(patches) - patches["angle"].null_count if "angle" in patches.column_names else 0,
        precision=reduce(or_, precisions),
    )


def _samples(plan: Plan, numbers: range, rows: Indices, records: Records, kept: Indices) -> Iterator[Sample]:
    kept = kept[np.argsort(plan.sample_of_row[rows[kept]], kind="stable")]
    rows = rows[kept]
    bounds = np.searchsorted(plan.sample_of_row[rows], range(numbers.start, numbers.stop + 1)).tolist()
    pixels, ranges, is_reference, angles = (
        records["pixels"],
        records["range"],
        plan.rows.is_reference[rows],
        plan.rows.angles[rows],
    )
    for number, (start, stop) in zip(numbers, pairwise(bounds), strict=True):
        key, slots, pieces = f"{plan.first_key + number:09}", kept[start:stop], []
        if plan.base is not None and plan.carried[number] >= 0:
            pieces.append(replace(plan.base[plan.carried[number]], key=key))
        if stop > start:
            mask = records["mask"][slots] if plan.encoding.channels == 2 else None
            pieces.append(
                Sample(
                    key=key,
                    label=plan.samples.labels[number],
                    split=plan.samples.splits[number],
                    scope=plan.samples.scopes[number],
                    pixels=pixels[slots],
                    range=ranges[slots],
                    mask=None if mask is None or mask.min() == VALID else mask,
                    origins=plan.rows.origins(rows[start:stop]),
                    is_reference=is_reference[start:stop],
                    angles=angles[start:stop],
                )
            )
        if pieces:
            yield reduce(Sample.followed_by, pieces)

"""Ingest's second pass: turn one shard's spill into its tar and indexes."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import reduce
from itertools import pairwise
from operator import or_
from pathlib import Path
from typing import Self

import numpy as np
import xxhash

from patchmill.ingest.base.checksums import FileEntry, map_file
from patchmill.ingest.base.durable import atomic_write, write_atomically
from patchmill.ingest.base.page_cache import RUN_BYTES, write_directly
from patchmill.ingest.build.plan import Plan, ShardPlan
from patchmill.ingest.build.quantise import Records, precision_of
from patchmill.ingest.build.spill import Spill
from patchmill.ingest.corpus.index import Indexer, Indexes, write_indexes
from patchmill.ingest.corpus.manifest import Precision, ShardEntry
from patchmill.ingest.corpus.reading import Indices
from patchmill.ingest.corpus.sample import END_OF_TAR, VALID, Sample, encode

WRITERS_BYTES = 200 * 2**20
"""The memory that the shards in hand may take together."""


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
        for name, entry in files.items():
            if not (out / name).exists() or FileEntry.of(map_file(out / name)) != entry:
                return None
        return receipt


def writers_that_fit(plan: Plan) -> int:
    """A writer holds its shard's indexes, one sample in up to three forms, and up to four runs for the disk."""
    needs = (50 * shard.patches + 600 * len(shard.samples) + 3 * shard.largest_sample for shard in plan.shards)
    return max(1, WRITERS_BYTES // (max(needs) + 4 * RUN_BYTES))


def write_shard(out: Path, spill: Spill, skipped: Indices, number: int) -> Receipt:
    plan, shard, records = spill.plan, spill.plan.shards[number], spill.records(number)
    kept = np.flatnonzero(~records["skipped"] & ~np.isin(spill.rows[number], skipped))
    receipt = Receipt(None, {})
    if len(kept) or (plan.carried[shard.samples] >= 0).any():
        precision = precision_of(records, kept)
        samples = _samples(plan, shard.samples, spill.rows[number], records, kept)
        del kept  # it goes with the last sample, and so makes room for the indexes
        tar, indexes = _write_tar(out, shard.name, samples, plan.encoding.codec)
        entry = _entry(plan, shard, indexes, precision)
        receipt = Receipt(entry, {entry.tar: tar, **write_indexes(out, entry, indexes)})
    write_atomically(Receipt.path(spill.folder, number), json.dumps(asdict(receipt)).encode())
    spill.path(number).unlink(missing_ok=True)
    return receipt


def _write_tar(out: Path, name: str, samples: Iterable[Sample], codec: str | None) -> tuple[FileEntry, Indexes]:
    """Each sample is indexed and hashed as it is encoded, while the processor's cache still holds it."""
    indexer, hasher = Indexer(), xxhash.xxh3_64()

    def pieces() -> Iterator[bytes]:
        for sample in samples:
            stored = encode(sample, indexer.size, codec)
            indexer.add(sample, np.frombuffer(stored, np.uint8))
            hasher.update(stored)
            yield stored
        hasher.update(END_OF_TAR)
        yield END_OF_TAR

    with atomic_write(out / f"{name}.tar") as tar:
        write_directly(tar, pieces())
    return FileEntry(indexer.size + len(END_OF_TAR), hasher.hexdigest()), indexer.indexes(name)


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
    pixels, ranges = records["pixels"], records["range"]
    is_reference, angles = plan.rows.is_reference[rows], plan.rows.angles[rows]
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

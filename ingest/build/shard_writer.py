"""Ingest's second pass: turn one shard's spill into its tar and indexes."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Self

import numpy as np
import xxhash

from patchmill.ingest.base.checksums import Bytes, FileEntry, map_file
from patchmill.ingest.base.durable import atomic_write, write_atomically
from patchmill.ingest.base.page_cache import RUN_BYTES, write_directly
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.build.plan import Plan, ShardPlan
from patchmill.ingest.build.quantise import Records, precision_of
from patchmill.ingest.build.spill import Spill
from patchmill.ingest.build.tar_layout import END_OF_TAR, encode
from patchmill.ingest.corpus.bundle import BUNDLE_BYTES, Bundle, Views, bundled
from patchmill.ingest.corpus.index import Indexer, Indexes, write_indexes
from patchmill.ingest.corpus.manifest import Precision, ShardEntry
from patchmill.ingest.corpus.reading import Indices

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
    """A writer holds its shard's indexes, up to five copies of a bundle, and up to four runs for the disk."""
    needs = (50 * shard.patches + 600 * len(shard.samples) + 5 * shard.largest_sample for shard in plan.shards)
    return max(1, WRITERS_BYTES // (max(needs) + 5 * BUNDLE_BYTES + 4 * RUN_BYTES))


def write_shard(out: Path, spill: Spill, skipped: Indices, number: int) -> Receipt:
    plan, shard, records = spill.plan, spill.plan.shards[number], spill.records(number)
    kept = np.flatnonzero(~records["skipped"] & ~np.isin(spill.rows[number], skipped))
    receipt = Receipt(None, {})
    if len(kept) or (plan.carried[shard.samples] >= 0).any():
        precision = precision_of(records, kept)
        bundles = _bundles(plan, shard, spill.rows[number], records, kept)
        del kept  # it goes with the last bundle, and so makes room for the indexes
        tar, indexes = _write_tar(out, shard.name, bundles, plan.encoding.codec)
        entry = _entry(plan, shard, indexes, precision)
        receipt = Receipt(entry, {entry.tar: tar, **write_indexes(out, entry, indexes)})
    write_atomically(Receipt.path(spill.folder, number), json.dumps(asdict(receipt)).encode())
    spill.path(number).unlink(missing_ok=True)
    return receipt


def _write_tar(out: Path, name: str, bundles: Iterable[Bundle], codec: str | None) -> tuple[FileEntry, Indexes]:
    indexer, hasher, size = Indexer(name), xxhash.xxh3_64(), 0

    def pieces() -> Iterator[Bytes | bytes]:
        nonlocal size
        for bundle in bundles:
            stored, members = encode(bundle, size, codec)
            indexer.add(bundle, members, stored)
            hasher.update(stored.data)
            size += len(stored)
            yield stored
        hasher.update(END_OF_TAR)
        yield END_OF_TAR

    with atomic_write(out / f"{name}.tar") as tar:
        write_directly(tar, pieces())
    return FileEntry(size + len(END_OF_TAR), hasher.hexdigest()), indexer.indexes()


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


def _bundles(plan: Plan, shard: ShardPlan, rows: Indices, records: Records, kept: Indices) -> Iterator[Bundle]:
    kept = kept[np.argsort(plan.sample_of_row[rows[kept]], kind="stable")]
    owners, every = plan.sample_of_row[rows[kept]], np.arange(shard.samples.start, shard.samples.stop)
    numbers = every[np.isin(every, owners) | (plan.carried[every] >= 0)]

    def bundle(some: slice) -> Bundle:
        first, stop = owners.searchsorted([numbers[some][0], numbers[some][-1] + 1])
        return _bundle(plan, numbers[some], rows[kept[first:stop]], records, kept[first:stop])

    return ordered_map(bundle, bundled(plan.sizes[numbers]), workers=1)


def _bundle(plan: Plan, numbers: Indices, rows: Indices, records: Records, slots: Indices) -> Bundle:
    """The samples of these numbers: the views that they had in the base corpus, and then those in the spill's slots."""
    masked, owners = plan.encoding.channels == 2, plan.sample_of_row[rows]
    places, place, row = plan.rows.places(rows)
    views = Views(
        places=places,
        place=place,
        row=row,
        pixels=records["pixels"][slots],
        range=records["range"][slots],
        mask=records["mask"][slots] if masked else None,
        is_reference=plan.rows.is_reference[rows],
        angles=plan.rows.angles[rows],
    )
    if plan.base is not None and len(carried := numbers[plan.carried[numbers] >= 0]):
        samples = [plan.base[sample] for sample in plan.carried[carried]]
        owners = np.append(carried.repeat([len(sample) for sample in samples]), owners)
        views = Views.of(samples, masked).merged(views, np.argsort(owners, kind="stable"))
    described = plan.samples.take(numbers)
    return Bundle(
        split=described.splits[0],
        keys=[f"{key:09}" for key in (plan.first_key + numbers).tolist()],
        labels=described.labels,
        scopes=described.scopes,
        counts=np.unique(owners, return_counts=True)[1],
        views=views,
    )

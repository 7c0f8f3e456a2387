"""Ingest's second pass: turn one shard's spill into its tar and indexes."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import reduce
from itertools import chain, pairwise
from operator import or_
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from patchmill.ingest.base.durable import atomic_write, write_atomically, write_buffers
from patchmill.ingest.base.page_cache import evict
from patchmill.ingest.build.plan import Plan, ShardPlan
from patchmill.ingest.build.quantise import Records, precision_of
from patchmill.ingest.build.spill import Spill
from patchmill.ingest.corpus.index import index_shard, map_file, write_table
from patchmill.ingest.corpus.manifest import Encoding, FileEntry, Precision, ShardEntry
from patchmill.ingest.corpus.reading import Indices
from patchmill.ingest.corpus.sample import END_OF_TAR, VALID, Sample, encode

WRITE_BEHIND_BYTES = 8 * 2**20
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
        if not all(
            (out / name).exists() and FileEntry.of(map_file(out / name)) == entry for name, entry in files.items()
        ):
            return None
        return receipt


def write_file(path: Path, data: bytes) -> dict[str, FileEntry]:
    write_atomically(path, data)
    return {path.name: FileEntry.of(data)}


def write_indexes(folder: Path, shard: ShardEntry, encoding: Encoding, tar: Path | None = None) -> dict[str, FileEntry]:
    """Index a shard's tar, which may still lie under another name. Returns the entries of the tar and its indexes."""
    data = map_file(tar or folder / shard.tar)
    samples, patches, dali = index_shard(data, shard.name, encoding)
    return {
        shard.tar: FileEntry.of(data),
        **write_table(folder / shard.sample_index, samples),
        **write_table(folder / shard.patch_index, patches),
        **write_file(folder / shard.dali_index, dali),
    }


def writers_that_fit(plan: Plan) -> int:
    """A writer holds its shard's indexes, and up to two samples: the one that it writes, and the next."""
    needs = (50 * shard.patches + 600 * len(shard.samples) + 2 * shard.largest_sample for shard in plan.shards)
    return max(1, WRITERS_BYTES // (max(needs) + WRITE_BEHIND_BYTES))


def write_shard(out: Path, spill: Spill, skipped: Indices, number: int) -> Receipt:
    plan, shard, records = spill.plan, spill.plan.shards[number], spill.records(number)
    kept = np.flatnonzero(~records["skipped"] & ~np.isin(spill.rows[number], skipped))
    precision = precision_of(records, kept)
    samples = _samples(plan, shard.samples, spill.rows[number], records, kept)
    del kept  # it goes with the last sample, and so makes room for the indexes
    receipt = Receipt(None, {})
    if (first := next(samples, None)) is not None:
        with atomic_write(out / f"{shard.name}.tar") as tar:
            counts = _write_tar(tar, chain([first], samples), plan.encoding.codec)
            entry = _entry(plan, shard, counts, precision)
            # Indexed before the sync, while the disk is still catching up.
            receipt = Receipt(entry, write_indexes(out, entry, plan.encoding, Path(tar.name)))
    write_atomically(Receipt.path(spill.folder, number), json.dumps(asdict(receipt)).encode())
    spill.path(number).unlink(missing_ok=True)
    return receipt


def _write_tar(tar: BinaryIO, samples: Iterable[Sample], codec: str | None) -> Counter[str]:
    """Returns what `ShardEntry` counts."""
    offset, sent = 0, 0
    counts: Counter[str] = Counter()
    held: list[Any] = []
    for sample in samples:
        buffers = encode(sample, offset, codec)
        held += buffers
        offset += sum(map(len, buffers))
        counts.update({"confusers": len(sample)} if sample.label is None else {"identities": 1, "patches": len(sample)})
        counts.update(references=int(sample.is_reference.sum()), angles=int(np.isfinite(sample.angles).sum()))
        if offset - sent >= WRITE_BEHIND_BYTES:
            write_buffers(tar.fileno(), sent, held)
            evict(tar, sent, offset - sent)  # starts their writing, so the closing sync has little left to do
            held, sent = [], offset
    write_buffers(tar.fileno(), sent, [*held, END_OF_TAR])
    return counts


def _entry(plan: Plan, shard: ShardPlan, counts: Counter[str], fresh: Precision | None) -> ShardEntry:
    precisions = [] if fresh is None else [fresh]
    if plan.base is not None and counts["identities"]:  # carried views bring their old shards' errors along
        replaced = (old for old in plan.base.manifest.shards if old.name in plan.replaced)
        precisions += [old.precision for old in replaced if old.split == shard.split]
    return ShardEntry(
        name=shard.name,
        split=shard.split,
        precision=reduce(or_, precisions),
        **{name: counts[name] for name in ("identities", "patches", "confusers", "references", "angles")},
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

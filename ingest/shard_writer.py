"""Ingest's second pass: turn one shard's spill into its tar and indexes."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import reduce
from itertools import chain
from operator import or_
from pathlib import Path
from typing import Self

import numpy as np

from patchmill.ingest.corpus import groups
from patchmill.ingest.durable import atomic_write, write_atomically
from patchmill.ingest.index import index_shard, map_file, table_bytes
from patchmill.ingest.manifest import Encoding, FileEntry, ShardEntry
from patchmill.ingest.plan import Plan
from patchmill.ingest.quantise import Records, precision_of
from patchmill.ingest.sample import END_OF_TAR, VALID, Sample, encode
from patchmill.ingest.spill import Spill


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
        if not cls.path(work, shard).exists():
            return None
        fields = json.loads(cls.path(work, shard).read_bytes())
        files = {name: FileEntry(**entry) for name, entry in fields["files"].items()}
        if not all(
            (out / name).exists() and FileEntry.of(map_file(out / name)) == entry for name, entry in files.items()
        ):
            return None
        return cls(fields["shard"] and ShardEntry.from_json(fields["shard"]), files)


def write_file(path: Path, data: bytes) -> dict[str, FileEntry]:
    write_atomically(path, data)
    return {path.name: FileEntry.of(data)}


def write_indexes(folder: Path, shard: ShardEntry, encoding: Encoding) -> dict[str, FileEntry]:
    """Index a tar as it lies on disk. Returns the entries of all three files."""
    tar = map_file(folder / shard.tar)
    samples, patches = index_shard(tar, shard.name, encoding)
    return {
        shard.tar: FileEntry.of(tar),
        **write_file(folder / shard.sample_index, table_bytes(samples)),
        **write_file(folder / shard.patch_index, table_bytes(patches)),
    }


def write_shard(out: Path, spill: Spill, number: int) -> Receipt:
    plan, shard, records = spill.plan, spill.plan.shards[number], spill.records(number)
    samples = _samples(plan, shard.samples, spill.rows[number], records)
    receipt = Receipt(None, {})
    if (first := next(samples, None)) is not None:
        views = []
        with atomic_write(out / f"{shard.name}.tar") as tar:
            offset = 0
            for sample in chain([first], samples):
                offset += tar.write(b"".join(encode(sample, offset, plan.encoding.codec)))
                views.append(len(sample))
            tar.write(END_OF_TAR)

        precisions = [precision_of(records)]
        if plan.base is not None and first.label is not None:
            replaced = (old for old in plan.base.manifest.shards if old.name in plan.replaced)
            precisions += [old.precision for old in replaced if old.split == shard.split]
        labelled = first.label is not None
        entry = ShardEntry(
            name=shard.name,
            split=shard.split,
            identities=len(views) if labelled else 0,
            patches=sum(views) if labelled else 0,
            confusers=0 if labelled else sum(views),
            precision=reduce(or_, filter(None, precisions)),
        )
        receipt = Receipt(entry, write_indexes(out, entry, plan.encoding))
    write_atomically(Receipt.path(spill.folder, number), json.dumps(asdict(receipt)).encode())
    spill.path(number).unlink(missing_ok=True)
    return receipt


def _samples(plan: Plan, numbers: range, rows: np.ndarray, records: Records) -> Iterator[Sample]:
    kept = np.flatnonzero(~records["skipped"])
    slots_of = {number: kept[among] for number, among in groups(plan.sample_of_row[rows[kept]])}
    for number in numbers:
        identity, key = plan.identities[number], f"{plan.first_key + number:09}"
        pieces = []
        if plan.base is not None and identity in plan.carried:
            pieces.append(replace(plan.base[plan.carried[identity]], key=key))
        if (slots := slots_of.get(number)) is not None:
            mask = records["mask"][slots] if plan.encoding.channels == 2 else None
            pieces.append(
                Sample(
                    key=key,
                    label=identity.label,
                    split=identity.split,
                    scope=identity.scope,
                    pixels=records["pixels"][slots],
                    range=records["range"][slots],
                    mask=None if mask is None or mask.min() == VALID else mask,
                    origins=plan.rows.origins(rows[slots]),
                )
            )
        if pieces:
            yield reduce(Sample.followed_by, pieces)

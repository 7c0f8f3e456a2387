"""Finding damage in a corpus, and mending the one kind that can be mended: a lost index."""

import json
import os
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from patchmill.ingest.base.checksums import FileEntry, checksum, map_file
from patchmill.ingest.base.durable import sole_writer, write_atomically
from patchmill.ingest.base.errors import DamagedCorpusError
from patchmill.ingest.base.progress import Progress
from patchmill.ingest.base.threads import default_workers, ordered_map
from patchmill.ingest.base.url import Place, folder_to_change, place_of
from patchmill.ingest.corpus.files import folder_at, table_from
from patchmill.ingest.corpus.index import index_shard, write_indexes
from patchmill.ingest.corpus.manifest import MANIFEST, Manifest, ShardEntry, manifest_bytes, manifest_text
from patchmill.ingest.corpus.sample import Bytes

REBUILD = "--rebuild-index makes it again from the shard"


@dataclass(frozen=True)
class Damage:
    file: str
    what: str
    identities: list[str] = field(default_factory=list)
    """The labels affected, as JSON."""
    confusers: int = 0


def verify(corpus: str | os.PathLike[str]) -> list[Damage]:
    """Read every byte of a corpus. An empty list means that it is whole."""
    folder = place_of(corpus)
    try:
        written = manifest_bytes(folder)
        manifest = Manifest.parse(written, folder / MANIFEST)
    except DamagedCorpusError as error:
        return [Damage(MANIFEST, str(error).removeprefix(f"{folder / MANIFEST} "))]
    found = []
    if written != manifest_text(json.loads(written)):
        found.append(Damage(MANIFEST, "has changed since it was written, though it still says the same"))
    of_shards = {name for shard in manifest.shards for name in _files_of(shard, manifest)}
    for name in sorted(manifest.files.keys() - of_shards):
        if fault := _fault(folder_at(folder, manifest.files).read_unchecked(name), manifest.files[name]):
            found.append(Damage(name, fault))
    with Progress("verifying", len(manifest.shards), "shards") as progress:
        for damage in ordered_map(
            lambda shard: _verify_shard(folder, manifest, shard), manifest.shards, default_workers()
        ):
            found += damage
            progress.advance()
    return found


def rebuild_indexes(corpus: str | os.PathLike[str]) -> list[str]:
    """Index anew each whole shard whose indexes are missing, damaged or wrong. Returns those shards' names."""
    folder = folder_to_change(corpus, "rebuild the indexes in a local copy, and upload them")
    Manifest.of_corpus(folder)  # refuses a wrong path before the lock would create it
    with sole_writer(folder, "ingest"):
        manifest = Manifest.of_corpus(folder)
        files, rebuilt = dict(manifest.files), []
        for shard in manifest.shards:
            damaged = {damage.file for damage in _verify_shard(folder, manifest, shard)}
            if damaged and shard.tar not in damaged:
                indexes = index_shard(map_file(folder / shard.tar), shard.name, manifest.encoding)
                files |= write_indexes(folder, shard, indexes)
                rebuilt.append(shard.tar)
        if files != manifest.files:  # another release of Arrow may lay the same table out differently
            write_atomically(folder / MANIFEST, replace(manifest, files=files).to_bytes())
    return rebuilt


def _files_of(shard: ShardEntry, manifest: Manifest) -> dict[str, FileEntry]:
    names = shard.tar, shard.sample_index, shard.patch_index, shard.dali_index
    return {name: manifest.files[name] for name in names if name in manifest.files}


def _fault(data: Bytes | None, entry: FileEntry) -> str | None:
    if data is None:
        return "is missing"
    if len(data) > entry.size:
        return f"has more than the {entry.size:,} bytes that it should have"
    if len(data) < entry.size:
        return f"has {len(data):,} bytes where it should have {entry.size:,}"
    return None if FileEntry.of(data) == entry else "fails its checksum"


def _verify_shard(folder: Place, manifest: Manifest, shard: ShardEntry) -> list[Damage]:
    entries = _files_of(shard, manifest)
    found = {name: folder_at(folder, entries).read_unchecked(name) for name in entries}
    faults = {}
    for name, data in found.items():
        if fault := _fault(data, entries[name]):
            faults[name] = fault
    whole = {name: data for name, data in found.items() if data is not None and name not in faults}
    if fault := faults.pop(shard.tar, None):
        index = whole.get(shard.sample_index)
        lost = [] if index is None else _failing_samples(found[shard.tar], table_from(index))
        return [_damage(shard.tar, fault, lost), *(Damage(name, what) for name, what in faults.items())]

    damage, disagrees = [], f"disagrees with {shard.tar}; {REBUILD}"
    samples, patches, dali = index_shard(whole[shard.tar], shard.name, manifest.encoding)
    for name, true in (shard.sample_index, samples), (shard.patch_index, patches):
        if name in faults:
            damage.append(_damage(name, f"{faults[name]}; {REBUILD}", samples.to_pylist()))
            continue
        stored = table_from(whole[name])
        if not stored.equals(true):
            listed = {row.get("offset"): row for row in stored.to_pylist()} if true is samples else {}
            wrong = [row for row in samples.to_pylist() if listed.get(row["offset"]) != row]
            damage.append(_damage(name, disagrees, wrong))
    name = shard.dali_index
    if name in faults:
        damage.append(Damage(name, f"{faults[name]}; {REBUILD}"))
    elif name in whole and whole[name].tobytes() != dali:
        damage.append(Damage(name, disagrees))
    return damage


def _failing_samples(tar: Bytes | None, index: pa.Table) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = index.to_pylist()
    if tar is None:
        return rows
    return [row for row in rows if checksum(tar[row["offset"] : row["offset"] + row["size"]]) != row["checksum"]]


def _damage(file: str, what: str, samples: list[dict[str, Any]]) -> Damage:
    labels = [sample["label"] for sample in samples if sample["label"] is not None]
    return Damage(file, what, labels, sum(sample["views"] for sample in samples if sample["label"] is None))

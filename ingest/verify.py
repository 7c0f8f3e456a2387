"""Finding damage in a corpus, and mending the one kind that can be mended: a lost index."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from patchmill.ingest.durable import sole_writer, write_atomically
from patchmill.ingest.errors import DamagedCorpusError
from patchmill.ingest.index import checksum, index_shard, map_file, read_table
from patchmill.ingest.manifest import MANIFEST, FileEntry, Manifest, ShardEntry
from patchmill.ingest.progress import Progress
from patchmill.ingest.shard_writer import write_indexes
from patchmill.ingest.threads import default_workers, ordered_map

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
    folder = Path(corpus)
    try:
        manifest = Manifest.of_corpus(folder)
    except DamagedCorpusError as error:
        return [Damage(MANIFEST, str(error).removeprefix(f"{folder / MANIFEST} "))]
    found = []
    if (folder / MANIFEST).read_bytes() != manifest.to_bytes():
        found.append(Damage(MANIFEST, "has changed since it was written, though it still says the same"))
    of_shards = {name for shard in manifest.shards for name in (shard.tar, shard.sample_index, shard.patch_index)}
    for name in sorted(manifest.files.keys() - of_shards):
        if fault := _fault(folder, manifest, name):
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
    folder = Path(corpus)
    Manifest.of_corpus(folder)
    with sole_writer(folder, "ingest"):
        manifest = Manifest.of_corpus(folder)
        files, rebuilt = dict(manifest.files), []
        for shard in manifest.shards:
            if not _fault(folder, manifest, shard.tar) and _verify_shard(folder, manifest, shard):
                files |= write_indexes(folder, shard, manifest.encoding)
                rebuilt.append(shard.tar)
        if files != manifest.files:  # another release of Arrow may lay the same table out differently
            write_atomically(folder / MANIFEST, replace(manifest, files=files).to_bytes())
    return rebuilt


def _fault(folder: Path, manifest: Manifest, name: str) -> str | None:
    path, entry = folder / name, manifest.files[name]
    if not path.is_file():
        return "is missing"
    if (size := path.stat().st_size) != entry.size:
        return f"has {size:,} bytes where it should have {entry.size:,}"
    return None if FileEntry.of(map_file(path)) == entry else "fails its checksum"


def _verify_shard(folder: Path, manifest: Manifest, shard: ShardEntry) -> list[Damage]:
    faults = {name: _fault(folder, manifest, name) for name in (shard.tar, shard.sample_index, shard.patch_index)}
    if fault := faults.pop(shard.tar):
        lost = []
        with suppress(DamagedCorpusError):
            lost = _failing_samples(
                folder / shard.tar, read_table(folder / shard.sample_index, manifest.files[shard.sample_index])
            )
        return [_damage(shard.tar, fault, lost), *(Damage(name, what) for name, what in faults.items() if what)]

    found = []
    samples, patches = index_shard(map_file(folder / shard.tar), shard.name, manifest.encoding)
    for name, true in (shard.sample_index, samples), (shard.patch_index, patches):
        if faults[name]:
            found.append(_damage(name, f"{faults[name]}; {REBUILD}", samples.to_pylist()))
        elif not (stored := read_table(folder / name, manifest.files[name])).equals(true):
            listed = {row.get("offset"): row for row in stored.to_pylist()} if true is samples else {}
            wrong = [row for row in samples.to_pylist() if listed.get(row["offset"]) != row]
            found.append(_damage(name, f"disagrees with {shard.tar}; {REBUILD}", wrong))
    return found


def _failing_samples(path: Path, index: pa.Table) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = index.to_pylist()
    if not path.is_file():
        return rows
    tar = map_file(path)
    return [row for row in rows if checksum(tar[row["offset"] : row["offset"] + row["size"]]) != row["checksum"]]


def _damage(file: str, what: str, samples: list[dict[str, Any]]) -> Damage:
    labels = [sample["label"] for sample in samples if sample["label"] is not None]
    return Damage(file, what, labels, sum(sample["views"] for sample in samples if sample["label"] is None))

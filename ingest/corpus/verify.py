"""Finding damage in a corpus, and mending the one kind that can be mended: a lost index."""

import json
import os
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from typing import Any

from patchmill.ingest.base.checksums import FileEntry, checksum, map_file
from patchmill.ingest.base.durable import sole_writer, write_atomically
from patchmill.ingest.base.errors import DamagedCorpusError
from patchmill.ingest.base.labels import Label
from patchmill.ingest.base.progress import Progress
from patchmill.ingest.base.threads import default_workers, ordered_map
from patchmill.ingest.base.url import Place, folder_to_change, place_of
from patchmill.ingest.corpus.files import folder_at, table_from
from patchmill.ingest.corpus.index import index_shard, write_indexes
from patchmill.ingest.corpus.manifest import MANIFEST, Manifest, ShardEntry, manifest_bytes, manifest_text
from patchmill.ingest.corpus.sample import Bytes, label_from_json


@dataclass(frozen=True)
class Damage:
    file: str
    what: str
    identities: list[Label | None] = field(default_factory=list)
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
    for name in sorted(manifest.files.keys() - {name for shard in manifest.shards for name in shard.files}):
        if fault := _fault(folder_at(folder, manifest.files).read_unchecked(name), manifest.files[name]):
            found.append(Damage(name, fault))
    with Progress("verifying", len(manifest.shards), "shards") as progress:
        for damage in ordered_map(partial(_verify_shard, folder, manifest), manifest.shards, default_workers()):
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


def _fault(data: Bytes | None, entry: FileEntry) -> str | None:
    if data is None:
        return "is missing"
    if len(data) != entry.size:
        return f"does not have the {entry.size:,} bytes that it should have"
    return None if FileEntry.of(data) == entry else "fails its checksum"


def _verify_shard(folder: Place, manifest: Manifest, shard: ShardEntry) -> list[Damage]:
    files = manifest.files
    found = {name: folder_at(folder, files).read_unchecked(name) for name in shard.files if name in files}
    faults = {name: _fault(data, files[name]) for name, data in found.items()}
    whole = {name: data for name, data in found.items() if data is not None and not faults[name]}

    def listed() -> list[dict[str, Any]]:
        return table_from(whole[shard.sample_index]).to_pylist() if shard.sample_index in whole else []

    if fault := faults.pop(shard.tar):
        lost = listed()
        if (tar := found[shard.tar]) is not None:
            lost = [row for row in lost if checksum(tar[row["offset"] :][: row["size"]]) != row["checksum"]]
        return [_damage(shard.tar, fault, lost), *(Damage(name, what) for name, what in faults.items() if what)]

    samples, patches, dali = index_shard(whole[shard.tar], shard.name, manifest.encoding)
    truth = {shard.sample_index: samples, shard.patch_index: patches, shard.dali_index: dali}
    damage = []
    for name, fault in faults.items():
        read = bytes if name == shard.dali_index else table_from
        if fault or read(whole[name]) != truth[name]:
            what = fault or f"disagrees with {shard.tar}"
            rows = zip_longest(samples.to_pylist(), listed() if name == shard.sample_index else [])
            wrong = [true for true, row in rows if true and true != row]
            damage.append(_damage(name, f"{what}; --rebuild-index makes it again from the shard", wrong))
    return damage


def _damage(file: str, what: str, samples: list[dict[str, Any]]) -> Damage:
    labels = [label_from_json(json.loads(sample["label"])) for sample in samples if sample["label"] is not None]
    return Damage(file, what, labels, sum(sample["views"] for sample in samples if sample["label"] is None))

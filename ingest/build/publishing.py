"""Ingest's last step: the small files beside the shards, and the manifest that makes them all a corpus."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from patchmill.ingest.base.checksums import FileEntry, map_file
from patchmill.ingest.base.durable import atomic_write, write_atomically
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.ingest.build.plan import Plan
from patchmill.ingest.build.request import Request
from patchmill.ingest.build.shard_writer import Receipt
from patchmill.ingest.corpus.index import index_shard, printable, write_file, write_table
from patchmill.ingest.corpus.manifest import MANIFEST, Manifest, SourceEntry
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.sources.source import Source
from patchmill.ingest.sources.survey import Survey


def publish(
    out: Path,
    plan: Plan,
    surveys: Sequence[Survey],
    request: Request,
    receipts: Sequence[Receipt],
    reasons: dict[int, str],
) -> None:
    """`reasons` says why each skipped row is bad."""
    sources = [found.source for found in surveys]
    shards = [receipt.shard for receipt in receipts if receipt.shard]
    if not shards:
        raise PatchmillError(f"every patch was bad, the first because {next(iter(reasons.values()))}")
    files = {name: entry for receipt in receipts for name, entry in receipt.files.items()}
    skipped = len(reasons) + sum(len(source.bad_files) for source in sources)
    if skipped:
        with atomic_write(path := out / f"skipped-g{plan.generation:03}.jsonl") as file:
            file.writelines(json.dumps(entry).encode() + b"\n" for entry in _skipped(plan, reasons, sources))
        files[path.name] = FileEntry.of(map_file(path))
        first = next(_skipped(plan, reasons, sources))
        example = f"{first['file']} ({first['reason']})"
        log.warning(f"skipped {skipped:,} bad patches or files, the first in {example}; {path} lists them")
    if any(source.pairs for source in sources):
        files |= write_table(out / f"pairs-g{plan.generation:03}.arrow", _pairs_table(sources, plan.first_source))
    manifest = Manifest(
        encoding=plan.encoding,
        generation=plan.generation,
        ancestors=[],
        next_key=plan.first_key + len(plan.samples),
        skipped=skipped,
        sources=[_source_entry(found, request) for found in surveys],
        shards=shards,
        files=files,
        held_boards=dict(plan.held_boards),
        cut=request.cut,
    )
    if plan.base is not None:
        manifest = _appended(out, plan.base, plan.replaced, manifest)
    write_atomically(out / MANIFEST, manifest.to_bytes())


def _appended(out: Path, base: Corpus, replaced: set[str], new: Manifest) -> Manifest:
    """All that the base corpus keeps, followed by what is new."""
    old = base.manifest
    shards = [shard for shard in old.shards if shard.name not in replaced]
    files = {name: entry for name, entry in old.files.items() if name.split(".")[0] not in replaced}
    for shard in shards:
        if shard.dali_index not in files:  # format version 1
            tar = map_file(out / shard.tar)
            if FileEntry.of(tar) != files[shard.tar]:
                raise base.damage(f"{out / shard.tar} fails its checksum")
            files |= write_file(out / shard.dali_index, index_shard(tar, shard.name, old.encoding).dali)
    return replace(
        new,
        ancestors=[*old.ancestors, old.fingerprint],
        skipped=old.skipped + new.skipped,
        sources=old.sources + new.sources,
        shards=shards + new.shards,
        files=files | new.files,
        cut=new.cut or old.cut,
    )


def _source_entry(found: Survey, request: Request) -> SourceEntry:
    parts = found.source.parts
    return SourceEntry(
        name=found.source.name_of(found.source.path),
        format=found.source.format,
        rows=sum(part.rows for part in parts),
        signature=found.signature,
        options=asdict(request.options),
        resized=request.size is not None,
        patch_type=next((part.patch_type for part in parts if part.patch_type), request.geometry),
        annotated=any(
            part.is_reference or part.angles is not None or (part.global_ids and part.boards) for part in parts
        ),
    )


def _pairs_table(sources: Sequence[Source], first_source: int) -> pa.Table:
    tables = []
    for number, source in enumerate(sources, first_source):
        for name, rows in source.pairs.items():
            numbers, names = pa.repeat(number, len(rows)), pa.repeat(printable(name), len(rows))
            tables.append(pa.table({"source": numbers, "name": names, "a": rows[:, 0], "b": rows[:, 1]}))
    return pa.concat_tables(tables)


def _skipped(plan: Plan, reasons: dict[int, str], sources: Sequence[Source]) -> Iterator[Mapping[str, object]]:
    for source in sources:
        yield from ({"file": source.name_of(file), "reason": reason} for file, reason in source.bad_files)
    for position in sorted(reasons):
        ((number, file, key, (row,)),) = plan.rows.origins(np.array([position]))
        yield {"source": number, "file": file, "key": key, "row": row, "reason": reasons[position]}

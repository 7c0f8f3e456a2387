"""Sources to a corpus: survey, plan, spill, write the shards, and swap the manifest in last."""

import errno
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa

from patchmill.ingest.base import arguments
from patchmill.ingest.base.allocation import usable_cores
from patchmill.ingest.base.arguments import converted
from patchmill.ingest.base.checksums import FileEntry, map_file
from patchmill.ingest.base.durable import atomic_write, sole_writer, write_atomically
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.heap import return_freed_memory
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.base.url import folder_to_change
from patchmill.ingest.build.boards import held_boards
from patchmill.ingest.build.plan import Plan
from patchmill.ingest.build.repeats import RepeatedSourceError, find_repeats
from patchmill.ingest.build.request import Request
from patchmill.ingest.build.shard_writer import Receipt, write_shard, writers_that_fit
from patchmill.ingest.build.spill import Spill
from patchmill.ingest.build.warnings import announce, last_look
from patchmill.ingest.build.workspace import Workspace, remove_unlisted
from patchmill.ingest.corpus.index import index_shard, printable, write_file, write_table
from patchmill.ingest.corpus.manifest import MANIFEST, Manifest, ShardEntry, SourceEntry
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.sources import open_source
from patchmill.ingest.sources.source import ReadOptions, Source
from patchmill.ingest.sources.survey import Survey, survey

AnyPath = str | os.PathLike[str]

MOST_WORKERS = 8
"""By default. More would only wait for the GIL."""
WRITERS = 3
"""Shards written at once. Encoding holds the GIL, so the others only fill one's waits for the disk."""


def ingest(
    sources: AnyPath | Iterable[AnyPath],
    out: AnyPath,
    *,
    split: str | Mapping[str, str] | None = None,
    pixels: str | None = None,
    compress: str | None = None,
    shard_size: int | str = Request.shard_size,
    size: int | str | tuple[int, int] | None = None,
    geometry: str | None = None,
    patches_key: str | None = None,
    labels_key: str | Sequence[str] = (),
    confusers_key: str | None = None,
    axes: str | None = None,
    track_ids: Literal["global", "per-sequence"] | None = None,
    negative_labels: Literal["confusers", "identities"] | None = None,
    equal_labels: str = "same",
    skip_bad: bool = False,
    append: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    val_boards: str | Iterable[str] = (),
    test_boards: str | Iterable[str] = (),
    radii: tuple[float, float] | None = None,
) -> Corpus:
    """Write `sources` into the corpus `out`, carrying on from where the same call was cut off.

    The arguments are the flags of `patchmill ingest`. `split` names one split for all sources, or maps some
    sources, by path or name, to theirs. Bad input raises PatchmillError.
    """
    options = ReadOptions(
        patches_key=patches_key,
        labels_key=converted("labels_key", arguments.names, labels_key) or (),
        confusers_key=confusers_key,
        axes=axes,
        track_ids=track_ids,
        negative_labels=negative_labels,
    )
    shard_bytes = converted("shard_size", arguments.shard_size, shard_size)
    workers = converted("workers", arguments.whole_number, workers)
    request = Request(
        options=options,
        split=converted("split", arguments.splits, split),
        pixels=pixels,
        compress=compress,
        shard_size=Request.shard_size if shard_bytes is None else shard_bytes,
        size=converted("size", arguments.patch_size, size),
        geometry=geometry,
        radii=converted("radii", arguments.radii, radii),
        val_boards=converted("val_boards", arguments.boards, val_boards) or (),
        test_boards=converted("test_boards", arguments.boards, test_boards) or (),
        equal_labels=equal_labels,
        skip_bad=bool(skip_bad),
        append=bool(append),
        overwrite=bool(overwrite),
    )
    folder, opened = folder_to_change(out, "ingest into a folder, and upload that"), []
    for path in [sources] if isinstance(sources, str | os.PathLike) else sources:
        log.info(f"reading the labels of {path}")
        opened.append(open_source(path, options))
    if not opened:
        raise PatchmillError("there are no sources to ingest")
    return build(opened, folder, request, workers)


def build(sources: Sequence[Source], out: Path, request: Request, workers: int | None = None) -> Corpus:
    if workers is not None and workers < 1:
        raise PatchmillError("--workers must be at least 1")
    request.check(sources, out)
    surveys = [survey(source) for source in sources]
    for found in surveys:
        for line in found.report():
            log.info(line)
        for line in found.warnings():
            log.warning(line)
    if request.append:
        Manifest.of_corpus(out)

    existed = out.exists()
    try:
        with sole_writer(out, "ingest"):
            workspace = Workspace(out, request.job(surveys), append=request.append, overwrite=request.overwrite)
            if not workspace.finished:
                _write_generation(surveys, workspace, request, workers or min(usable_cores(), MOST_WORKERS))
            return_freed_memory()
            corpus = Corpus(out)
            if request.overwrite:
                remove_unlisted(out, corpus.manifest)
            workspace.end()
            for doubt in last_look(corpus):
                log.warning(doubt)
            return corpus
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise PatchmillError(
            f"{out}: out of disk space ({error.strerror}). Make room and run the same command: it will carry on"
        ) from error
    finally:
        if not existed and out.is_dir() and not any(out.iterdir()):
            out.rmdir()


def _write_generation(surveys: Sequence[Survey], workspace: Workspace, request: Request, workers: int) -> None:
    out, sources = workspace.out, [found.source for found in surveys]
    base = Corpus(out) if request.append else None
    old = base.manifest if base else None
    held = held_boards(request.held_boards, sources, base)
    planned = partial(
        Plan,
        sources,
        request.encoding(surveys, old),
        split=request.split,
        held_boards=held,
        distinct_labels=request.equal_labels == "distinct",
        shard_size=request.shard_size,
        generation=workspace.generation,
        base=base,
    )
    plan = planned()
    announce(plan, sources, request)

    workspace.begin()

    def spilled(plan: Plan, shards: Sequence[int], noting: bool = False) -> Spill:
        if shards:
            workspace.check_space(_space_needed(plan))
        spill = Spill(workspace.folder, plan, shards, noting=noting)
        return_freed_memory()
        spill.fill(resize=request.size is not None, skip_bad=request.skip_bad, workers=workers)
        return_freed_memory()
        return spill

    spill = None
    if workspace.repeats() is None and (old or len({(n, part.file) for n, _, part in plan.rows.parts}) > 1):
        # Repeats show only once all is read. Unless some are expected, that reading is also the spill's.
        expected = old is not None and _look_familiar(surveys, old)
        spill = _settle_repeats(spilled(plan, range(0 if expected else len(plan.shards)), noting=True), workspace)
    if (repeats := workspace.repeats()) is not None and repeats.any():
        plan = planned(repeats=repeats)
    if old and request.equal_labels == "same":
        log.info(f"{plan.known:,} known identities gain views, so {len(plan.replaced):,} shards are written anew")

    receipts = [Receipt.load(workspace.folder, number, out) for number in range(len(plan.shards))]
    missing = [number for number, receipt in enumerate(receipts) if receipt is None]
    spill = spill or spilled(plan, missing)
    return_freed_memory()
    reasons = spill.reasons
    write = partial(write_shard, out, spill, np.fromiter(reasons, np.int64))
    with (
        Progress("writing", len(receipts), "shards", len(receipts) - len(missing)) as progress,
        closing(ordered_map(write, missing, min(WRITERS, writers_that_fit(plan)))) as written,
    ):
        for number, receipt in zip(missing, written, strict=True):
            receipts[number] = receipt
            progress.advance()

    shards = [receipt.shard for receipt in receipts if receipt and receipt.shard]
    if not shards:
        raise PatchmillError(f"every patch was bad, the first because {next(iter(reasons.values()))}")
    files = {name: entry for receipt in receipts if receipt for name, entry in receipt.files.items()}
    if skipped := len(reasons) + sum(len(source.bad_files) for source in sources):
        listing = out / f"skipped-g{workspace.generation:03}.jsonl"
        files |= _list_skipped(listing, _skipped(plan, reasons, sources), skipped)
    if any(source.pairs for source in sources):
        pairs = _pairs_table(sources, len(old.sources) if old else 0)
        files |= write_table(out / f"pairs-g{workspace.generation:03}.arrow", pairs)
    entries = [_source_entry(found, request) for found in surveys]
    if base is not None:
        kept = [shard for shard in base.manifest.shards if shard.name not in plan.replaced]
        shards = kept + shards
        old_files = base.manifest.files.items()
        files = {name: entry for name, entry in old_files if name.split(".")[0] not in plan.replaced} | files
        for shard in kept:
            if shard.dali_index not in files:
                files |= _add_dali_index(out, base, shard)
    manifest = Manifest(
        encoding=plan.encoding,
        generation=workspace.generation,
        ancestors=[*old.ancestors, old.fingerprint] if old else [],
        next_key=plan.first_key + len(plan.samples),
        skipped=skipped + (old.skipped if old else 0),
        sources=old.sources + entries if old else entries,
        shards=shards,
        files=files,
        held_boards=held,
    )
    write_atomically(out / MANIFEST, manifest.to_bytes())


def _add_dali_index(out: Path, base: Corpus, shard: ShardEntry) -> dict[str, FileEntry]:
    """Brings a shard of format version 1 up to date. Its own files stay as they are, for the runs that use them."""
    tar = map_file(out / shard.tar)
    if FileEntry.of(tar) != base.manifest.files[shard.tar]:
        raise base.damage(f"{out / shard.tar} fails its checksum")
    return write_file(out / shard.dali_index, index_shard(tar, shard.name, base.manifest.encoding).dali)


def _settle_repeats(spill: Spill, workspace: Workspace) -> Spill | None:
    """Returns the spill, if the shards can still be written from it."""
    try:
        repeats = find_repeats(spill.plan, spill.contents)
    except RepeatedSourceError:
        workspace.end()
        raise
    if not (usable := bool(spill.rows) and not repeats.any()):
        spill.clear()
    workspace.keep_repeats(repeats)
    return spill if usable else None


def _space_needed(plan: Plan) -> int:
    """A spill is deleted once its shard is written, so only the shards in hand take room twice."""
    sizes = sorted(shard.size for shard in plan.shards)
    return sum(sizes) + sum(sizes[-WRITERS:]) + 64 * len(plan.rows)


def _look_familiar(surveys: Sequence[Survey], base: Manifest) -> bool:
    """Whether a source is probably one that the corpus holds, or a folder that has grown since."""
    names, signatures = {entry.name for entry in base.sources}, {entry.signature for entry in base.sources}
    folders = {found.source.name_of(found.source.path) for found in surveys if found.source.path.is_dir()}
    return bool(folders & names or signatures & {found.signature for found in surveys})


def _source_entry(found: Survey, request: Request) -> SourceEntry:
    parts = found.source.parts
    return SourceEntry(
        name=found.source.name_of(found.source.path),
        format=found.source.format,
        rows=sum(part.rows for part in parts),
        signature=found.signature,
        options=asdict(request.options),
        resized=request.size is not None,
        patch_type=next((part.patch_type for part in parts if part.patch_type), None),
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


def _list_skipped(path: Path, entries: Iterator[Mapping[str, object]], count: int) -> dict[str, FileEntry]:
    first = next(entries)
    with atomic_write(path) as file:
        file.writelines(json.dumps(entry).encode() + b"\n" for entry in chain([first], entries))
    place = ", ".join(filter(None, [str(first["file"]), str(first.get("key", ""))]))
    row = f", row {first['row']}" if "row" in first else ""
    log.warning(f"skipped {count:,} bad patches or files, such as {place}{row} ({first['reason']}); {path} lists them")
    return {path.name: FileEntry.of(map_file(path))}

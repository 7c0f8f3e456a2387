"""Sources to a corpus: survey, plan, spill, write the shards, and swap the manifest in last."""

import errno
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal, cast

import numpy as np

from patchmill.ingest.base.durable import atomic_write, sole_writer, write_atomically
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import Progress, format_bytes, log
from patchmill.ingest.base.threads import default_workers, ordered_map
from patchmill.ingest.build.boards import held_boards, stored_boards, torn_boards
from patchmill.ingest.build.geometry import Radii
from patchmill.ingest.build.plan import Plan
from patchmill.ingest.build.request import Request, check_each_source_is_new
from patchmill.ingest.build.shard_writer import Receipt, write_file, write_shard
from patchmill.ingest.build.spill import Spill
from patchmill.ingest.build.workspace import Workspace, remove_unlisted
from patchmill.ingest.corpus.index import map_file, table_bytes
from patchmill.ingest.corpus.manifest import MANIFEST, FileEntry, Manifest, SourceEntry
from patchmill.ingest.corpus.pairs import pairs_table
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.remote.url import folder_to_change
from patchmill.ingest.sources import open_source
from patchmill.ingest.sources.folders import composed, some_of
from patchmill.ingest.sources.labels.values import spaced_alike
from patchmill.ingest.sources.source import ReadOptions, Source, board_of
from patchmill.ingest.sources.splits import chosen_split
from patchmill.ingest.sources.survey import Survey, survey

AnyPath = str | os.PathLike[str]


def ingest(
    sources: AnyPath | Iterable[AnyPath],
    out: AnyPath,
    *,
    split: str | Mapping[str, str] | None = None,
    pixels: str | None = None,
    compress: str | None = None,
    shard_size: int = Request.shard_size,
    size: int | tuple[int, int] | None = None,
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
        labels_key=tuple(labels_key.split(",") if isinstance(labels_key, str) else labels_key),
        confusers_key=confusers_key,
        axes=axes,
        track_ids=track_ids,
        negative_labels=negative_labels,
    )
    request = Request(
        options=options,
        split={str(key): name for key, name in split.items()} if isinstance(split, Mapping) else split,
        pixels=pixels,
        compress=compress,
        shard_size=shard_size,
        size=(size, size) if isinstance(size, int) else size and (size[0], size[1]),
        geometry=geometry,
        radii=None if radii is None else cast(Radii, tuple(map(float, radii))),
        val_boards=_boards(val_boards),
        test_boards=_boards(test_boards),
        equal_labels=equal_labels,
        skip_bad=skip_bad,
        append=append,
        overwrite=overwrite,
    )
    folder, opened = folder_to_change(out, "ingest into a folder, and upload that"), []
    for path in [sources] if isinstance(sources, str | os.PathLike) else sources:
        log.info(f"reading the labels of {path}")
        opened.append(open_source(path, options))
    if not opened:
        raise PatchmillError("there are no sources to ingest")
    return build(opened, folder, request, workers)


def _boards(given: str | Iterable[str]) -> tuple[str, ...]:
    names = [name.strip() for name in given.split(",")] if isinstance(given, str) else given
    return tuple(composed(str(name)) for name in names)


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
                _write_generation(surveys, workspace, request, workers or default_workers())
            corpus = Corpus(out)
            if request.overwrite:
                remove_unlisted(out, corpus.manifest)
            workspace.end()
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
    check_each_source_is_new(surveys, old)
    held = held_boards(request.held_boards, sources, base)
    plan = Plan(
        sources,
        request.encoding(surveys, old),
        split=request.split,
        held_boards=held,
        distinct_labels=request.equal_labels == "distinct",
        shard_size=request.shard_size,
        generation=workspace.generation,
        base=base,
    )
    _announce(plan, sources, request)

    workspace.begin()
    receipts = [Receipt.load(workspace.folder, number, out) for number in range(len(plan.shards))]
    missing = [number for number, receipt in enumerate(receipts) if receipt is None]
    writers = workers + 2  # a writer spends much of its time waiting for the disk
    # A spill is deleted once its shard is written, so only the shards in hand take room twice.
    sizes = sorted(shard.size for shard in plan.shards)
    workspace.check_space(sum(sizes) + sum(sizes[-writers:]) + 64 * len(plan.rows))

    spill = Spill(workspace.folder, plan, missing)
    reasons = spill.fill(resize=request.size is not None, skip_bad=request.skip_bad, workers=workers)
    write = partial(write_shard, out, spill, np.fromiter(reasons, np.int64))
    with (
        Progress("writing", len(receipts), "shards", len(receipts) - len(missing)) as progress,
        closing(ordered_map(write, missing, writers)) as written,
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
        pairs = pairs_table(sources, len(old.sources) if old else 0)
        files |= write_file(out / f"pairs-g{workspace.generation:03}.arrow", table_bytes(pairs))
    entries = [_source_entry(found, request) for found in surveys]
    if old is not None:
        shards = [shard for shard in old.shards if shard.name not in plan.replaced] + shards
        files = {name: entry for name, entry in old.files.items() if name.split(".")[0] not in plan.replaced} | files
    manifest = Manifest(
        encoding=plan.encoding,
        generation=workspace.generation,
        ancestors=[*old.ancestors, old.fingerprint] if old else [],
        next_key=plan.first_key + len(plan.identities),
        skipped=skipped + (old.skipped if old else 0),
        sources=old.sources + entries if old else entries,
        shards=shards,
        files=files,
        held_boards=held,
    )
    write_atomically(out / MANIFEST, manifest.to_bytes())


def _announce(plan: Plan, sources: Sequence[Source], request: Request) -> None:
    splits = Counter(identity.split for identity in plan.identities if identity.label is not None)
    size = format_bytes(sum(shard.size for shard in plan.shards))
    log.info(f"identities by split: {', '.join(f'{name} {n:,}' for name, n in splits.items()) or 'none'}; about {size}")
    for name in splits.keys() - {"train", "val", "test"}:
        log.warning(f"the split {name!r} is kept under that name: training draws only from train")
    for _, source, part in plan.rows.parts:
        declared = {part.split} if isinstance(part.split, str) else set(part.split or ())
        if chosen_split(source.path, request.split) == "train" and (held := sorted(declared - {"train"})):
            log.warning(f"{part.file} declares the split {', '.join(held)}, but --split puts it into train")
    if any(part.is_reference for _, _, part in plan.rows.parts) or (plan.base and plan.base.has_references):
        placed = {(board_of(identity.label), identity.split) for identity in plan.identities}
        if torn := some_of(torn_boards(placed | stored_boards(plan.base))):
            log.warning(
                f"the boards {torn} lie in several splits, but a reference serves only its own; see --val-boards"
            )
    if plan.respelled:
        label, spelled = next(iter(plan.respelled.items()))
        log.warning(f"{len(plan.respelled):,} labels join others that read the same, as {label!r} joins {spelled!r}")
    if alike := spaced_alike(plan.labels):
        pairs = some_of([f"{a!r} and {b!r}" for a, b in alike], 3)
        log.warning(f"these labels differ only in their spaces, and are separate identities: {pairs}")
    if len(sources) == 1 and plan.base is None:
        return
    if request.equal_labels == "distinct":
        log.info("equal labels in different sources are distinct identities (--equal-labels same would join them)")
        return
    log.info("equal labels in different sources of a split are one identity (--equal-labels distinct keeps them apart)")
    for source in sources:
        if source.local_labels:
            log.info(f"the labels of {source.path} only count its own identities, so they join no other source's")
    if plan.base is not None:
        log.info(f"{plan.known:,} known identities gain views, so {len(plan.replaced):,} shards are written anew")


def _source_entry(found: Survey, request: Request) -> SourceEntry:
    options, parts = asdict(request.options), found.source.parts
    if options["negative_labels"] is None:  # earlier releases can then compare the corpus with its sources too
        del options["negative_labels"]
    return SourceEntry(
        name=found.source.name_of(found.source.path),
        format=found.source.format,
        rows=sum(part.rows for part in parts),
        signature=found.signature,
        options=options,
        resized=request.size is not None,
        patch_type=next((part.patch_type for part in parts if part.patch_type), None),
        annotated=any(
            part.is_reference or part.angles is not None or (part.global_ids and part.boards) for part in parts
        ),
    )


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

"""Sources to a corpus: survey, plan, spill, write the shards, and swap the manifest in last."""

import errno
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from patchmill.ingest.base import arguments
from patchmill.ingest.base.allocation import return_freed_memory
from patchmill.ingest.base.arguments import converted
from patchmill.ingest.base.durable import sole_writer
from patchmill.ingest.base.errors import PatchmillError, RefusedPatchesError
from patchmill.ingest.base.processes import forked_map
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.threads import default_workers, ordered_map
from patchmill.ingest.base.url import folder_to_change
from patchmill.ingest.build.boards import held_boards
from patchmill.ingest.build.identities import check_copies, check_identities
from patchmill.ingest.build.plan import Plan
from patchmill.ingest.build.publishing import publish
from patchmill.ingest.build.repeats import find_repeats
from patchmill.ingest.build.request import Request
from patchmill.ingest.build.shard_writer import Receipt, write_shard, writers_that_fit
from patchmill.ingest.build.spill import Spill
from patchmill.ingest.build.warnings import announce, last_look
from patchmill.ingest.build.workspace import Workspace, refuse_a_run
from patchmill.ingest.corpus.manifest import Manifest
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.corpus.runs import remove_unlisted
from patchmill.ingest.sources import open_source
from patchmill.ingest.sources.source import ReadOptions, Source
from patchmill.ingest.sources.survey import Survey, survey

AnyPath = str | os.PathLike[str]

MOST_WORKERS = 8
WRITERS = 3
"""Shards written at once. Each has three threads, which gather, encode and write."""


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
    trust_identities: bool = False,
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
        trust_identities=bool(trust_identities),
        skip_bad=bool(skip_bad),
        append=bool(append),
        overwrite=bool(overwrite),
    )
    folder = folder_to_change(out, "ingest into a folder, and upload that")
    opened = []
    for path in [sources] if isinstance(sources, str | os.PathLike) else sources:
        log.info(f"reading the labels of {path}")
        opened.append(open_source(path, options))
    if not opened:
        raise PatchmillError("there are no sources to ingest")
    request.check_paths([source.path for source in opened], folder)
    return build(opened, folder, request, workers)


def build(
    sources: Sequence[Source], out: Path, request: Request, workers: int | None = None, *, may_fork: bool = False
) -> Corpus:
    """Like `ingest`, for sources that are already open. Shards of many small samples are written sooner in forks."""
    if workers is not None and workers < 1:
        raise PatchmillError("--workers must be at least 1")
    refuse_a_run(out)
    request.check_sources(sources)
    surveys = [survey(source) for source in sources]
    for found in surveys:
        for line in found.report():
            log.info(line)
        for line in found.warnings():
            log.warning(line)
    if request.append:
        Manifest.of_corpus(out)  # refuses a wrong path before the lock would create it

    existed = out.exists()
    try:
        with sole_writer(out, "ingest"):
            workspace = Workspace(out, request.job(surveys), append=request.append, overwrite=request.overwrite)
            try:
                if not workspace.finished:
                    _write_generation(surveys, workspace, request, workers or default_workers(MOST_WORKERS), may_fork)
            except RefusedPatchesError:
                workspace.end()
                raise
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


def _write_generation(
    surveys: Sequence[Survey], workspace: Workspace, request: Request, workers: int, may_fork: bool
) -> None:
    out, sources = workspace.out, [found.source for found in surveys]
    base = Corpus(out) if request.append else None
    old = base.manifest if base else None
    planned = partial(
        Plan,
        sources,
        request.encoding(surveys, old),
        split=request.split,
        held_boards=held_boards(request.held_boards, sources, base),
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
    files = {(number, part.file) for number, _, part in plan.rows.parts}
    if workspace.repeats() is None and (old or len(files) > 1):
        # Repeats show only once all is read. Unless some are expected, that reading is also the spill's.
        expected = old is not None and _look_familiar(surveys, old)
        shards = range(0 if expected else len(plan.shards))
        spill = _settle_repeats(spilled(plan, shards, noting=True), workspace, request)
    repeats = workspace.repeats()
    if repeats is not None and repeats.any():
        plan = planned(repeats=repeats)
    if old and request.equal_labels == "same":
        log.info(f"{plan.known:,} known identities gain views, so {len(plan.replaced):,} shards are written anew")

    receipts = {number: Receipt.load(workspace.folder, number, out) for number in range(len(plan.shards))}
    missing = [number for number, receipt in receipts.items() if receipt is None]
    spill = spill or spilled(plan, missing)
    if len(missing) == len(receipts) and not request.trust_identities:
        check_identities(spill)
    return_freed_memory()
    write = partial(write_shard, out, spill, np.fromiter(spill.reasons, np.int64))
    spread = forked_map if may_fork else ordered_map
    with (
        Progress("writing", len(receipts), "shards", len(receipts) - len(missing)) as progress,
        closing(spread(write, missing, min(WRITERS, writers_that_fit(plan)))) as written,
    ):
        for number, receipt in zip(missing, written, strict=True):
            receipts[number] = receipt
            progress.advance()
    publish(out, plan, surveys, request, list(filter(None, receipts.values())), spill.reasons)


def _settle_repeats(spill: Spill, workspace: Workspace, request: Request) -> Spill | None:
    """Find and record the rows to leave out. Returns the spill if the shards can still be written from it."""
    repeats = find_repeats(spill.plan, spill.contents)
    if not request.trust_identities:
        check_copies(spill, repeats)
    usable = bool(spill.rows) and not repeats.any()
    if not usable:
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

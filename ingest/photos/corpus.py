"""Photos to a corpus: find the scenes, stage each one's patches, and hand them to ingest's writer."""

import math
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from patchmill.ingest.base.allocation import return_freed_memory, reuse_freed_memory
from patchmill.ingest.base.durable import sole_writer
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.processes import forked_map
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.text import some_of
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.base.wording import counted
from patchmill.ingest.build.passes import build
from patchmill.ingest.build.request import Request
from patchmill.ingest.build.workspace import already_a_corpus, clear_work, refuse_a_run
from patchmill.ingest.corpus.manifest import MANIFEST, STAGE_FOLDER, Cut
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.photos.holdings import Holdings
from patchmill.ingest.photos.linking import UNUSED
from patchmill.ingest.photos.masks import Masks
from patchmill.ingest.photos.overlays import without_overlays
from patchmill.ingest.photos.scenes.scene import Cutting, Scene
from patchmill.ingest.photos.staging import Job, content_of
from patchmill.ingest.sources.source import Labels, Part, Source
from patchmill.ingest.sources.splits import chosen_split, split_by_path

HELD_SHARE, MOST_HELD = 0.05, 4096
"""Of the identities: how many validate, unless the user says which."""
MOST_HELD_TRACKS = 500


def cut_corpus(
    sources: Sequence[Path],
    out: Path,
    cutting: Cutting,
    request: Request,
    scenes: Iterable[tuple[Path, Scene]],
    masks: Path | None,
    workers: int,
) -> Corpus:
    """`scenes` are those of the sources, each with its source. The same call carries on from where it was cut off."""
    stage = out / STAGE_FOLDER
    if (out / MANIFEST).exists() and not (request.append or request.overwrite or stage.exists()):
        raise already_a_corpus(out)
    refuse_a_run(out)
    request.check_paths(sources, out)
    given = list(scenes)
    found = _jobs(given, Masks(masks, photos_by_name(given)) if masks else None, request)
    kinds = ", ".join(counted(count, kind) for kind, count in Counter(job.scene.kind for job in found).items())
    log.info(f"cutting {cutting.geometry} from {kinds}")
    with closing(ordered_map(content_of, (job.scene for job in found), workers)) as contents:
        for job, content in zip(found, contents, strict=True):
            job.content = content
            _check(job.scene, request.skip_bad)

    reuse_freed_memory()
    resumed = stage.exists()
    with sole_writer(stage, "cut"):
        held = Holdings(Corpus(out) if request.append else None, found)
        staged = list(_staged(held.unseen, cutting, stage, request.skip_bad, workers))
        if blank := [job.board for job in staged if not job.identities and not job.scene.bad]:
            log.warning(f"no keypoint was found twice in {some_of(blank)}")
        try:
            jobs = held.admit([job for job in staged if job.identities])
            jobs = without_overlays(jobs, held.corpus, cutting.geometry, workers)
            if not jobs and not (resumed and held.are_given):
                raise held.nothing_to_add(sources)
        except PatchmillError:
            shutil.rmtree(stage)
            raise
        if jobs:
            held.name_boards(jobs, keep_splits=bool(request.split))
            if not (request.append or request.split or request.val_boards or any(job.split == "val" for job in jobs)):
                training = [job for job in jobs if job.split == "train" and job.board not in request.test_boards]
                (_hold_out_tracks if any(job.spare for job in training) else _hold_out_boards)(training)
            entries = held.entries(jobs, request.held_boards)
            record = Cut(identities=cutting.identities, seed=cutting.seed, detector=cutting.detector, scenes=entries)
            request = replace(request, cut=record)
            del held  # with its patches' index
            return_freed_memory()
            corpus = build(list(_sources(found, jobs, cutting)), out, request, workers, may_fork=workers > 1)
        else:  # this append was cut off after its manifest was in place
            with sole_writer(out, "ingest"):
                clear_work(out)
            corpus = Corpus(out)
        shutil.rmtree(stage)
    return corpus


def _jobs(found: Sequence[tuple[Path, Scene]], masks: Masks | None, request: Request) -> list[Job]:
    """A scene's photos may lie in another source, where they pass for plain ones. So may the masks."""
    posed = {file.parent.resolve() for _, scene in found if scene.truth for file in scene.photos}
    photos = set(masks.photos.values()) if masks else None
    jobs = []
    for source, scene in found:
        scene.trusted, scene.masks = request.trust_identities, masks
        if scene.truth or (scene.path.parent.resolve() not in posed and (photos is None or scene.path in photos)):
            jobs.append(Job(source, scene, _split_of(source, scene, request), scene.board(source)))
    return jobs


def photos_by_name(found: Sequence[tuple[Path, Scene]]) -> dict[str, Path]:
    """A mask may be named by its photo's path from the sources, from its own source, or in its COLMAP model."""
    folders = {source: source.parent if source.is_file() else source for source, _ in found}
    shared = os.path.commonpath(list(map(os.path.abspath, folders.values())))
    names = {name: file for _, scene in found for name, file in scene.own_names().items()}
    for roots in folders, dict.fromkeys(folders, Path(shared)):
        names |= {os.path.relpath(file, roots[source]): file for source, scene in found for file in scene.photos}
    return names


def _split_of(source: Path, scene: Scene, request: Request) -> str:
    """A folder's name may choose a split, but a photo's name does not."""
    folder = scene.path if scene.path.is_dir() else scene.path.parent
    return chosen_split(source, request.split) or split_by_path(source if source.is_dir() else folder, folder)


def _check(scene: Scene, skip_bad: bool) -> None:
    for error in scene.bad.values():
        error.unless_skipping(skip_bad)


def _staged(jobs: Sequence[Job], cutting: Cutting, stage: Path, skip_bad: bool, workers: int) -> Iterator[Job]:
    """Single photos go side by side, and a larger scene has all the workers to itself."""

    def stage_alone(number: int) -> int:
        jobs[number].stage(cutting, stage, 1)
        return number

    scenes = [number for number, job in enumerate(jobs) if len(job.scene.photos) > 1]
    singles = [number for number, job in enumerate(jobs) if len(job.scene.photos) == 1]
    with (
        Progress("cutting", sum(len(job.scene.photos) for job in jobs), "photos") as progress,
        closing(forked_map(stage_alone, singles, workers)) as photos,
    ):
        for number in chain(scenes, photos):
            job = jobs[number].stage(cutting, stage, workers)  # a single photo's file is only read by now
            _check(job.scene, skip_bad)
            job.scene.check(job.labels, job.counts, job.patches, cutting.geometry)
            progress.advance(len(job.scene.photos))
            yield job


def _hold_out_tracks(jobs: Sequence[Job]) -> None:
    """The same share of each scene's, since the model is to learn all of these scenes."""
    share = min(HELD_SHARE, MOST_HELD_TRACKS / sum(job.identities for job in jobs))
    for job in jobs:
        job.held_out = job.spare[: math.ceil(share * job.identities)]
    log.info(f"held out for validation: {sum(len(job.held_out) for job in jobs):,} whole tracks")


def _hold_out_boards(jobs: Sequence[Job]) -> None:
    """Move whole boards to val, by their content alone, and no large or overlapping one where another will do."""
    sizes: Counter[str] = Counter()
    for job in sorted(jobs, key=lambda job: job.content):
        sizes[job.board] += job.identities
    if len(sizes) < 2:
        log.warning("with one photo or scene, validation must share it with training, which flatters it; add another")
        return
    wanted, held = min(MOST_HELD, HELD_SHARE * sizes.total()), Counter[str]()
    overlapping = {job.board for job in jobs if job.overlaps}
    sizes = Counter({board: size for board, size in sizes.items() if board not in overlapping}) or sizes
    for board, size in sizes.items():
        if held.total() < wanted and held.total() + size <= 2 * wanted:
            held[board] = size
    boards = list(held) or [min(sizes, key=sizes.__getitem__)]
    log.info(f"held out for validation: {some_of(boards)} (--val-boards chooses others; --split train holds none out)")
    for job in jobs:
        if job.board in boards:
            job.split = "val"


def _sources(found: Sequence[Job], staged: Sequence[Job], cutting: Cutting) -> Iterator[Source]:
    parts: dict[Path, list[Part]] = {job.source: [] for job in found}
    numbered: Counter[str] = Counter()
    for job in staged:
        board, labels = job.board, job.labels[job.labels != UNUSED].astype(np.int32)
        rows, identities = len(labels), int(job.labels.max()) + 1
        part = Part(
            file=job.scene.path,
            key=job.content,
            rows=rows,
            labels=Labels([(board, numbered[board] + number) for number in range(identities)], labels),
            boards=Labels([board], np.broadcast_to(np.int32(0), rows)),
            shape=job.shape,
            read=job.blocks,
            split=np.where(np.isin(labels, job.held_out), "val", job.split).tolist() if job.held_out else job.split,
            patch_type="log-polar" if cutting.geometry.log_polar else "cartesian",
        )
        parts[job.source].append(part)
        numbered[board] += identities  # two models of one project share a board
    damaged = [job for job in found if job.scene.bad]
    for source, own in parts.items():
        bad = [error for job in damaged if job.source == source for error in job.scene.bad.values()]
        for error in bad:
            log.warning(f"skipped {error}")
        if own:
            listed = [(error.file, error.reason) for error in bad if error.file.is_relative_to(source)]
            yield Source(path=source, format="photos", parts=own, bad_files=listed, local_labels=True)

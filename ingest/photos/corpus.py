"""Photos to a corpus: find the scenes, stage each one's patches, and hand them to ingest's writer."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path

import numpy as np

from patchmill.ingest.base.allocation import return_freed_memory
from patchmill.ingest.base.durable import sole_writer
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.text import some_of
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.base.wording import counted
from patchmill.ingest.build.boards import stored_boards
from patchmill.ingest.build.passes import build
from patchmill.ingest.build.request import Request
from patchmill.ingest.build.workspace import already_a_corpus
from patchmill.ingest.corpus.manifest import MANIFEST, STAGE_FOLDER
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.photos.scenes import scenes_in
from patchmill.ingest.photos.scenes.scene import Scene
from patchmill.ingest.photos.staging import Cutting, Job, content_of
from patchmill.ingest.sources.source import Labels, Part, Source
from patchmill.ingest.sources.splits import chosen_split, split_by_path

HELD_SHARE, MOST_HELD = 0.05, 4096
"""Of the identities: how many validate, unless the user says which."""


def cut_corpus(
    sources: Sequence[Path], out: Path, cutting: Cutting, request: Request, photos: Path | None, workers: int
) -> Corpus:
    """The same call carries on from where it was cut off."""
    stage = out / STAGE_FOLDER
    if (out / MANIFEST).exists() and not (request.append or request.overwrite or stage.exists()):
        raise already_a_corpus(out)
    request.check_paths(sources, out)
    found = [
        Job(source, scene, _split_of(source, scene, request))
        for source in sources
        for scene in scenes_in(source, photos)
    ]
    posed = {file.resolve() for job in found if len(job.scene.photos) > 1 for file in job.scene.photos}
    found = [job for job in found if job.scene.path.resolve() not in posed]
    kinds = ", ".join(counted(count, kind) for kind, count in Counter(job.scene.kind for job in found).items())
    log.info(f"cutting {cutting.geometry} from {kinds}")
    base = Corpus(out) if request.append else None
    jobs = _fresh(found, base, request.skip_bad, workers)
    if base is not None and not request.split:
        _join_boards(jobs, base)
    del base  # with its patches' index

    with sole_writer(stage, "cut"):
        jobs = list(_staged(jobs, cutting, stage, request.skip_bad, workers))
        if blank := [job.board for job in jobs if not len(job.labels) and not job.scene.bad]:
            log.warning(f"no keypoint was found twice in {some_of(blank)}")
        if not (jobs := [job for job in jobs if len(job.labels)]):
            shutil.rmtree(stage)
            raise PatchmillError(f"there are no patches to add from {some_of(list(map(str, sources)))}")
        if not (request.append or request.split or request.val_boards or any(job.split == "val" for job in jobs)):
            _hold_out([job for job in jobs if job.split == "train" and job.board not in request.test_boards])
        return_freed_memory()
        corpus = build(list(_sources(found, jobs, cutting)), out, request, workers)
        shutil.rmtree(stage)
    return corpus


def _split_of(source: Path, scene: Scene, request: Request) -> str:
    """A folder's name may choose a split, but a photo's name does not."""
    folder = scene.path if scene.path.is_dir() else scene.path.parent
    return chosen_split(source, request.split) or split_by_path(source if source.is_dir() else folder, folder)


def _fresh(jobs: Sequence[Job], base: Corpus | None, skip_bad: bool, workers: int) -> list[Job]:
    """Those that neither the corpus nor an earlier job holds. A keypoint cut twice would be two identities."""
    known = set(base.patch_index["key"].unique().to_pylist()) if base else set()
    fresh, copies = [], []
    with closing(ordered_map(content_of, (job.scene for job in jobs), workers)) as contents:
        for job, content in zip(jobs, contents, strict=True):
            job.content = content
            _check(job.scene, skip_bad)
            if content in known:
                copies.append(str(job.scene.path))
            elif len(job.scene.bad) < len(job.scene.photos):
                known.add(content)
                fresh.append(job)
    if copies and not fresh:
        raise PatchmillError("there is nothing new to add: the corpus already holds these photos")
    if copies:
        log.warning(f"left out as copies of other photos, or as already in the corpus: {some_of(copies, 3)}")
    return fresh


def _join_boards(jobs: Sequence[Job], base: Corpus) -> None:
    """A scene that has gained a photo must not go from val to train."""
    splits = dict(sorted((board, split) for board, split in stored_boards(base) if board))
    if joining := [job for job in jobs if job.board in splits and job.split == "train"]:
        boards = some_of([job.board for job in joining])
        log.warning(f"the corpus has other photos by the names {boards}; the new ones join their boards and splits")
    for job in joining:
        job.split = splits[job.board]


def _check(scene: Scene, skip_bad: bool) -> None:
    for error in scene.bad.values():
        error.unless_skipping(skip_bad)


def _staged(jobs: Sequence[Job], cutting: Cutting, stage: Path, skip_bad: bool, workers: int) -> Iterator[Job]:
    """Single photos go side by side, and a larger scene has all the workers to itself."""
    scenes = (job.stage(cutting, stage, workers) for job in jobs if len(job.scene.photos) > 1)
    singles = (job for job in jobs if len(job.scene.photos) == 1)
    with (
        Progress("cutting", sum(len(job.scene.photos) for job in jobs), "photos") as progress,
        closing(ordered_map(lambda job: job.stage(cutting, stage, 1), singles, workers, workers)) as photos,
    ):
        for job in chain(scenes, photos):
            _check(job.scene, skip_bad)
            progress.advance(len(job.scene.photos))
            yield job


def _hold_out(jobs: Sequence[Job]) -> None:
    """Move whole boards to val, by their content alone, and no large one where a small one will do."""
    sizes: Counter[str] = Counter()
    for job in sorted(jobs, key=lambda job: job.content):
        sizes[job.board] += job.identities
    if len(sizes) < 2:
        log.warning("with one photo or scene, validation must share it with training, which flatters it; add another")
        return
    wanted, held = min(MOST_HELD, HELD_SHARE * sizes.total()), Counter[str]()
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
        board, rows = job.board, len(job.labels)
        part = Part(
            file=job.scene.path,
            key=job.content,
            rows=rows,
            labels=Labels([(board, numbered[board] + number) for number in range(job.identities)], job.labels),
            boards=Labels([board], np.broadcast_to(np.int32(0), rows)),
            shape=job.shape,
            read=job.read,
            split=job.split,
            patch_type="log-polar" if cutting.geometry.log_polar else "cartesian",
        )
        parts[job.source].append(part)
        numbered[board] += job.identities  # two models of one project share a board
    damaged = [job for job in found if job.scene.bad]
    for source, own in parts.items():
        bad = [error for job in damaged if job.source == source for error in job.scene.bad.values()]
        for error in bad:
            log.warning(f"skipped {error}")
        if own:
            listed = [(error.file, error.reason) for error in bad if error.file.is_relative_to(source)]
            yield Source(path=source, format="photos", parts=own, bad_files=listed, local_labels=True)

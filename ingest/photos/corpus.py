"""Photos to a corpus: find the scenes, stage each one's patches, and hand them to ingest's writer."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from patchmill.ingest.base.durable import sole_writer
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.heap import return_freed_memory
from patchmill.ingest.base.names import some_of
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.base.wording import counted
from patchmill.ingest.build.boards import stored_boards
from patchmill.ingest.build.passes import build
from patchmill.ingest.build.request import Request
from patchmill.ingest.build.workspace import already_a_corpus
from patchmill.ingest.corpus.manifest import MANIFEST, STAGE_FOLDER
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.photos.reading import BadPhotoError
from patchmill.ingest.photos.scenes import scenes_in
from patchmill.ingest.photos.scenes.scene import Scene
from patchmill.ingest.photos.staging import Cutting, Staged, content_of
from patchmill.ingest.sources.source import Labels, Part, Source
from patchmill.ingest.sources.splits import chosen_split, split_by_path

HELD_SHARE, MOST_HELD = 0.05, 4096
"""Of the identities: how many validate, unless the user says which."""


@dataclass
class _Entry:
    source: Path
    scene: Scene
    split: str
    content: str = ""

    @property
    def board(self) -> str:
        return self.scene.board(self.source)


def cut_corpus(
    sources: Sequence[Path], out: Path, cutting: Cutting, request: Request, photos: Path | None, workers: int
) -> Corpus:
    """The same call carries on from where it was cut off."""
    stage = out / STAGE_FOLDER
    if (out / MANIFEST).exists() and not (request.append or request.overwrite or stage.exists()):
        raise already_a_corpus(out)
    request.check_paths(sources, out)
    entries = [
        _Entry(source, scene, _split_of(source, scene, request))
        for source in sources
        for scene in scenes_in(source, photos)
    ]
    posed = {file.resolve() for entry in entries if len(entry.scene.photos) > 1 for file in entry.scene.photos}
    entries = [entry for entry in entries if entry.scene.path.resolve() not in posed]
    kinds = Counter(entry.scene.kind for entry in entries)
    found = ", ".join(counted(count, kind) for kind, count in kinds.items())
    log.info(f"cutting {cutting.geometry} from {found}")
    base = Corpus(out) if request.append else None
    fresh = _fresh(entries, base, request.skip_bad, workers)
    if base is not None and not request.split:
        _join_boards(fresh, base)
    del base  # with its patches' index

    with sole_writer(stage, "cut"):
        staged = list(_staged(fresh, cutting, stage, request.skip_bad, workers))
        if blank := [entry.board for entry, cuts in staged if not len(cuts.labels) and not entry.scene.bad]:
            log.warning(f"no keypoint was found twice in {some_of(blank)}")
        staged = [(entry, cuts) for entry, cuts in staged if len(cuts.labels)]
        if not staged:
            shutil.rmtree(stage)
            what = "new patches" if request.append else "patches"
            raise PatchmillError(f"there are no {what} to cut in {some_of(list(map(str, sources)))}")
        if not (request.append or request.split or request.val_boards or any(e.split == "val" for e, _ in staged)):
            _hold_out([(e, cuts) for e, cuts in staged if e.split == "train" and e.board not in request.test_boards])
        return_freed_memory()
        corpus = build(list(_sources(entries, staged, cutting)), out, request, workers)
        shutil.rmtree(stage)
    return corpus


def _split_of(source: Path, scene: Scene, request: Request) -> str:
    """A folder's name may choose a split, but a photo's name does not."""
    folder = scene.path if scene.path.is_dir() else scene.path.parent
    return chosen_split(source, request.split) or split_by_path(source if source.is_dir() else folder, folder)


def _fresh(entries: Sequence[_Entry], base: Corpus | None, skip_bad: bool, workers: int) -> list[_Entry]:
    """The entries that neither the corpus nor an earlier entry holds. A keypoint cut twice would be two identities."""
    known = set(base.patch_index["key"].unique().to_pylist()) if base else set()
    fresh: dict[str, _Entry] = {}
    stored, copies = 0, []
    with closing(ordered_map(content_of, (entry.scene for entry in entries), workers)) as contents:
        for entry, content in zip(entries, contents, strict=True):
            entry.content = content
            _check(entry.scene, skip_bad)
            if len(entry.scene.bad) == len(entry.scene.photos):
                continue
            if entry.content in known:
                stored += 1
            elif (first := fresh.setdefault(entry.content, entry)) is not entry:
                copies.append(f"{entry.scene.path} (as {first.scene.path})")
    if stored and not fresh:
        raise PatchmillError("there is nothing new to add: the corpus already holds these photos")
    if stored:
        log.info(f"the corpus already holds {stored:,} of them")
    if copies:
        log.warning(f"left out as copies: {some_of(copies, 3)}")
    return list(fresh.values())


def _join_boards(entries: Sequence[_Entry], base: Corpus) -> None:
    """A scene that has gained a photo must not go from val to train."""
    splits = dict(sorted((board, split) for board, split in stored_boards(base) if board))
    if joining := [entry for entry in entries if entry.board in splits and entry.split == "train"]:
        boards = some_of([entry.board for entry in joining])
        log.warning(
            f"the corpus has other photos by the names {boards}; the new ones join those boards, in their splits"
        )
    for entry in joining:
        entry.split = splits[entry.board]


def _check(scene: Scene, skip_bad: bool) -> None:
    for error in scene.bad.values():
        error.unless_skipping(skip_bad)


def _staged(
    entries: Sequence[_Entry], cutting: Cutting, stage: Path, skip_bad: bool, workers: int
) -> Iterator[tuple[_Entry, Staged]]:
    """Single photos go side by side, and a larger scene has all the workers to itself."""

    def work(entry: _Entry) -> Staged:
        return Staged.of(entry.scene, entry.content, cutting, stage, workers if len(entry.scene.photos) > 1 else 1)

    with Progress("cutting", sum(len(entry.scene.photos) for entry in entries), "photos") as progress:
        for single in False, True:
            some = [entry for entry in entries if (len(entry.scene.photos) == 1) == single]
            threads, ahead = (workers, workers) if single else (1, 0)
            with closing(ordered_map(work, some, threads, ahead)) as results:
                for entry, staged in zip(some, results, strict=True):
                    _check(entry.scene, skip_bad)
                    progress.advance(len(entry.scene.photos))
                    yield entry, staged


def _hold_out(staged: Sequence[tuple[_Entry, Staged]]) -> None:
    """Move whole boards to val, by their content alone, and no large one where a small one will do."""
    sizes: Counter[str] = Counter()
    for entry, cuts in sorted(staged, key=lambda both: both[0].content):
        sizes[entry.board] += int(cuts.labels.max()) + 1
    if len(sizes) < 2:
        log.warning("with one photo or scene, validation must share it with training, which flatters it; add another")
        return
    wanted, held = min(MOST_HELD, HELD_SHARE * sizes.total()), Counter[str]()
    for board, size in sizes.items():
        if held.total() < wanted and held.total() + size <= 2 * wanted:
            held[board] = size
    boards = list(held) or [min(sizes, key=sizes.__getitem__)]
    log.info(f"held out for validation: {some_of(boards)} (--val-boards chooses others, and --split train none)")
    for entry, _ in staged:
        if entry.board in boards:
            entry.split = "val"


def _sources(entries: Sequence[_Entry], staged: Sequence[tuple[_Entry, Staged]], cutting: Cutting) -> Iterator[Source]:
    parts: dict[Path, list[Part]] = {}
    numbered: Counter[str] = Counter()
    for entry, cuts in staged:
        board, rows, identities = entry.board, len(cuts.labels), int(cuts.labels.max()) + 1
        part = Part(
            file=entry.scene.path,
            key=entry.content,
            rows=rows,
            labels=Labels([(board, numbered[board] + number) for number in range(identities)], cuts.labels),
            boards=Labels([board], np.broadcast_to(np.int32(0), rows)),
            shape=cuts.shape,
            read=cuts.read,
            split=entry.split,
            patch_type="log-polar" if cutting.geometry.log_polar else "cartesian",
        )
        parts.setdefault(entry.source, []).append(part)
        numbered[board] += identities  # two models of one project share a board
    errors: dict[Path, list[BadPhotoError]] = {}
    for entry in entries:
        errors.setdefault(entry.source, []).extend(entry.scene.bad.values())
    for source, bad in errors.items():
        for error in bad:
            log.warning(f"skipped {error}")
        if source in parts:
            listed = [(error.file, error.reason) for error in bad if error.file.is_relative_to(source)]
            yield Source(path=source, format="photos", parts=parts[source], bad_files=listed, local_labels=True)

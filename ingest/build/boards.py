"""Boards that are held out of training whole: their references, their views and their confusers."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.labels import CONFUSER, Label, board_of
from patchmill.ingest.base.progress import log
from patchmill.ingest.base.text import some_of
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.sources.source import Labels, Part, Source


def held_boards(asked: Mapping[str, str], sources: Sequence[Source], base: Corpus | None) -> dict[str, str]:
    """The split of each board that is held out, by the flags or by the corpus that is appended to."""
    held = dict(base.manifest.held_boards) if base else {}
    if not asked:
        return held
    stored = stored_boards(base)
    known = {board for board, _ in stored} | {board for s in sources for part in s.parts for board in boards_in(part)}
    for board, split in asked.items():
        if board not in known:
            boards = (
                some_of(sorted(filter(None, known)), 100) or "none; a board is the first field of a composite label"
            )
            raise PatchmillError(f"--{split}-boards names {board!r}, but the boards are {boards}")
        if others := sorted(other for name, other in stored if name == board and other != split):
            raise PatchmillError(
                f"--{split}-boards names {board}, which the corpus already holds in {others[0]}; an append cannot "
                "move it, so ingest all the sources again with --overwrite"
            )
    return dict(sorted((held | dict(asked)).items()))


def boards_in(part: Part) -> set[str | None]:
    of_labels = map(board_of, part.labels.values if part.labels else ())
    return {*of_labels, *map(str, part.boards.values if part.boards else ())}


def stored_boards(base: Corpus | None) -> set[tuple[str | None, str]]:
    return set(zip(*(base.index[name].to_pylist() for name in ("board", "split")), strict=True)) if base else set()


def held_splits(source: Source, held: Mapping[str, str], tracks: Mapping[Label, Label]) -> list[Labels | None]:
    """For each part, the split of every row that lies on a held board; the other rows are coded CONFUSER.

    A confuser that names no board goes with the labelled rows of its file, if those all go to one split. `tracks` is
    from `track_spellings`.
    """
    if not held:
        return [None] * len(source.parts)
    splits = sorted(set(held.values()))
    code_of: dict[str | None, int] = {board: splits.index(split) for board, split in held.items()}
    found = [
        Labels(splits, _codes(part, code_of, {} if source.local_labels or not part.global_ids else tracks))
        for part in source.parts
    ]
    of_files: defaultdict[Path, set[int]] = defaultdict(set)
    for part, rows in zip(source.parts, found, strict=True):
        if part.labels is not None:
            of_files[part.file].update(np.unique(rows.codes[part.labels.codes != CONFUSER]).tolist())
    left = 0
    for part, rows in zip(source.parts, found, strict=True):
        if part.labels is not None:
            loose = (part.labels.codes == CONFUSER) & (part.boards is None or part.boards.codes == CONFUSER)
            if len(codes := of_files[part.file]) == 1:
                rows.codes[loose] = min(codes)
            elif codes:
                left += max(0, int(loose.sum()) - part.labels.missing)
    if left:
        log.warning(f"{source.path}: {left:,} confusers name no board and lie among several, so they keep their split")
    return list(found)


def _codes(part: Part, code_of: Mapping[str | None, int], tracks: Mapping[Label, Label]) -> NDArray[np.int32]:
    def by_row(labels: Labels, boards: Iterator[str | None]) -> NDArray[np.int32]:
        return np.array([*(code_of.get(board, CONFUSER) for board in boards), CONFUSER], np.int32)[labels.codes]

    labels = part.labels or Labels.confusers(part.rows)
    codes = by_row(labels, (board_of(tracks.get(label, label)) for label in labels.values))
    if part.boards is None:
        return codes
    return np.where(part.boards.codes == CONFUSER, codes, by_row(part.boards, map(str, part.boards.values)))

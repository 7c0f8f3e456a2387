"""One identity for each global track id, though only some `.tracks` files name its board."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from patchmill.ingest.base.labels import Label, board_of, last_field
from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.manifest import SourceEntry
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.sources.source import Source


def track_spellings(sources: Sequence[Source], base: Corpus | None) -> dict[Label, Label]:
    """The labels that stand for another: an id for its (board, id), or the reverse where the corpus has the bare id."""
    new = {
        label
        for source in sources
        if not source.local_labels
        for part in source.parts
        if part.global_ids and part.labels
        for label in part.labels.values
    }
    held, confined = _held_tracks(base) if base and new else (set(), set())
    if apart := confined & set(map(last_field, new)):
        log.warning(
            f"{len(apart):,} track ids recur in the corpus, which holds them as one file's own, so they are kept "
            "apart; if they are the same blobs, ingest all the files again with --overwrite"
        )
    with_board: defaultdict[Label, list[Label]] = defaultdict(list)
    for label in new | held:
        if board_of(label) is not None:
            with_board[last_field(label)].append(label)
    if shared := sorted((track for track, labels in with_board.items() if len(labels) > 1), key=str):
        boards = " and ".join(sorted(str(board_of(label)) for label in with_board[shared[0]])[:2])
        log.warning(
            f"{len(shared):,} track ids occur on several boards, as {shared[0]} on {boards}; they are kept apart"
        )

    spellings: dict[Label, Label] = {}
    for label in new - held:
        if (track := last_field(label)) in held:
            spellings[label] = track
        elif label == track and len(with_board[track]) == 1:
            spellings[label] = with_board[track][0]
    return spellings


def _held_tracks(corpus: Corpus) -> tuple[set[Label], set[Label]]:
    """The labels that came from `.tracks` files: those that hold across sources, and those that do not."""
    identities = corpus.identities()
    from_tracks = np.array([_is_tracks(entry) for entry in corpus.manifest.sources])
    first_sources = corpus.patch_index["source"].take(corpus.first_patch[identities]).to_numpy()
    scopes = corpus.index["scope"].to_pylist()
    found: tuple[set[Label], set[Label]] = set(), set()
    for sample in identities[from_tracks[first_sources]].tolist():
        if (label := corpus.label(sample)) is not None:
            found[scopes[sample] is not None].add(label)
    return found


def _is_tracks(entry: SourceEntry) -> bool:
    return entry.format.removeprefix("folder of ") == "HDF5 tracks" and not entry.options["labels_key"]

"""What `inspect` says of boards, references and viewing angles."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.wording import Report, counted, first_few, table, written
from patchmill.ingest.build.boards import stored_boards
from patchmill.ingest.corpus.reading import Corpus

BAND_DEGREES = 10
NAMED_BOARDS = 12


def angle_bands(angles: NDArray[np.float32]) -> dict[str, int]:
    """How many of the known angles lie in each band of degrees."""
    edges = np.radians(np.arange(BAND_DEGREES, 90, BAND_DEGREES)).astype(np.float32)
    counts = np.bincount(np.searchsorted(edges, angles[~np.isnan(angles)], "right")).tolist()
    return {f"{BAND_DEGREES * band}-{BAND_DEGREES * (band + 1)}": count for band, count in enumerate(counts) if count}


def annotations_report(corpus: Corpus) -> Report:
    boards = defaultdict(list)
    for board, split in sorted(pair for pair in stored_boards(corpus) if pair[0] is not None):
        boards[split].append(board)
    return {
        "boards": {split: boards[split] for split in corpus.splits if split in boards},
        "held_boards": corpus.manifest.held_boards,
        "references": sum(shard.references for shard in corpus.manifest.shards),
        "references_by_split": {split: _references(corpus, split) for split in corpus.splits if corpus.has_references},
        "angles": angle_bands(np.asarray(corpus.patch_index["angle"])) if corpus.has_angles else {},
    }


def _references(corpus: Corpus, split: str) -> dict[str, int]:
    identities = corpus.identities(split)
    references = np.add.reduceat(np.asarray(corpus.patch_index["reference"].fill_null(False)), corpus.first_patch)
    references = references[identities]
    return {
        "references": int(references.sum()),
        "identities_without": int(np.count_nonzero(references == 0)),
        "identities_with_nothing_else": int(np.count_nonzero(references == corpus.views[identities])),
    }


def board_lines(boards: dict[str, list[str]]) -> list[str]:
    return [
        f"{split}: {counted(len(names), 'board')}: {first_few(list(map(written, names[:NAMED_BOARDS])), len(names))}"
        for split, names in boards.items()
    ]


def reference_lines(by_split: dict[str, dict[str, int]]) -> list[str]:
    rows: list[list[str | int]] = [[split, *counts.values()] for split, counts in by_split.items()]
    return table([["split", "references", "identities without one", "with nothing else"], *rows]) if rows else []


def angle_lines(report: Report) -> list[str]:
    if not (bands := report["angles"]):
        return []
    if unknown := report["patches"] - report["references"] - sum(bands.values()):
        bands = bands | {"unknown": unknown}
    return table([("degrees", "patches"), *bands.items()])

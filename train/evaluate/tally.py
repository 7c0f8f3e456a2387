"""One pass over all pairs, which leaves only counts behind."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from patchmill.ingest.base.progress import Progress
from patchmill.ingest.corpus.reading import Indices
from patchmill.train.evaluate.gallery import NO_PAIR, TILES, pieces
from patchmill.train.evaluate.pairs import Pairs

POOLS = 4096
"""Identities are dealt into at most this many pools, which are counted and resampled in their place."""


@dataclass(frozen=True)
class Tally:
    levels: Indices
    """Similarities, ascending from NO_PAIR + 1, which every pair reaches."""
    matching: Indices
    """(pools, levels): how many matching pairs reach a level. Each pair counts twice."""
    non_matching: Indices
    """The same, for pairs of two identities."""
    confusing: Indices
    """The same, for pairs of a labelled patch and a confuser."""
    precision: NDArray[np.float64]
    """Each row's average precision; 0 for an identity's only view."""
    nearest_right: NDArray[np.int32]
    """Each labelled column's highest similarity to a matching row."""
    nearest_wrong: NDArray[np.int32]
    """Each column's highest similarity to a wrong patch. For a confuser, that is any row."""


def tally(pairs: Pairs, levels: Indices, progress: Progress | None = None, wrong_pairs: bool = True) -> Tally:
    """Without `wrong_pairs`, only matching ones are compared, which is quick."""
    levels, rows, columns = np.union1d(levels, NO_PAIR + 1), pairs.rows, pairs.columns
    device, known = rows.device, columns.labelled
    shared, pools = (torch.from_numpy(values).to(device, torch.int32) for values in (levels, rows.identity % POOLS))
    counts = torch.zeros(3, min(POOLS, len(rows.views)), len(levels), dtype=torch.int64, device=device)
    precision = torch.zeros(rows.labelled, dtype=torch.float64, device=device)
    right, wrong = (torch.full((n,), NO_PAIR, dtype=torch.int32, device=device) for n in (known, len(columns)))

    for strip in pairs.strips:
        queries, (span, block) = rows.vectors(strip), pairs.matching(strip)
        right[span] = torch.maximum(right[span], block.amax(0))
        views, marks = int(pairs.partners[strip].max()), shared.repeat(len(block), 1)
        own = sorted_rows(block)[:, block.shape[1] - views :].contiguous()
        counts[0].index_add_(0, pools[strip], reaching(own, marks))
        # The wrong patches that reach a patch's own similarities are those ranked before these views.
        wrong_before, width = torch.zeros_like(own, dtype=torch.int64), max(TILES[device.type][1], views)
        for tile in (*pieces(0, known, width), *pieces(known, len(columns), width)) if wrong_pairs else ():
            similarity = columns.similarities(queries, tile)
            if tile.start < span.stop and span.start < tile.stop:
                similarity.masked_fill_(pairs.same_identity(strip, tile), NO_PAIR)
            wrong[tile] = torch.maximum(wrong[tile], similarity.amax(0))
            similarity = sorted_rows(similarity)
            if pairs.ends == 2:  # a row is also a column, and meets the confusers only here
                wrong[strip] = torch.maximum(wrong[strip], similarity[:, -1])
            counts[1 if tile.start < known else 2].index_add_(0, pools[strip], reaching(similarity, marks))
            wrong_before += reaching(similarity, own)
        real, found = own != NO_PAIR, torch.arange(views, 0, -1, dtype=torch.float64, device=device)
        precision[strip] = (real * found / (found + wrong_before)).sum(1) / real.sum(1).clamp(min=1)
        if progress is not None:
            progress.advance(len(own) * len(columns))
    matching, non_matching, confusing = counts.cpu().numpy() * (2 // pairs.ends)
    return Tally(levels, matching, non_matching, confusing, *(t.cpu().numpy() for t in (precision, right, wrong)))


def sorted_rows(rows: Tensor) -> Tensor:
    if rows.is_cuda:
        return rows.sort().values
    rows.numpy().sort()  # NumPy's sort is vectorised, and many times as fast as torch's
    return rows


def reaching(ascending: Tensor, marks: Tensor) -> Tensor:
    """How many values of each row are at least each of that row's marks."""
    return ascending.shape[1] - torch.searchsorted(ascending, marks)

"""One pass over all of a gallery's pairs, which leaves only counts behind."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from patchmill.ingest.base.progress import Progress
from patchmill.ingest.corpus.reading import Indices
from patchmill.train.evaluate.gallery import NO_PAIR, TILES, Gallery, pieces

POOLS = 4096
"""Identities are dealt into at most this many pools, which are counted and resampled in their place."""


@dataclass(frozen=True)
class Tally:
    levels: Indices
    """Similarities, ascending from NO_PAIR + 1, which every pair reaches."""
    matching: Indices
    """(pools, levels): how many matching pairs reach a level. A pair is counted from each of its ends."""
    non_matching: Indices
    """The same, for pairs of two identities."""
    confusing: Indices
    """The same, for pairs of a labelled patch and a confuser."""
    precision: NDArray[np.float64]
    """Each labelled patch's average precision; 0 for an identity's only view."""
    nearest_right: NDArray[np.int32]
    """Each labelled patch's highest similarity to another view of its identity."""
    nearest_wrong: NDArray[np.int32]
    """Each patch's highest similarity to a wrong one. For a confuser, that is any labelled patch."""


def tally(gallery: Gallery, levels: Indices, progress: Progress | None = None, wrong_pairs: bool = True) -> Tally:
    """Without `wrong_pairs`, only matching ones are compared, which is quick."""
    levels = np.union1d(levels, NO_PAIR + 1)
    device, known = gallery.device, gallery.labelled
    shared, identity = torch.from_numpy(levels).to(device, torch.int32), torch.from_numpy(gallery.identity).to(device)
    counts = torch.zeros(3, min(POOLS, len(gallery.views)), len(levels), dtype=torch.int64, device=device)
    precision = torch.zeros(known, dtype=torch.float64, device=device)
    right, wrong = (torch.full((n,), NO_PAIR, dtype=torch.int32, device=device) for n in (known, len(gallery)))

    for strip in gallery.strips():
        queries, span, own = gallery.vectors(strip), gallery.span(strip), sorted_rows(gallery.matching(strip))
        marks, pools = shared.repeat(len(own), 1), identity[strip] % POOLS
        counts[0].index_add_(0, pools, reaching(own, marks))
        # The wrong patches that reach a patch's own similarities are those ranked before these views.
        wrong_before, width = torch.zeros_like(own, dtype=torch.int64), max(TILES[device.type][1], own.shape[1])
        skipped = span if span.stop - span.start == own.shape[1] else slice(0, 0)  # the one identity of the strip
        stretches = (0, skipped.start), (skipped.stop, known), (known, len(gallery))
        tiles = [tile for start, stop in stretches for tile in pieces(start, stop, width)]
        for tile in tiles if wrong_pairs else ():
            similarity, confusers = gallery.across(queries, tile), tile.start >= known
            if confusers:
                wrong[tile] = torch.maximum(wrong[tile], similarity.amax(0))
            elif tile.start < span.stop and span.start < tile.stop:
                similarity.masked_fill_(identity[strip, None] == identity[tile], NO_PAIR)
            similarity = sorted_rows(similarity)
            counts[2 if confusers else 1].index_add_(0, pools, reaching(similarity, marks))
            wrong_before += reaching(similarity, own)
            wrong[strip] = torch.maximum(wrong[strip], similarity[:, -1])
        if progress is not None:
            progress.advance(len(own) * len(gallery))
        precision[strip] = _average_precision(own != NO_PAIR, wrong_before)
        right[strip] = own[:, -1]
    matching, non_matching, confusing = counts.cpu().numpy()
    return Tally(levels, matching, non_matching, confusing, *(t.cpu().numpy() for t in (precision, right, wrong)))


def sorted_rows(rows: Tensor) -> Tensor:
    if rows.is_cuda:
        return rows.sort().values
    rows.numpy().sort()  # NumPy's sort is vectorised, and many times as fast as torch's
    return rows


def reaching(ascending: Tensor, marks: Tensor) -> Tensor:
    """How many values of each row are at least each of that row's marks."""
    return ascending.shape[1] - torch.searchsorted(ascending, marks)


def _average_precision(real: Tensor, wrong_before: Tensor) -> Tensor:
    """A column for each view to be found, the most similar last."""
    found = torch.arange(real.shape[1], 0, -1, dtype=torch.float64, device=real.device)
    return (real * found / (found + wrong_before)).sum(1) / real.sum(1).clamp(min=1)

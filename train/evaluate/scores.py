"""The scores of a set of pairs, with bootstrap intervals over their identities."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.progress import Progress
from patchmill.ingest.corpus.reading import Indices
from patchmill.pipeline.sampling import chance
from patchmill.train.evaluate.gallery import NO_PAIR, ONE, Gallery
from patchmill.train.evaluate.pairs import Pairs, rank_of
from patchmill.train.evaluate.tally import POOLS, Tally, tally

RECALL = 0.95
RESAMPLES = 1000

Floats = NDArray[np.float64]
Estimates = dict[str, Floats]
"""Each score's value, and then its resamples. They are seeded, so that two models' on the same patches are paired."""


def interval(estimate: Floats) -> list[float]:
    low, high = np.nanquantile(estimate, [0.025, 0.975])
    return [float(min(low, estimate[0])), float(max(high, estimate[0]))]


def estimate_scores(
    gallery: Gallery, boards: dict[str, Indices], threshold: float | None = None
) -> tuple[Estimates, dict[str, Estimates]]:
    """The scores of all the gallery, and of each board, which is given as its patches."""
    pairs = Pairs(gallery)
    with Progress("comparing", len(pairs), "pairs") as progress:
        counts = tally(pairs, levels_of(pairs, threshold), progress)
    whole = rates(counts, threshold) | retrieval(pairs, counts)
    by_board = {}
    with Progress("scoring boards", len(boards), "boards") as progress:
        for name, patches in boards.items():
            board = Pairs(gallery.only(patches))
            by_board[name] = retrieval(board, counts, patches) if board.matching_pairs else {}
            if board.matching_pairs and len(board.rows.views) > 1:
                own = whole if len(patches) == gallery.labelled else rates(tally(board, levels_of(board)))
                by_board[name] |= {score: own[score] for score in ("fpr95", "threshold")}
            progress.advance()
    return whole, by_board


def reference_scores(pairs: Pairs, threshold: float | None) -> Estimates:
    if not pairs.matching_pairs or len(pairs.rows.views) < 2:
        return {}
    with Progress("comparing with references", len(pairs), "pairs") as progress:
        counts = tally(pairs, levels_of(pairs, threshold), progress)
    return rates(counts, threshold) | retrieval(pairs, counts)


def levels_of(pairs: Pairs, threshold: float | None = None) -> Indices:
    """The threshold of 95% recall, those that a resample may have, out to 4 standard errors, and a user's own."""
    each = np.bincount(pairs.rows.identity, pairs.partners)
    error = math.sqrt(RECALL * (1 - RECALL) * (each**2).sum()) / each.sum()  # if each identity's pairs fail as one
    steps = np.linspace(-2, 2, 65)
    levels = pairs.thresholds(RECALL + error * steps * abs(steps))
    return levels if threshold is None else np.append(levels, math.ceil(threshold * ONE))


def rates(counts: Tally, threshold: float | None = None, resamples: int = RESAMPLES) -> Estimates:
    """The rates at the threshold of 95% recall, and at a user's own `threshold`."""
    weights, nearest = _weights(len(counts.matching), resamples), counts.nearest_wrong[len(counts.nearest_right) :]

    def share(reaching: NDArray[Any], level: Indices, weights: Floats = weights) -> Floats:
        sums = weights @ reaching
        return _ratio(sums[np.arange(len(sums)), level], sums[:, 0])

    def false_rates(level: Indices, *names: str) -> Estimates:
        # The tally knows one end of each pair. Resampling the other end too scales the rate by as much again.
        once, never = share(counts.non_matching, level), share(counts.non_matching, level, np.ones_like(weights))
        found = [np.where(never > 0, once * _ratio(once, never), 0).clip(max=1)]
        if len(nearest):
            accepted = np.column_stack([_pooled(nearest >= similarity) for similarity in counts.levels])
            found += [share(accepted, level, _weights(len(accepted), resamples, "confusers"))]
            found += [share(counts.confusing, level)]
        return dict(zip(names, found, strict=False))

    # Each resample finds its own threshold, which is where most of the scores' uncertainty comes from.
    matching = weights @ counts.matching
    level = np.maximum((matching >= 2 * rank_of(RECALL, matching[:, :1] / 2)).sum(1) - 1, 1)
    level = np.where(matching[:, 0] > 0, level, level[0])
    estimates = false_rates(level, "fpr95", "confusers_accepted", "confuser_fpr95")
    estimates["threshold"] = (counts.levels[level] / ONE).clip(-1, 1)
    if threshold is not None:
        level = np.full(len(weights), np.searchsorted(counts.levels, math.ceil(threshold * ONE)))
        estimates["recall_at_threshold"] = share(counts.matching, level)
        estimates |= false_rates(level, "false_accepts_at_threshold", "confusers_accepted_at_threshold")
    return estimates


def retrieval(pairs: Pairs, counts: Tally, patches: Indices | None = None, resamples: int = RESAMPLES) -> Estimates:
    """The queries are the columns of `pairs`, which may be just these `patches` of the tally."""
    patches = np.arange(pairs.columns.labelled) if patches is None else patches
    asked = counts.nearest_right[patches] != NO_PAIR

    def resampled(values: NDArray[Any]) -> Floats:
        sums = _pooled(np.bincount(pairs.identity[asked], values[asked], len(pairs.rows.views)))
        return _weights(len(sums), resamples) @ sums

    hits = counts.nearest_right[patches] > counts.nearest_wrong[patches]  # a tie is a miss
    totals: dict[str, NDArray[Any]] = {"top1": hits}
    if pairs.ends == 2:
        totals["map"] = counts.precision[patches]
    return {name: _ratio(resampled(values), resampled(asked)) for name, values in totals.items()}


def _pooled(values: NDArray[Any]) -> Floats:
    return np.bincount(np.arange(len(values)) % POOLS, values).astype(np.float64)


@lru_cache(maxsize=2)
def _weights(count: int, resamples: int, what: str = "identities") -> Floats:
    """How often each resample holds each of `count` things. The first row is the sample itself."""
    draws = (chance.bits(chance.key("bootstrap", what), resamples * count) % np.uint64(count)).astype(np.int64)
    held = np.bincount(draws + np.arange(resamples).repeat(count) * count, minlength=len(draws))
    return np.vstack([np.ones(count), held.reshape(resamples, count)])


def _ratio(above: Floats, below: Floats) -> Floats:
    ratio: Floats = np.divide(above, below, out=np.full_like(above, np.nan), where=below > 0)
    return ratio

"""The scores of a set of pairs, with bootstrap intervals over their identities."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.progress import Progress
from patchmill.ingest.corpus.reading import Indices
from patchmill.pipeline.sampling import chance
from patchmill.train.evaluate.gallery import NO_PAIR, ONE, Gallery, rank_of
from patchmill.train.evaluate.references import ReferencePairs
from patchmill.train.evaluate.tally import POOLS, Tally, tally

RECALL = 0.95
RESAMPLES = 1000

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Estimate:
    """A score and its 95% interval."""

    value: float
    low: float
    high: float
    resamples: Floats = field(compare=False, repr=False)
    """They are seeded, so that two models' on the same patches are paired."""

    def __sub__(self, other: "Estimate") -> "Estimate":
        return _estimate(self.resamples - other.resamples)


Estimates = dict[str, Estimate]
Pairs = Gallery | ReferencePairs


def estimate_scores(
    gallery: Gallery, boards: Mapping[str, Indices], threshold: float | None = None
) -> tuple[Estimates, dict[str, Estimates]]:
    """The scores of all the gallery, and of each board, which is given as its patches."""
    with Progress("comparing", gallery.labelled * len(gallery), "pairs") as progress:
        counts = _tally(gallery, threshold, progress)
    whole = _over_pairs(counts, threshold) | _retrieval(gallery, counts, np.arange(gallery.labelled))
    by_board = {}
    with Progress("scoring boards", len(boards), "boards") as progress:
        for name, patches in boards.items():
            board, estimates = gallery.only(patches), {}
            if board.matching_pairs and len(board.views) > 1:
                own = whole if len(patches) == gallery.labelled else _over_pairs(_tally(board))
                estimates = {score: own[score] for score in ("fpr95", "threshold")}
            by_board[name] = estimates | (_retrieval(board, counts, patches) if board.matching_pairs else {})
            progress.advance()
    return whole, by_board


def reference_scores(
    pairs: ReferencePairs, threshold: float | None = None, progress: Progress | None = None
) -> Estimates:
    if not pairs.pairs_by_identity.any() or len(pairs.references.views) < 2:
        return {}
    counts = _tally(pairs, threshold, progress)
    return _over_pairs(counts, threshold) | _retrieval(pairs, counts, np.arange(pairs.images.labelled))


def quick_scores(pairs: Pairs) -> Estimates:
    """The same scores, without their intervals."""
    counts = _tally_at(pairs, pairs.thresholds([RECALL]))
    return _over_pairs(counts, resamples=0) | _retrieval(pairs, counts, np.arange(len(counts.nearest_right)), 0)


def estimate_threshold(pairs: Pairs) -> Estimate:
    counts = _tally(pairs, wrong_pairs=False)
    return _similarity(counts, _level_of_recall(counts, _weights(len(counts.matching), RESAMPLES)))


def _tally(
    pairs: Pairs, threshold: float | None = None, progress: Progress | None = None, wrong_pairs: bool = True
) -> Tally:
    """Count at the threshold of 95% recall, and at those that a resample may have, out to 4 standard errors."""
    each = pairs.pairs_by_identity.astype(np.float64)
    error = math.sqrt(RECALL * (1 - RECALL) * (each**2).sum()) / each.sum()  # if each identity's pairs fail as one
    steps = np.linspace(-2, 2, 65)
    levels = pairs.thresholds(RECALL + error * steps * abs(steps))
    if threshold is not None:
        levels = np.append(levels, math.ceil(threshold * ONE))
    return _tally_at(pairs, levels, progress, wrong_pairs)


def _tally_at(pairs: Pairs, levels: Indices, progress: Progress | None = None, wrong_pairs: bool = True) -> Tally:
    if isinstance(pairs, Gallery):
        return tally(pairs, levels, progress, wrong_pairs)
    return pairs.tally(levels, progress, wrong_pairs)


def _level_of_recall(counts: Tally, weights: Floats) -> Indices:
    """Each resample finds its own threshold, which is where most of the scores' uncertainty comes from."""
    matching = weights @ counts.matching
    level = (matching >= 2 * rank_of(RECALL, matching[:, :1] / 2)).sum(1) - 1
    return np.where(matching[:, 0] > 0, np.maximum(level, 1), max(level[0], 1))


def _similarity(counts: Tally, level: Indices) -> Estimate:
    return _estimate((counts.levels[level] / ONE).clip(-1, 1))


def _over_pairs(counts: Tally, threshold: float | None = None, resamples: int = RESAMPLES) -> Estimates:
    """The rates at the threshold of 95% recall, and at a user's own `threshold`."""
    weights, nearest = _weights(len(counts.matching), resamples), counts.nearest_wrong[len(counts.nearest_right) :]

    def share(reaching: NDArray[Any], level: Indices, weights: Floats = weights) -> Floats:
        sums = weights @ reaching
        return _ratio(sums[np.arange(len(sums)), level], sums[:, 0])

    def false_rates(level: Indices, *names: str) -> Estimates:
        # The tally knows one end of each pair. Resampling the other end too scales the rate by as much again.
        once, never = share(counts.non_matching, level), share(counts.non_matching, level, np.ones_like(weights))
        rates = [np.where(never > 0, once * _ratio(once, never), 0).clip(max=1)]
        if len(nearest):
            accepted = np.column_stack([_pooled(nearest >= similarity) for similarity in counts.levels])
            rates += [share(accepted, level, _weights(len(accepted), resamples, "confusers"))]
            rates += [share(counts.confusing, level)]
        return dict(zip(names, map(_estimate, rates), strict=False))

    level = _level_of_recall(counts, weights)
    estimates = false_rates(level, "fpr95", "confusers_accepted", "confuser_fpr95")
    estimates["threshold"] = _similarity(counts, level)
    if threshold is not None:
        level = np.full(len(weights), np.searchsorted(counts.levels, math.ceil(threshold * ONE)))
        estimates["recall_at_threshold"] = _estimate(share(counts.matching, level))
        estimates |= false_rates(level, "false_accepts_at_threshold", "confusers_accepted_at_threshold")
    return estimates


def _retrieval(pairs: Pairs, counts: Tally, patches: Indices, resamples: int = RESAMPLES) -> Estimates:
    """`pairs` holds the queries, which are these `patches` of the tally."""
    asked, identities = counts.nearest_right[patches] != NO_PAIR, len(pairs.pairs_by_identity)

    def resampled(values: NDArray[Any]) -> Floats:
        sums = _pooled(np.bincount(pairs.identity[asked], values[asked], identities))
        return _weights(len(sums), resamples) @ sums

    hits = counts.nearest_right[patches] > counts.nearest_wrong[patches]  # a tie is a miss
    totals = {"top1": hits} | ({"map": counts.precision[patches]} if isinstance(pairs, Gallery) else {})
    return {name: _estimate(_ratio(resampled(values), resampled(asked))) for name, values in totals.items()}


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


def _estimate(values: Floats) -> Estimate:
    value, (low, high) = float(values[0]), np.nanquantile(values, [0.025, 0.975]).tolist()
    return Estimate(value, min(low, value), max(high, value), values)

"""A gallery's scores, with bootstrap intervals over its identities."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.progress import Progress
from patchmill.ingest.corpus.reading import Indices
from patchmill.pipeline.sampling import chance
from patchmill.train.evaluate.gallery import ONE, Gallery, rank_of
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


Estimates = dict[str, Estimate]


def estimate_scores(gallery: Gallery, boards: Mapping[str, Indices]) -> tuple[Estimates, dict[str, Estimates]]:
    """The scores of all the gallery, and of each board, which is given as its patches."""
    with Progress("comparing", gallery.labelled * len(gallery), "pairs") as progress:
        counts = tally(gallery, _candidates(gallery), progress)
    whole = _at_threshold(counts) | _retrieval(gallery, counts, np.arange(gallery.labelled))
    by_board = {}
    with Progress("scoring boards", len(boards), "boards") as progress:
        for name, patches in boards.items():
            board, estimates = gallery.only(patches), {}
            if board.matching_pairs and len(board.views) > 1:
                own = whole if len(patches) == gallery.labelled else _at_threshold(tally(board, _candidates(board)))
                estimates = {score: own[score] for score in ("fpr95", "threshold")}
            by_board[name] = estimates | (_retrieval(board, counts, patches) if board.matching_pairs else {})
            progress.advance()
    return whole, by_board


def quick_scores(gallery: Gallery) -> Estimates:
    """The same scores of all the gallery, without their intervals."""
    counts = tally(gallery, gallery.thresholds([RECALL]))
    return _at_threshold(counts, 0) | _retrieval(gallery, counts, np.arange(gallery.labelled), 0)


def _candidates(gallery: Gallery) -> Indices:
    """The threshold, and those that a resample may have instead: close together near it, out to 4 standard errors."""
    pairs = gallery.views * (gallery.views - 1.0)
    error = math.sqrt(RECALL * (1 - RECALL) * (pairs**2).sum()) / pairs.sum()  # if each identity's pairs fail as one
    steps = np.linspace(-2, 2, 65)
    return gallery.thresholds(RECALL + error * steps * abs(steps))


def _at_threshold(counts: Tally, resamples: int = RESAMPLES) -> Estimates:
    """Each resample finds its own threshold, which is where most of these scores' uncertainty comes from."""
    weights = _weights(len(counts.matching), resamples)
    matching = weights @ counts.matching
    level = (matching >= 2 * rank_of(RECALL, matching[:, :1] / 2)).sum(1) - 1
    level = np.where(matching[:, 0] > 0, level, level[0]).clip(1)

    def share(reaching: NDArray[Any], weights: Floats) -> Floats:
        sums = weights @ reaching
        return _ratio(sums[np.arange(len(sums)), level], sums[:, 0])

    # The tally knows one end of each pair. Resampling the other end too scales the rate by as much again.
    once, never = share(counts.non_matching, weights), share(counts.non_matching, np.ones_like(weights))
    twice = np.where(never > 0, once * _ratio(once, never), 0).clip(max=1)
    estimates = {"fpr95": _estimate(twice), "threshold": _estimate((counts.levels[level] / ONE).clip(-1, 1))}

    nearest = counts.nearest_wrong[len(counts.nearest_right) :]
    if len(nearest):
        accepted = np.column_stack([_pooled(nearest >= similarity) for similarity in counts.levels])
        estimates["confusers_accepted"] = _estimate(share(accepted, _weights(len(accepted), resamples, "confusers")))
        estimates["confuser_fpr95"] = _estimate(share(counts.confusing, weights))
    return estimates


def _retrieval(gallery: Gallery, counts: Tally, patches: Indices, resamples: int = RESAMPLES) -> Estimates:
    """`gallery` holds the queries, which are these `patches` of the tally."""

    def resampled(values: NDArray[Any]) -> Floats:
        sums = _pooled(np.bincount(gallery.identity, values))
        return _weights(len(sums), resamples) @ sums

    queries = resampled((gallery.views > 1)[gallery.identity])
    hits = counts.nearest_right[patches] > counts.nearest_wrong[patches]  # a tie is a miss
    return {
        "top1": _estimate(_ratio(resampled(hits), queries)),
        "map": _estimate(_ratio(resampled(counts.precision[patches]), queries)),
    }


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
    return Estimate(value, min(low, value), max(high, value))

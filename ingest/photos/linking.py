"""Which keypoints of several views show the same location, and which locations become identities and confusers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from patchmill.ingest.base.labels import CONFUSER
from patchmill.ingest.photos.detector import reduction
from patchmill.ingest.photos.keypoints import Keypoints, Points, positions

Numbers = NDArray[np.intp]

PIXELS, SIGMAS, OCTAVES, DEGREES = 2.0, 0.6, 1.0, 30.0
"""How far apart two detections of one location may be. In position, the larger of PIXELS and SIGMAS counts."""
UNUSED = -2
CONFUSER_SHARE = 0.1
VOTERS, MOST_SHIFT = 256, 24


def near_pairs(a: Points, b: Points, reach: Any) -> tuple[Numbers, Numbers]:
    """Every pair that lies within the reach of its point of `a`."""
    order, reach = np.argsort(b.real), np.broadcast_to(reach, len(a))
    x, y = b.real[order], b.imag[order]
    starts = np.searchsorted(x, a.real - reach)
    counts = np.searchsorted(x, a.real + reach, "right") - starts
    in_strip = np.arange(counts.sum()) + (starts - counts.cumsum() + counts).repeat(counts)
    in_square = np.flatnonzero(abs(y[in_strip] - a.imag.repeat(counts)) <= reach.repeat(counts))
    i, j = np.arange(len(a)).repeat(counts)[in_square], order[in_strip[in_square]]
    near = abs(a[i] - b[j]) <= reach[i]
    return i[near], j[near]


def lie_beside(points: Points, keypoints: Points, size: tuple[int, int]) -> bool:
    """Whether one shift of a few pixels would put far more of the points on the keypoints of a photo of this size."""
    points, pixel = points[:: 1 + len(points) // VOTERS], reduction(size)
    i, j = near_pairs(points, keypoints, MOST_SHIFT * pixel)
    shifts = (keypoints[j] - points[i]) / pixel
    votes = np.zeros((2 * MOST_SHIFT + 1,) * 2, int)
    np.add.at(votes, tuple(np.rint([shifts.imag, shifts.real]).astype(int) + MOST_SHIFT), 1)
    hits = sliding_window_view(votes, (3, 3)).sum((2, 3))
    in_place = hits[MOST_SHIFT - 2 : MOST_SHIFT + 1, MOST_SHIFT - 2 : MOST_SHIFT + 1].max()
    return bool(hits.max() > 2 * in_place + max(20, len(points) / 8))


def cheapest(owners: Numbers, costs: NDArray[Any]) -> Numbers:
    """For each distinct owner, where its least cost is."""
    order = np.argsort(costs, kind="stable")
    return order[np.unique(owners[order], return_index=True)[1]]


def degrees_apart(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(abs((a - b + 180) % 360 - 180))


def mutually_cheapest(i: Numbers, j: Numbers, costs: NDArray[Any]) -> Numbers:
    """Where a pair is the cheapest of both of its ends."""
    return np.intersect1d(cheapest(i, costs), cheapest(j, costs))


def candidates(
    a: Keypoints, b: Keypoints, reach: NDArray[Any], octaves: float, oriented: bool
) -> tuple[Numbers, Numbers, NDArray[Any]]:
    """The rows of the pairs that agree in position, scale and, if `oriented`, angle; and how far off each is in all."""
    i, j = near_pairs(positions(a), positions(b), reach)
    errors = np.stack(
        [
            abs(positions(a[i]) - positions(b[j])) / reach[i],
            abs(np.log2(a[i, 2] / b[j, 2])) / octaves,
            degrees_apart(a[i, 3], b[j, 3]) / DEGREES * oriented,
        ]
    )
    fits = errors.max(0) <= 1
    return i[fits], j[fits], errors.sum(0)[fits]


def link(views: Sequence[Keypoints], pixels: Sequence[NDArray[Any]], oriented: bool) -> tuple[Numbers, Keypoints]:
    """The location of every keypoint, view after view; and the locations, each as it was first seen.

    The keypoints have been carried into one frame, in which a pixel around each has the side given by `pixels`.
    """
    locations, numbers = np.empty((0, 4), np.float32), []
    for keypoints, pixel in zip(views, pixels, strict=True):
        reach = np.maximum(PIXELS * np.maximum(pixel, 1), SIGMAS * keypoints[:, 2])
        i, j, costs = candidates(keypoints, locations, reach, OCTAVES, oriented)
        mutual = mutually_cheapest(i, j, costs)
        number = np.full(len(keypoints), -1)
        number[i[mutual]] = j[mutual]
        new = np.flatnonzero(number < 0)
        number[new] = len(locations) + np.arange(len(new))
        locations = np.concatenate([locations, keypoints[new]])
        numbers.append(number)
    return np.concatenate(numbers), locations


def crowded(keypoints: Keypoints, rank: NDArray[Any], octaves: float = math.inf) -> NDArray[np.bool_]:
    """The keypoints that could be another detection of one with a higher rank. They would be false negatives."""
    points = positions(keypoints)
    i, j = near_pairs(points, points, 1.5 * np.maximum(PIXELS, SIGMAS * keypoints[:, 2]))
    rivals = (rank[i] != rank[j]) & (abs(np.log2(keypoints[i, 2] / keypoints[j, 2])) < octaves)
    found = np.zeros(len(keypoints), bool)
    found[np.where(rank[i] < rank[j], i, j)[rivals]] = True
    return found


def choose(views: NDArray[Any], usable: NDArray[np.bool_], most: int, rng: np.random.Generator) -> Numbers:
    """A label for each location that is seen in so many `views`: an identity's number, CONFUSER or UNUSED."""
    labels = np.full(len(views), UNUSED)
    identities = rng.permutation(np.flatnonzero(usable & (views > 1)))
    identities = identities[np.argsort(-views[identities], kind="stable")[:most]]  # these have the hardest pairs
    labels[identities] = np.arange(len(identities))
    confusers = round(views[identities].sum() * CONFUSER_SHARE / (1 - CONFUSER_SHARE))
    labels[rng.permutation(np.flatnonzero(usable & (views == 1)))[:confusers]] = CONFUSER
    return labels

"""Mutual nearest neighbours with a ratio test, in bounded memory."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchmill.features.model import Array, on_host
from patchmill.ingest.base.errors import PatchmillError

RATIO = 0.9
AT_ONCE = 2**21
"""The similarities that are held at a time."""


class Matches(NamedTuple):
    pairs: NDArray[np.intp]
    """(N, 2): the row of a keypoint in the first photo, and that of its match in the second."""
    similarities: NDArray[np.float32]
    """(N,): the cosine of each pair's descriptors."""


def match(first: Array, second: Array, *, ratio: float = RATIO) -> Matches:
    """Match two photos' descriptors, each (N, length), by their cosine. Returns the pairs and their similarities.

    Two keypoints match if each is the other's nearest, and at most `ratio` times as far as its second nearest.
    """
    try:
        first, second = (on_host(descriptors).astype(np.float32, copy=False) for descriptors in (first, second))
    except (TypeError, ValueError) as error:
        raise PatchmillError("match takes two arrays of descriptors, without their keypoints") from error
    if first.ndim != 2 or second.shape[1:] != first.shape[1:]:
        raise PatchmillError(
            f"descriptors of the shapes {first.shape} and {second.shape} cannot be matched; give each photo's as an "
            "array of (keypoints, length), with the same length"
        )
    if not (np.isfinite(first).all() and np.isfinite(second).all()):
        raise PatchmillError("the descriptors are not all finite")
    if not 0 < ratio <= 1:
        raise PatchmillError(f"the ratio must be above 0 and at most 1, not {ratio}")
    (a, in_first), (b, in_second) = _distinct(first), _distinct(second)
    if not (len(a) and len(b)):
        return Matches(np.empty((0, 2), np.intp), np.empty(0, np.float32))
    partners = _nearest(a, b, ratio)
    i = np.flatnonzero(partners >= 0)
    i = i[_nearest(b[partners[i]], a, ratio) == i]
    return Matches(np.stack([in_first[i], in_second[partners[i]]], 1), (a[i] * b[partners[i]]).sum(1))


def _distinct(descriptors: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
    """At unit length, with their rows. A keypoint listed once for each angle would be its own second nearest."""
    first_rows: dict[bytes, int] = {}
    for number, row in enumerate(np.ascontiguousarray(descriptors)):
        first_rows.setdefault(row.tobytes(), number)
    rows = np.array(list(first_rows.values()), np.intp)
    lengths = np.linalg.norm(descriptors[rows], axis=1)
    return descriptors[rows[lengths > 0]] / lengths[lengths > 0, None], rows[lengths > 0]


def _nearest(queries: NDArray[np.float32], among: NDArray[np.float32], ratio: float) -> NDArray[np.intp]:
    """Each query's nearest, or -1 where the ratio test fails."""
    found, step = np.empty(len(queries), np.intp), max(1, AT_ONCE // len(among))
    for start in range(0, len(queries), step):
        similarities = queries[start : start + step] @ among.T
        rows, nearest = np.arange(len(similarities)), similarities.argmax(1)
        best = similarities[rows, nearest]
        similarities[rows, nearest] = -1
        found[start : start + step] = np.where(1 - best <= ratio**2 * (1 - similarities.max(1)), nearest, -1)
    return found

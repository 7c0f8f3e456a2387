"""Mutual nearest neighbours with a ratio test, in bounded memory."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

AT_ONCE = 2**21
"""Similarities."""


class Matches(NamedTuple):
    pairs: NDArray[np.intp]
    """(N, 2): a keypoint of the first photo, and one of the second."""
    similarities: NDArray[np.float32]

    def only(self, which: NDArray[Any]) -> Self:
        return type(self)(self.pairs[which], self.similarities[which])


def mutual_neighbours(first: NDArray[np.float32], second: NDArray[np.float32], ratio: float = 1.0) -> Matches:
    """By cosine. Each must be nearer to the other than `ratio` times its second nearest."""
    (a, in_first), (b, in_second) = _distinct(first), _distinct(second)
    if not (len(a) and len(b)):
        return Matches(np.empty((0, 2), np.intp), np.empty(0, np.float32))
    partners = _nearest(a, b, ratio)
    i = np.flatnonzero(partners >= 0)
    i = i[_nearest(b[partners[i]], a, ratio) == i]
    return Matches(np.stack([in_first[i], in_second[partners[i]]], 1), (a[i] * b[partners[i]]).sum(1))


def _distinct(descriptors: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
    """At unit length, with their rows. A keypoint listed once for each angle would be its own second nearest."""
    firsts = {row.tobytes(): number for number, row in reversed(list(enumerate(np.ascontiguousarray(descriptors))))}
    rows = np.array(sorted(firsts.values()), np.intp)
    lengths = np.linalg.norm(descriptors[rows], axis=1)
    return descriptors[rows[lengths > 0]] / lengths[lengths > 0, None], rows[lengths > 0]


def _nearest(queries: NDArray[np.float32], among: NDArray[np.float32], ratio: float) -> NDArray[np.intp]:
    """-1 where the ratio test fails."""
    found, step = np.empty(len(queries), np.intp), max(1, AT_ONCE // len(among))
    for start in range(0, len(queries), step):
        similarities = queries[start : start + step] @ among.T
        rows, nearest = np.arange(len(similarities)), similarities.argmax(1)
        best = similarities[rows, nearest]
        similarities[rows, nearest] = -1
        found[start : start + step] = np.where(1 - best <= ratio**2 * (1 - similarities.max(1)), nearest, -1)
    return found

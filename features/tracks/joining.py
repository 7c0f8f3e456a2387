"""The matches of pairs, joined into tracks."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.photos.keypoints import Keypoints, positions
from patchmill.ingest.photos.linking import Numbers

LONGEST = 64
"""A track grows no further, or joining the frames of a slow video would take quadratic time."""
PIXELS, SIGMAS = 12.0, 4.0
"""Two keypoints are in different places if they are further apart than both of these."""
ALONE, DROPPED = -1, -2


class Tracks:
    """Each is a ring of keypoints, which are numbered through all the photos. Exchanging two links joins two rings."""

    def __init__(self, photos: Sequence[Keypoints]) -> None:
        counts = list(map(len, photos))
        self._starts, self._photo = np.cumsum([0, *counts]), np.arange(len(photos)).repeat(counts)
        self._keypoints = np.concatenate(photos)
        self._next, self._is_wrong = np.arange(len(self._photo)), np.zeros(len(self._photo), bool)

    def join(self, photos: tuple[int, int], matches: NDArray[np.intp]) -> None:
        """Add a pair's matches, which are one to one. A track never gets two keypoints of one photo.

        Where those lie side by side, the match is passed over. Where they do not, the tracks contradict each other.
        """
        ends = matches + self._starts[list(photos)]
        (left, ours), (right, theirs) = map(self._members, ends.T)
        here, there = left * len(self._starts) + self._photo[ours], right * len(self._starts) + self._photo[theirs]
        _, i, j = np.intersect1d(here, there, assume_unique=True, return_indices=True)
        a, b = self._keypoints[ours[i]], self._keypoints[theirs[j]]
        is_elsewhere = abs(positions(a) - positions(b)) > np.maximum(PIXELS, SIGMAS * np.maximum(a[:, 2], b[:, 2]))
        self._is_wrong[ends[left[i[is_elsewhere]]]] = True

        joins = np.bincount(np.append(left, right), minlength=len(ends)) <= LONGEST
        joins[left[i]] = False
        first, second = ends[joins].T
        self._next[first], self._next[second] = self._next[second], self._next[first]

    def ids(self) -> list[Numbers]:
        """For each photo's keypoints: a track's id, ALONE, or DROPPED if its track was contradicted."""
        own = np.arange(len(self._next))
        ids, ahead = own, self._next
        for _ in range(LONGEST.bit_length()):  # the least number of a ring, by doubling the stride
            ids, ahead = np.minimum(ids, ids[ahead]), ahead[ahead]
        ids = np.select([np.isin(ids, ids[self._is_wrong]), self._next == own], [DROPPED, ALONE], ids)
        return np.split(ids, self._starts[1:-1])

    def _members(self, starts: Numbers) -> tuple[Numbers, Numbers]:
        """All the keypoints on the tracks of these, each with the row of `starts` that leads to it."""
        rows, members = [np.arange(len(starts))], [starts]
        while len(rows[-1]):
            ahead = self._next[members[-1]]
            is_new = ahead != starts[rows[-1]]
            rows.append(rows[-1][is_new])
            members.append(ahead[is_new])
        return np.concatenate(rows), np.concatenate(members)

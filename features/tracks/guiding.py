"""Guided matching: a pair's verified matches say where its other keypoints belong, whatever their descriptors.

A model learns little from the matches that it already finds. These are the ones that it misses.
"""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.photos import corners
from patchmill.ingest.photos.keypoints import Keypoints, Points, carried, positions
from patchmill.ingest.photos.linking import (
    Numbers,
    candidates,
    mutually_cheapest,
)

NEIGHBOURS, REWEIGHTINGS = 10, 4
TOLERANCE = 5.0
"""Pixels between a match and where its neighbours put it. Further off, it is wrong, even on its epipolar line."""
GUIDES, FURTHEST = 2, 60.0
"""A keypoint follows each of its nearest matches within so many pixels, since one may lie across an edge in depth."""
REACH, EPIPOLAR, OCTAVES = 4.0, 1.5, 0.6
"""How far a partner may be from its predicted position, its epipolar line and its predicted scale."""
ROUNDS = 2
"""What one round finds guides the next."""


class _Guides(NamedTuple):
    """Matches, each with the affine map around it: where a step along x leads, and one along y."""

    first: Points
    second: Points
    along_x: Points
    along_y: Points


def guided_matches(a: Keypoints, b: Keypoints, first: Points, second: Points, oriented: bool) -> NDArray[np.intp]:
    """Rows of `a` and `b`, one to one. The verified matches lead from `first` to `second`, and need not be among them.

    All are in pixels of the copies that the detector sees. `oriented` keypoints must agree in their angles too.
    """
    rows = np.empty((0, 2), np.intp)
    for _ in range(ROUNDS if len(a) and len(b) else 0):
        ends = np.column_stack(
            [np.append(first, positions(a)[rows[:, 0]]), np.append(second, positions(b)[rows[:, 1]])]
        )
        ends = ends[np.unique(ends[:, 0].round(), return_index=True)[1]]  # a location with several angles counts once
        if len(ends) <= NEIGHBOURS:
            break
        guides = _guides(*ends.T)
        if len(guides.first) <= NEIGHBOURS:
            break
        rows = _following(guides, a, b, oriented)
    return rows


def _guides(first: Points, second: Points) -> _Guides:
    """The matches that fit an affine map of their neighbours. It is fitted robustly, as some of those are wrong."""
    neighbours = _nearest(first, first, NEIGHBOURS + 1)[:, 1:]
    steps, moved = first[neighbours] - first[:, None], second[neighbours] - second[:, None]
    terms, weights = np.stack([steps.real, steps.imag, np.ones(steps.shape)], 2), 1 / (abs(steps) + NEIGHBOURS)
    for _ in range(REWEIGHTINGS):
        weighted = terms.mT * weights[:, None]
        maps = np.linalg.inv(weighted @ terms + 1e-6 * np.eye(3)) @ (weighted @ moved[..., None])
        errors = abs((terms @ maps)[..., 0] - moved)
        weights = 1 / (1 + errors**2)
    along_x, along_y, miss = maps[..., 0].T
    fits = (abs(miss) <= TOLERANCE) & (np.median(errors, 1) <= TOLERANCE) & ((along_x.conj() * along_y).imag > 1e-3)
    return _Guides(first[fits], second[fits], along_x[fits], along_y[fits])


def _following(guides: _Guides, a: Keypoints, b: Keypoints, oriented: bool) -> NDArray[np.intp]:
    own, nearest = np.arange(len(a)).repeat(GUIDES), _nearest(guides.first, positions(a), GUIDES).ravel()
    is_near = abs(positions(a)[own] - guides.first[nearest]) < FURTHEST
    own, guide = own[is_near], _Guides._make(values[nearest[is_near]] for values in guides)

    def warp(points: Points) -> Points:
        steps = points - guide.first
        return np.asarray(guide.second + guide.along_x * steps.real + guide.along_y * steps.imag)

    predicted = carried(a[own], warp)
    reach = REACH * np.sqrt(predicted[:, 2] / corners.SIGMAS[0]).clip(1, 2)  # coarse keypoints lie less exactly
    i, j, costs = candidates(predicted, b, reach, OCTAVES, oriented)
    fits = _near_epipolar_lines(guides, positions(a[own[i]]), positions(b[j]))
    i, j, costs = own[i][fits], j[fits], costs[fits]
    return np.column_stack([i, j])[mutually_cheapest(i, j, costs)]


def _near_epipolar_lines(guides: _Guides, first: Points, second: Points) -> NDArray[np.bool_]:
    """A lens may bend the lines, so the guides' own errors widen the limit."""
    matrix, _ = cv2.findFundamentalMat(_xy(guides.first), _xy(guides.second), cv2.FM_8POINT)
    if matrix is None:  # one homography fits them all
        return np.ones(len(first), bool)

    def sampson(ours: Points, theirs: Points) -> NDArray[Any]:
        p, q = (np.column_stack([_xy(points), np.ones(len(points))]) for points in (ours, theirs))
        lines, back = p @ matrix.T, q @ matrix
        slopes = np.linalg.norm(np.hstack([lines[:, :2], back[:, :2]]), axis=1)
        return np.asarray(abs((lines * q).sum(1)) / slopes.clip(min=1e-30))

    return np.asarray(sampson(first, second) <= max(EPIPOLAR, 4 * np.median(sampson(guides.first, guides.second))))


def _nearest(among: Points, points: Points, count: int) -> Numbers:
    exact_tree: Any = {"algorithm": 4}
    rows, _ = cv2.flann.Index(_xy(among), exact_tree).knnSearch(_xy(points), count, params={"checks": -1})
    return np.asarray(rows, np.intp)


def _xy(points: Points) -> NDArray[np.float32]:
    return np.stack([points.real, points.imag], 1, dtype=np.float32)

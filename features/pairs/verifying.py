"""The matches that fit two photos' geometry, as COLMAP estimates it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.features.pairs import Size
from patchmill.features.pairs.neighbours import Matches
from patchmill.features.pairs.overlays import Frame, Mask, Overlays, Placement
from patchmill.ingest.photos.colmap_library import pycolmap
from patchmill.ingest.photos.keypoints import positions
from patchmill.ingest.photos.scenes.cameras import FIRST_PIXEL

Points = NDArray[np.floating[Any]]
Cameras = tuple[pycolmap.Camera, pycolmap.Camera]

AGREEING = 0.8
"""Two estimates are of one geometry if this share of the one's matches fit the other."""
SAMPLE, SHUFFLES, CHANCE = 7, 16, 0.01
"""Any seven matches fit some geometry. A pair is verified by chance about this rarely."""
FEWEST = 15
NEIGHBOURS, SAME_PLACE, DEVIATIONS, PLENTY = 12, 4, 2, 500
"""Matches are hopeless unless they keep more of their neighbours than chance does, by this many standard deviations."""


def new_camera(number: int, size: Size, focal_length: float | None = None) -> pycolmap.Camera:
    """As COLMAP sets one up. It takes cameras of the same number to have the same focal length."""
    width, height = size
    params = [focal_length or 1.2 * max(size), width / 2, height / 2, 0]
    camera = pycolmap.Camera(camera_id=number, model="SIMPLE_RADIAL", width=width, height=height, params=params)
    camera.has_prior_focal_length = bool(focal_length)
    return camera


def unknown_cameras(first: Size, second: Size) -> Cameras:
    """Two that need not share a focal length."""
    return new_camera(0, first), new_camera(1, second)


def verify_matches(
    cameras: Cameras, first: Points, second: Points, matches: Matches
) -> tuple[pycolmap.TwoViewGeometry, Matches]:
    """The two photos' geometry, and the matches that fit it. There are none unless at least 15 do, overlays aside."""
    # COLMAP's own test for watermarks looks only at the border.
    options = pycolmap.TwoViewGeometryOptions(min_num_inliers=FEWEST, detect_watermark=False)
    options.ransac.random_seed = 0
    a, b = first.astype(float) + FIRST_PIXEL, second.astype(float) + FIRST_PIXEL
    lines = np.hstack([a[matches.pairs[:, 0]], b[matches.pairs[:, 1]]])
    ends = zip(cameras, (positions(first), positions(second)), matches.pairs.T, strict=True)
    overlays = Overlays(*(Frame((camera.width, camera.height), points, points[rows]) for camera, points, rows in ends))

    def fit(left_out: Mask) -> tuple[pycolmap.TwoViewGeometry, Mask]:
        if _are_hopeless(lines[~left_out]):
            return pycolmap.TwoViewGeometry(), np.zeros_like(left_out)
        pairs = matches.pairs[~left_out].astype(np.uint32)
        geometry = pycolmap.estimate_two_view_geometry(cameras[0], a, cameras[1], b, pairs, options)
        fitting = np.isin(matches.pairs[:, 0], geometry.inlier_matches[:, 0])
        if fitting.sum() < FEWEST or _is_chance(geometry, lines[~left_out], lines[fitting], options):
            return pycolmap.TwoViewGeometry(), np.zeros_like(fitting)
        placement = overlays.placement_of(fitting)
        if placement is None or not (covered := overlays.covered(placement, left_out)).any():
            return geometry, fitting
        # A flat part of the scene can pass for an overlay. Then the other matches have the same geometry.
        other_geometry, others = fit(left_out | covered)
        return (geometry, fitting) if others.any() and fitting[others].mean() > AGREEING else (other_geometry, others)

    geometry, fitting = fit(overlays.covered(Placement(), np.zeros(len(matches.pairs), bool)))
    return geometry, Matches(matches.pairs[fitting], matches.similarities[fitting])


def _are_hopeless(lines: Points) -> bool:
    """In two views of a scene, neighbouring matches stay neighbours, at any rotation and scale.

    Testing that is far cheaper than RANSAC, which runs longest where there is nothing to find.
    """
    n = len(lines)
    if not FEWEST <= n <= PLENTY:
        return n < FEWEST
    k, ends = min(NEIGHBOURS, n // 3), lines.view(complex).T.astype(np.complex64)
    distances = abs(ends[:, :, None] - ends[:, None])
    distances[:, (distances < SAME_PLACE).all(0)] = np.inf  # a match found at two scales or angles is not two
    first, second = np.argpartition(distances, k)[..., :k]
    kept, share = (first[:, :, None] == second[:, None]).sum(), k / (n - 1)
    return bool(kept < n * k * share + DEVIATIONS * k * (1 - share))


def _is_chance(
    geometry: pycolmap.TwoViewGeometry, tried: Points, fitting: Points, options: pycolmap.TwoViewGeometryOptions
) -> bool:
    """Whether RANSAC would find as many among strangers. In a small photo, 15 of 40 random matches fit a geometry.

    A match is a row of its two ends. One that is there for each of a keypoint's angles counts once.
    """
    if geometry.F is None:
        return False
    ours, theirs = np.random.default_rng(0).choice(tried, (2, SHUFFLES * len(tried)))
    errors = pycolmap.compute_squared_sampson_error(ours[:, :2], theirs[:, 2:], geometry.F)
    share = np.clip(np.mean(np.less(errors, options.ransac.max_error**2)), 1e-3, 0.5)
    n, k = (len(np.unique(some, axis=0)) - SAMPLE for some in (tried, fitting))
    if k <= max(0, share * n):
        return True
    ways = math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
    binomial = math.exp(ways + k * math.log(share) + (n - k) * math.log1p(-share))
    return bool(options.ransac.max_num_trials * binomial > CHANCE)

"""Corners on a pyramid: peaks where the image both changes and curves in every direction."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.photos.keypoints import Gray, Keypoints, Points, keypoints_at

Map = NDArray[Any]
"""A float32 for each pixel of a level."""

SIGMAS = 3.0, 6.0, 12.0
"""The σ of each level's corners. A level has half the side of the one before."""
SMOOTHING, WINDOW, SURROUND = 2.0, 1.5, 4.0
"""The blurs, in a level's pixels: before any derivative, of the gradients' products, and of a peak's neighbours."""
SADDLE_WEIGHT = 0.3
"""It keeps corners that curve both ways, like a chessboard's."""
WEAKEST, NOISE = 0.05, 0.2
"""Strengths, in gray levels a pixel: the least of a corner, and what a sensor's noise gives."""
CENTRE_BIAS = 0.2
"""The middle of a photo is the most likely to be in another one too. At an edge, a score has fallen by 18%."""
MARGIN = 16
"""Nearer to the border than this, too much of a patch is missing."""


def find(image: Gray, most: int | None) -> Keypoints:
    """They have no angle."""
    level: Map = image.astype(np.float32)
    found, scores = [], []
    for number, sigma in enumerate(SIGMAS):
        points, own = _peaks(_strength(level))
        found.append(keypoints_at(points * 2**number, sigma, 0))
        scores.append(own)
        level = cv2.pyrDown(level)
    return np.concatenate(found)[np.argsort(-np.concatenate(scores), kind="stable")[:most]]


def taps(sigma: float) -> Map:
    """A Gaussian, out to 2.5 deviations."""
    return cv2.getGaussianKernel(2 * round(2.5 * sigma + 0.5) + 1, sigma, cv2.CV_32F)


def _blurred(values: Map, sigma: float) -> Map:
    return cv2.sepFilter2D(values, -1, taps(sigma), taps(sigma))


def _strength(level: Map) -> Map:
    """The geometric mean of Shi and Tomasi's measure and the Hessian's.

    The first alone has broad peaks that wander with the viewpoint. The second alone also has peaks along edges.
    """
    smooth = _blurred(level, SMOOTHING)
    dx, dy = (cv2.Sobel(smooth, -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    xx, yy, xy = (_blurred(product, WINDOW) for product in (dx * dx, dy * dy, dx * dy))
    least_change = ((xx + yy) / 2 - cv2.magnitude((xx - yy) / 2, xy)).clip(min=0)
    dxx, dyy, dxy = (cv2.Sobel(smooth, -1, *order, scale=SMOOTHING / 4) for order in ((2, 0), (0, 2), (1, 1)))
    curvature = (dxx * dyy - dxy * dxy).clip(min=0) + SADDLE_WEIGHT * least_change
    return np.asarray(np.sqrt(np.sqrt(least_change * curvature)))


def _peaks(strength: Map) -> tuple[Points, Map]:
    """Each with its score: how far it stands out from its surround, so that weak texture gets its share."""
    height, width = strength.shape
    is_peak = (strength == cv2.dilate(strength, np.ones((5, 5), np.uint8))) & (strength > WEAKEST)
    y, x = np.divmod(np.flatnonzero(is_peak), width)
    within = (np.minimum(x, width - 1 - x) >= MARGIN) & (np.minimum(y, height - 1 - y) >= MARGIN)
    y, x = y[within], x[within]
    is_first = strength[y, x] > np.maximum(strength[y, x - 1], strength[y - 1, x])  # equal neighbours are one corner
    y, x = y[is_first], x[is_first]
    peak = strength[y, x]

    def offset(before: Map, after: Map) -> Map:
        """Of the top of a parabola through the three."""
        return np.asarray((after - before) / (2 * (2 * peak - before - after)).clip(min=1e-12))

    across, down = offset(strength[y, x - 1], strength[y, x + 1]), offset(strength[y - 1, x], strength[y + 1, x])
    off_centre = ((2 * x + 1) / width - 1) ** 2 + ((2 * y + 1) / height - 1) ** 2
    scores = peak / (_blurred(strength, SURROUND)[y, x] + NOISE) * np.exp(-CENTRE_BIAS * off_centre)
    return x + across + 1j * (y + down), scores

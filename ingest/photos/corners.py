"""Shi and Tomasi's corners, on a pyramid."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.photos.keypoints import Gray, Keypoints, keypoints_at

SIGMAS = 3.0, 6.0, 12.0
"""The σ of each level's corners."""
WEAKEST = 0.05


def find(image: Gray, most: int | None) -> Keypoints:
    """They have no angle."""
    level: Any = image.astype(np.float32)
    found, scores = [], []
    for number, sigma in enumerate(SIGMAS):
        points, strengths = _peaks(_response(level))
        found.append(keypoints_at(points * 2**number, sigma, 0))
        scores.append(strengths)
        level = cv2.pyrDown(level)
    return np.concatenate(found)[np.argsort(-np.concatenate(scores), kind="stable")[:most]]


def _response(level: Any) -> Any:
    return cv2.GaussianBlur(cv2.cornerMinEigenVal(cv2.GaussianBlur(level, (0, 0), 1), 3), (0, 0), 1)


def _peaks(response: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    is_peak = (response == cv2.dilate(response, np.ones((5, 5)))) & (response > WEAKEST)
    y, x = np.add(np.nonzero(is_peak[2:-2, 2:-2]), 2)
    peak = response[y, x]

    def offset(before: Any, after: Any) -> Any:
        return (after - before) / (2 * (2 * peak - before - after)).clip(min=1e-12)

    across, down = offset(response[y, x - 1], response[y, x + 1]), offset(response[y - 1, x], response[y + 1, x])
    return x + across + 1j * (y + down), peak

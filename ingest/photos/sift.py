"""OpenCV's SIFT: its keypoints, and its descriptor as the baseline."""

from operator import attrgetter

import cv2
import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.photos.keypoints import Gray, Keypoints, at_first_locations

CONTRAST = 0.02
"""Half of OpenCV's threshold, which would leave a dull photo with too few keypoints."""
LAYERS, BASE_SIGMA = 3, 1.6


def new_sift(most: int = 0) -> cv2.SIFT:
    return cv2.SIFT.create(most, LAYERS, CONTRAST, 10, BASE_SIGMA, enable_precise_upscale=True)


def find(image: Gray, most: int | None) -> Keypoints:
    found, fields = new_sift().detect(image), map(attrgetter, ["size", "angle", "response"])
    size, angle, response = (np.fromiter(map(field, found), np.float32) for field in fields)
    places = np.asarray(cv2.KeyPoint.convert(found), np.float32).reshape(-1, 2)
    return at_first_locations(np.column_stack([places, size / 2, angle])[np.argsort(-response, kind="stable")], most)


def root_descriptors(image: Gray, keypoints: Keypoints) -> NDArray[np.float32]:
    """Arandjelović and Zisserman's. OpenCV reads each keypoint's level of blur from it, so that is worked out again."""
    if not len(keypoints):
        return np.empty((0, 128), np.float32)
    # OpenCV's pyramid begins at the finest keypoint's octave. With a tiny one added, it is always the same.
    keypoints = np.vstack([keypoints, [0, 0, BASE_SIGMA / 2, 0]]).astype(np.float32)
    sigmas = keypoints[:, 2].clip(max=min(image.shape) / 2)  # or the pyramid would run out of pixels
    levels = np.rint(LAYERS * np.log2(sigmas / BASE_SIGMA)).astype(int).clip(min=1 - LAYERS)
    octaves, layers = np.divmod(levels - 1, LAYERS)
    points = [
        cv2.KeyPoint(x, y, 2 * sigma, angle, octave=octave & 255 | (layer + 1) << 8)
        for (x, y, sigma, angle), octave, layer in zip(
            keypoints.tolist(), octaves.tolist(), layers.tolist(), strict=True
        )
    ]
    histograms = np.asarray(new_sift().compute(image, points)[1], np.float32)[:-1]
    return np.asarray(np.sqrt(histograms / histograms.sum(1, keepdims=True).clip(min=1)))

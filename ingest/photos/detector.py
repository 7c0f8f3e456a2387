"""OpenCV's SIFT: its keypoints, and its descriptor as the baseline."""

from operator import attrgetter

import cv2
import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.allocation import usable_cores
from patchmill.ingest.base.limits import DETECTED_SIDE
from patchmill.ingest.photos.keypoints import Gray, Keypoints, Warp, carried, locations_of

CONTRAST = 0.02
"""Half of OpenCV's threshold, which would leave a dull photo with too few keypoints."""
LAYERS, BASE_SIGMA = 3, 1.6


def use_threads(count: int | None) -> None:
    """Limit OpenCV's own threads to `count`, and to the job's cores. By itself it knows of no flag and not of SLURM.

    The setting is the whole process's, so only a command may call this: in Python it belongs to the caller.
    """
    cv2.setNumThreads(min(count or usable_cores(), usable_cores()))


def reduced(image: Gray, side: int = DETECTED_SIDE) -> Gray:
    if (factor := side / max(image.shape)) >= 1:
        return image
    size = [max(1, round(length * factor)) for length in image.shape[::-1]]
    return np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA))


def rescaling(source: Gray, target: Gray) -> Warp:
    down, across = np.divide(target.shape, source.shape)
    return lambda points: (points.real + 0.5) * across - 0.5 + 1j * ((points.imag + 0.5) * down - 0.5)


def detect(image: Gray, most: int | None = None, side: int = DETECTED_SIDE) -> Keypoints:
    """The `most` strongest locations in a copy no larger than `side`, strongest first.

    A location with several angles has a keypoint for each.
    """
    small = reduced(image, side)
    found, fields = new_sift().detect(small), map(attrgetter, ["size", "angle", "response"])
    size, angle, response = (np.fromiter(map(field, found), np.float32) for field in fields)
    places = np.asarray(cv2.KeyPoint.convert(found), np.float32).reshape(-1, 2)
    keypoints = np.column_stack([places, size / 2, angle])[np.argsort(-response, kind="stable")]
    if most is not None:
        locations = locations_of(keypoints)
        keypoints = keypoints[np.isin(locations, np.unique(locations)[:most])]
    return keypoints if small is image else carried(keypoints, rescaling(small, image))


def root_sift(image: Gray, keypoints: Keypoints, side: int = DETECTED_SIDE) -> NDArray[np.float32]:
    """Arandjelović and Zisserman's. OpenCV reads each keypoint's level of blur from it, so that is worked out again."""
    if not len(keypoints):
        return np.empty((0, 128), np.float32)
    small = reduced(image, side)
    keypoints = carried(keypoints, rescaling(image, small))
    levels = np.rint(LAYERS * np.log2(keypoints[:, 2] / BASE_SIGMA)).astype(int).clip(min=1 - LAYERS)
    octaves, layers = np.divmod(levels - 1, LAYERS)
    points = [
        cv2.KeyPoint(x, y, 2 * sigma, angle, octave=octave & 255 | (layer + 1) << 8)
        for (x, y, sigma, angle), octave, layer in zip(
            keypoints.tolist(), octaves.tolist(), layers.tolist(), strict=True
        )
    ]
    histograms = np.asarray(new_sift().compute(small, points)[1], np.float32)
    return np.asarray(np.sqrt(histograms / histograms.sum(1, keepdims=True).clip(min=1)))


def new_sift(most: int = 0) -> cv2.SIFT:
    return cv2.SIFT.create(most, LAYERS, CONTRAST, 10, BASE_SIGMA, enable_precise_upscale=True)

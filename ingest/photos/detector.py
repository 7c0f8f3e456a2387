"""Keypoints by either detector, found in a reduced copy of the photo."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.allocation import usable_cores
from patchmill.ingest.base.limits import DETECTED_SIDE
from patchmill.ingest.photos import corners, sift
from patchmill.ingest.photos.keypoints import Gray, Keypoints, Warp, carried

FINDERS = {"corners": corners.find, "sift": sift.find}
PIXELS_A_CORNER = 128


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


def detect(image: Gray, detector: str, most: int | None = None, side: int = DETECTED_SIDE) -> Keypoints:
    """The `most` strongest locations in a copy no larger than `side`, strongest first."""
    small = reduced(image, side)
    keypoints = FINDERS[detector](small, most)
    return keypoints if small is image else carried(keypoints, rescaling(small, image))


def detect_to_link(image: Gray, detector: str) -> Keypoints:
    """So few that two views' keypoints seldom meet by chance. SIFT's threshold sees to that by itself."""
    pixels = min(1, DETECTED_SIDE / max(image.shape)) ** 2 * image.size
    return detect(image, detector, math.ceil(pixels / PIXELS_A_CORNER) if detector == "corners" else None)


def root_sift(image: Gray, keypoints: Keypoints, side: int = DETECTED_SIDE) -> NDArray[np.float32]:
    small = reduced(image, side)
    return sift.root_descriptors(small, carried(keypoints, rescaling(image, small)))

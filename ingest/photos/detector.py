"""Keypoints by either detector, found in a reduced copy of the photo."""

import math
from collections.abc import Iterable

import cv2
import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.allocation import usable_cores
from patchmill.ingest.base.limits import DETECTED_SIDE
from patchmill.ingest.photos import corners, sift
from patchmill.ingest.photos.keypoints import Gray, Keypoints, Warp, at_first_locations, carried, unmasked
from patchmill.ingest.sources.images.channels import Mask

FINDERS = {"corners": corners.find, "sift": sift.find}
PIXELS_A_CORNER = 128


def use_threads(count: int | None) -> None:
    """Limit OpenCV's own threads to `count`, and to the job's cores. By itself it knows of no flag and not of SLURM.

    The setting is the whole process's, so only a command may call this: in Python it belongs to the caller.
    """
    cv2.setNumThreads(min(count or usable_cores(), usable_cores()))


def reduction(size: Iterable[int], side: int = DETECTED_SIDE) -> float:
    """The size of one pixel of the copy that is searched, in the pixels of a photo of this size."""
    return max(1, max(size) / side)


def reduced(image: Gray, side: int = DETECTED_SIDE) -> Gray:
    if (factor := side / max(image.shape)) >= 1:
        return image
    size = [max(1, round(length * factor)) for length in image.shape[::-1]]
    return np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA))


def rescaling(source: Gray, target: Gray) -> Warp:
    down, across = np.divide(target.shape, source.shape)
    return lambda points: (points.real + 0.5) * across - 0.5 + 1j * ((points.imag + 0.5) * down - 0.5)


def detect(
    image: Gray, detector: str, most: int | None = None, side: int = DETECTED_SIDE, mask: Mask | None = None
) -> Keypoints:
    """The `most` strongest locations in a copy no larger than `side`, strongest first. `mask` has the image's shape."""
    small = reduced(image, side)
    found = FINDERS[detector](small, most if mask is None else None)
    found = found if small is image else carried(found, rescaling(small, image))
    return found if mask is None else at_first_locations(found[unmasked(found, mask)], most)


def detect_to_link(image: Gray, detector: str) -> Keypoints:
    """So few that two views' keypoints seldom meet by chance. SIFT's threshold sees to that by itself."""
    pixels = min(1, DETECTED_SIDE / max(image.shape)) ** 2 * image.size
    return detect(image, detector, math.ceil(pixels / PIXELS_A_CORNER) if detector == "corners" else None)


def root_sift(image: Gray, keypoints: Keypoints, side: int = DETECTED_SIDE) -> NDArray[np.float32]:
    small = reduced(image, side)
    return sift.root_descriptors(small, carried(keypoints, rescaling(image, small)))

"""The one cutter. Patches for training and for describing both come from here, so they cannot disagree."""

import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.photos.keypoints import Gray, Keypoints, Points, one_per_location, positions

COLUMNS_AT_ONCE = 2**13
"""Few enough to stay in the cache. OpenCV takes fewer than four times as many."""


@dataclass(frozen=True)
class Geometry:
    """Where a patch's pixels lie around its keypoint.

    A log-polar patch's columns are rings from the inner radius to the outer one. Its first row points along +x,
    whatever the keypoint's angle, and the rows advance towards +y. A Cartesian patch has the inner radius 0. It is a
    square with the outer radius as half its side, and is rotated so that the keypoint's angle points along its rows.
    """

    shape: tuple[int, int]
    radii: tuple[float, float]
    """In the keypoint's σ."""

    def __post_init__(self) -> None:
        if not 0 <= self.radii[0] < self.radii[1] < math.inf:
            raise PatchmillError("the radii must be an inner one of 0 or more and a larger outer one, like 0.5,16")

    def __str__(self) -> str:
        (height, width), (inner, outer) = self.shape, self.radii
        return f"{height}×{width} {'log-polar' if self.log_polar else 'Cartesian'} patches of radii {inner:g},{outer:g}"

    @property
    def log_polar(self) -> bool:
        return self.radii[0] > 0

    def distinct(self, keypoints: Keypoints) -> Keypoints:
        """The keypoints whose patches differ. A log-polar patch does not depend on its keypoint's angle."""
        return one_per_location(keypoints) if self.log_polar else keypoints

    def columns(self, keypoints: Keypoints) -> tuple[Points, Points, Points, NDArray[Any]]:
        """A column samples the image at `origin + factor * curve`. Also its samples' spacing, in pixels."""
        (height, width), centres, sigmas = self.shape, positions(keypoints)[:, None], keypoints[:, 2:3]
        if self.log_polar:
            radii, curve = sigmas * np.geomspace(*self.radii, width), np.exp(1j * math.tau / height * np.arange(height))
            pitch = max(math.tau / height, math.log(self.radii[1] / self.radii[0]) / max(1, width - 1))
            return centres.repeat(width), radii.ravel() + 0j, curve, pitch * radii.ravel()
        across, down = ((2 * np.arange(side) + 1) / side - 1 for side in (width, height))
        axis = self.radii[1] * sigmas * np.exp(1j * np.deg2rad(keypoints[:, 3:], dtype=float))
        return (
            (centres + axis * across).ravel(),
            axis.repeat(width),
            1j * down,
            abs(axis).repeat(width) * 2 / min(self.shape),
        )


def cut(image: Gray, keypoints: Keypoints, geometry: Geometry, workers: int = 1) -> Gray:
    """(patches, height, width). Beyond the image, its border pixels are repeated."""
    pyramid: list[Any] = [image]
    while max(pyramid[-1].shape) > 1:
        pyramid.append(cv2.pyrDown(pyramid[-1]))
    (height, width), step = geometry.shape, max(1, COLUMNS_AT_ONCE // geometry.shape[1])
    patches = np.empty((len(keypoints), height, width), np.uint8)

    def fill(start: int) -> None:
        columns = _read(pyramid, *geometry.columns(keypoints[start : start + step]))
        patches[start : start + step] = columns.reshape(-1, width, height).transpose(0, 2, 1)

    starts = range(0, len(keypoints), step)
    list(ordered_map(fill, starts, workers) if workers > 1 else map(fill, starts))
    return patches


def _read(pyramid: list[Gray], origin: Points, factor: Points, curve: Points, spacing: NDArray[Any]) -> Gray:
    """Against aliasing, each column is a blend of the two levels whose pixels bracket its spacing."""
    coarseness = np.log2(spacing).clip(0, len(pyramid) - 1)
    finer = coarseness.astype(np.uint8)
    columns = np.empty((len(spacing), len(curve)), np.uint8)
    for level in np.flatnonzero(np.bincount(finer)).tolist():
        chosen = np.flatnonzero(finer == level)
        # A row for each sample of the curve, since NumPy is quickest along long rows.
        points = (factor[chosen].astype(np.complex64) / 2**level) * curve.astype(np.complex64)[:, None]
        points += origin[chosen].astype(np.complex64) / 2**level
        places = points.view(np.float32).reshape(len(curve), -1, 2)
        weight = (256 * (coarseness[chosen] - level)).astype(np.uint16)
        blend = _sampled(pyramid[level], places) * (256 - weight) + 128
        if weight.any():
            places *= 0.5
            blend += _sampled(pyramid[level + 1], places) * weight
        columns[chosen] = cv2.transpose((blend >> 8).astype(np.uint8))
    return columns


def _sampled(image: Gray, places: NDArray[np.float32]) -> Gray:
    return np.asarray(cv2.remap(image, places, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE))

"""Keypoints: rows of x, y, the scale σ, and the angle in degrees from +x towards +y. A pixel's centre is whole."""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import PatchmillError

Keypoints = NDArray[np.float32]
Points = NDArray[np.complexfloating[Any, Any]]
"""x + iy."""
Gray = NDArray[np.uint8]
Warp = Callable[[Points], Points]

KORNIA_SIGMAS = 6.0
"""The radius of a frame from kornia's scale-space detectors."""
KORNIA_LEVEL_RADIUS, KORNIA_LEVEL_SIGMA = 22.0, 1.35
"""`SIFTFeature` and KeyNet search each level of a pyramid at one scale. In that level's pixels, these are the radius
of every frame, and the σ that OpenCV gives to the blobs that `SIFTFeature` finds there."""


def positions(keypoints: Keypoints) -> Points:
    return np.asarray(keypoints[:, 0] + 1j * keypoints[:, 1], complex)


def keypoints_at(points: Points, sigmas: Any, degrees: Any) -> Keypoints:
    return np.stack(np.broadcast_arrays(points.real, points.imag, sigmas, degrees % 360), 1, dtype=np.float32)


def locations_of(keypoints: Keypoints) -> NDArray[np.intp]:
    """For each keypoint, the row of the first one that has the same position and scale."""
    locations = np.ascontiguousarray(keypoints[:, :3]).view(f"S{3 * keypoints.itemsize}")  # sorts faster than rows
    _, firsts, kinds = np.unique(locations.ravel(), return_index=True, return_inverse=True)
    return firsts[kinds]


def one_per_location(keypoints: Keypoints) -> Keypoints:
    return keypoints[np.flatnonzero(locations_of(keypoints) == np.arange(len(keypoints)))]


def at_first_locations(keypoints: Keypoints, most: int | None) -> Keypoints:
    """A location with several angles has a keypoint for each, and counts once."""
    if most is None:
        return keypoints
    locations = locations_of(keypoints)
    return keypoints[np.isin(locations, np.unique(locations)[:most])]


def unmasked(keypoints: Keypoints, mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Whether the mask is true at each one's nearest pixel."""
    x, y = np.floor(keypoints[:, :2] + 0.5).clip(0, np.subtract(mask.shape[::-1], 1)).astype(int).T
    return np.asarray(mask[y, x])


def homography(matrix: NDArray[np.floating[Any]]) -> Warp:
    def warp(points: Points) -> Points:
        x, y, w = matrix @ np.stack([points.real, points.imag, np.ones(len(points))])
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray((x + 1j * y) / w)

    return warp


def carried(keypoints: Keypoints, warp: Warp) -> Keypoints:
    """Where the same blobs lie in a warped image. An angle is a gradient's, so it stays normal to its edge."""
    points, gradient = positions(keypoints), np.exp(1j * np.deg2rad(keypoints[:, 3], dtype=float))
    moved = warp(points)
    across, along = warp(points + gradient) - moved, warp(points + 1j * gradient) - moved
    area = (across.conj() * along).imag
    return keypoints_at(moved, keypoints[:, 2] * np.sqrt(abs(area)), np.angle(-1j * along * np.sign(area), deg=True))


def inside(points: Points, size: tuple[int, int], margin: float = 0.0) -> NDArray[np.bool_]:
    """Whether they lie on an image of this width and height."""
    (width, height), reach = size, 0.5 - margin
    within_x = abs(points.real - (width - 1) / 2) <= (width - 1) / 2 + reach
    within_y = abs(points.imag - (height - 1) / 2) <= (height - 1) / 2 + reach
    return within_x & within_y


def keypoints_from(given: Any, scale: float | None = None) -> Keypoints:
    """From OpenCV's, from kornia's frames, or from rows of x, y, σ and optionally the angle. Without σ, `scale`."""
    if isinstance(given, list | tuple) and all(isinstance(point, cv2.KeyPoint) for point in given):
        given = _from_opencv(given)
    try:
        values = np.asarray(given.detach().cpu().float() if hasattr(given, "detach") else given, np.float32)
    except (TypeError, ValueError) as error:
        raise PatchmillError(f"the keypoints are not an array of numbers: {error}") from error
    if values.shape[-2:] == (2, 3) and (values.ndim == 3 or values.shape[:-3] == (1,)):
        values = _from_kornia(values.reshape(-1, 2, 3))
    if scale and values.shape[-1:] == (2,) and values.size // 2 in values.shape[:-1]:  # also with axes of length 1
        values = np.insert(values.reshape(-1, 2), 2, scale, 1)
    if values.ndim != 2 or values.shape[1] not in (3, 4):
        raise PatchmillError(
            f"keypoints of shape {values.shape} cannot be described; give rows of x, y, the scale σ and optionally the "
            "angle in degrees, OpenCV's keypoints, or kornia's frames of one image"
        )
    if (bad := ~(np.isfinite(values).all(1) & (values[:, 2] > 0))).any():
        row = bad.argmax()
        raise PatchmillError(f"keypoint {row} is {values[row].tolist()}, but it must be finite, with a scale above 0")
    return np.pad(values, [(0, 0), (0, 4 - values.shape[1])])


def _from_opencv(points: Sequence[cv2.KeyPoint]) -> NDArray[Any]:
    """SIFT's size is 2σ. ORB's is the side of its descriptor's window, 31 pixels of the keypoint's level."""
    of_orb = all(point.response and abs(point.size / 1.2 ** (point.octave & 255) - 31) < 0.01 for point in points)
    sigmas = 2 * KORNIA_SIGMAS if of_orb else 2  # SIFT's own window is as wide
    rows = [(*point.pt, point.size / sigmas, max(point.angle, 0)) for point in points]  # -1 is no angle
    return np.reshape(rows, (-1, 4))


def _from_kornia(frames: NDArray[np.float32]) -> Keypoints:
    """Without the frames of zeros that fill a detector's unused slots."""
    (a, b, x), (c, d, y) = frames[frames.any((1, 2))].transpose(1, 2, 0)
    radii = np.sqrt(abs(a * d - b * c))
    sigmas_in_radius = KORNIA_LEVEL_RADIUS / KORNIA_LEVEL_SIGMA if _are_of_levels(radii) else KORNIA_SIGMAS
    return keypoints_at(x + 1j * y, radii / sigmas_in_radius, np.rad2deg(np.arctan2(c, a)))


def _are_of_levels(radii: NDArray[np.float32]) -> bool:
    """Levels lie √2 apart. Their sides are rounded down, which makes their pixels slightly larger than that."""
    if len(radii) < 3 or not (np.isfinite(radii) & (radii > 0)).all():
        return False
    levels = 2 * np.log2(radii / KORNIA_LEVEL_RADIUS)
    excess = levels - np.rint(levels)
    return bool(-0.01 < excess.min() < 0.04 and excess.max() < 0.2)

"""A model's 3-D points as its photos see them: whether they lie on keypoints, and which scales and angles they get."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.photos import corners
from patchmill.ingest.photos.detector import reduction
from patchmill.ingest.photos.keypoints import Keypoints, Points, keypoints_at, positions
from patchmill.ingest.photos.linking import DEGREES, OCTAVES, PIXELS, Numbers, cheapest, degrees_apart, near_pairs
from patchmill.ingest.photos.scenes.cameras import points_of
from patchmill.ingest.photos.scenes.colmap_files import Floats, Image

USUAL_SIGMA = 2.0
"""Of SIFT's keypoints, in the reduced copy."""
BESIDE = 7
"""So many pixels away, points lie on keypoints only by chance."""


class Sightings(NamedTuple):
    """Each array has a row for each observation."""

    ids: Numbers
    points: Points
    jacobians: Floats
    """(N, 2, 3): pixels by the world's units."""
    pixels: Floats
    """The side of a pixel in the reduced copy that a detector sees."""
    radii: Floats
    """The distance from the photo's centre, in its longer sides."""

    @classmethod
    def of(cls, image: Image) -> Self:
        camera, pose, points = image.camera, image.pose.matrix(), points_of(image)
        places = image.places @ pose[:, :3].T + pose[:, 3]
        step = 1e-4 * np.linalg.norm(places, axis=1, keepdims=True)
        projected = camera.img_from_cam(places)
        moved = [camera.img_from_cam(places + step * axis) - projected for axis in pose[:, :3].T]
        jacobians = np.stack(moved, 2) / step[..., None]

        side = max(camera.width, camera.height)
        pixels = np.full(len(points), reduction([side]), float)
        radii = abs(points - complex(camera.width, camera.height) / 2) / side
        columns = image.ids, points, jacobians, pixels, radii
        return cls._make(values[np.isfinite(jacobians).all((1, 2))] for values in columns)

    def detections(self, keypoints: Keypoints, reach: float, shift: int = 0) -> Keypoints:
        """The nearest keypoint to each point, or NaN. `reach` and `shift` are in the detector's pixels."""
        points, detected = self.points + shift * self.pixels, np.full((len(self.ids), 4), np.nan, np.float32)
        i, j = near_pairs(points, positions(keypoints), reach * self.pixels)
        nearest = cheapest(i, abs(points[i] - positions(keypoints)[j]))
        detected[i[nearest]] = keypoints[j[nearest]]
        return detected


def on_keypoints(sightings: Sequence[Sightings], found: Sequence[Keypoints], shift: int = 0) -> NDArray[np.bool_]:
    """For all the photos' observations together."""
    detected = [some.detections(keypoints, 1, shift) for some, keypoints in zip(sightings, found, strict=True)]
    return np.asarray(np.isfinite(np.concatenate(detected)[:, 2]))


def fit_only_in_the_middle(sightings: Sequence[Sightings], hits: NDArray[np.bool_]) -> bool:
    """As observations do on photos with another lens distortion. On average, their views are still alike."""
    hits = hits[np.argsort(np.concatenate([some.radii for some in sightings]))]
    middle, outside = hits[: len(hits) // 10], hits[len(hits) // 2 :]
    return bool(len(middle) >= 30 and middle.mean() > max(0.25, 3 * outside.mean()))


def as_keypoints(sightings: Sequence[Sightings], found: Sequence[Keypoints], detector: str) -> Keypoints:
    """All the observations, with the scales and angles that the detector would give them. It has `found` these.

    The σ is NaN where none of the detector's would show what the track's other views do.
    """
    # Corners lie so close together that one a little further off is another's.
    reach = 1 if detector == "corners" else PIXELS
    detected = np.concatenate([some.detections(own, reach) for some, own in zip(sightings, found, strict=True)])
    every = Sightings._make(map(np.concatenate, zip(*sightings, strict=True)))
    if detector != "corners":
        return _scaled(every, detected, USUAL_SIGMA)
    keypoints = _scaled(every, detected, min(corners.SIGMAS))  # most corners are of the finest level
    octaves = abs(np.log2(every.pixels[:, None] * corners.SIGMAS / keypoints[:, 2:3]))
    nearest = every.pixels * np.take(corners.SIGMAS, octaves.argmin(1))
    keypoints[:, 2] = np.where(octaves.min(1) <= OCTAVES, nearest, np.nan)
    return keypoints


def _scaled(sightings: Sightings, detected: Keypoints, usual: float) -> Keypoints:
    """A model holds no scales or angles, so a track takes those of its median detection, and carries them in 3-D.

    A view keeps its own detection where that agrees, for the detector's noise. A track with none gets the `usual` σ.
    """
    ids, points, jacobians, pixels, _ = sightings
    tracks, known = np.unique(ids, return_inverse=True)[1], np.isfinite(detected[:, 2])
    sigmas, angles = np.where(known, detected[:, 2], usual * pixels), np.where(known, detected[:, 3], 0)
    magnifications = np.linalg.det(jacobians @ jacobians.transpose(0, 2, 1)) ** 0.25
    sizes, voters = sigmas / magnifications, np.bincount(tracks, known).astype(int)
    counts = np.bincount(tracks)
    middles = counts.cumsum() - counts + np.where(voters, voters, counts) // 2
    medians = np.lexsort((sizes, ~known, tracks))[middles]

    edges = np.stack([-np.sin(np.deg2rad(angles[medians])), np.cos(np.deg2rad(angles[medians]))], 1)
    x, y = (jacobians @ (np.linalg.pinv(jacobians[medians]) @ edges[..., None])[tracks])[..., 0].T
    their_sigmas, their_angles = sizes[medians][tracks] * magnifications, np.rad2deg(np.arctan2(y, x)) - 90
    agrees = known & (abs(np.log2(sigmas / their_sigmas)) <= OCTAVES)
    same_angle = agrees & (degrees_apart(angles, their_angles) <= DEGREES)
    return keypoints_at(points, np.where(agrees, sigmas, their_sigmas), np.where(same_angle, angles, their_angles))

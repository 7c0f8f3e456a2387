"""A COLMAP model as a scene. Its tracks are the identities."""

import os
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import DETECTED_SIDE
from patchmill.ingest.photos.colmap_library import pycolmap
from patchmill.ingest.photos.cutter import Geometry
from patchmill.ingest.photos.keypoints import Keypoints, Points, keypoints_at, positions
from patchmill.ingest.photos.linking import (
    DEGREES,
    OCTAVES,
    PIXELS,
    Numbers,
    cheapest,
    choose,
    crowded,
    degrees_apart,
    near_pairs,
)
from patchmill.ingest.photos.reading import BadPhotoError, Photo
from patchmill.ingest.photos.scenes.scene import Pair, Scene, View

Floats = NDArray[np.float64]

FIRST_PIXEL = 0.5
"""Where COLMAP has the centre that we have at 0."""
USUAL_SIGMA = 2.0
CORRECT_PIXELS = 1.5
SHARED_POINTS = 15
"""Photos with fewer in common are not scored as a pair."""


class _Sightings(NamedTuple):
    """3-D points as photos see them."""

    ids: Numbers
    points: Points
    jacobians: Floats
    """(N, 2, 3): pixels by the world's units."""
    detected: Keypoints
    """The detection at each point, or NaN."""


@dataclass
class ColmapScene(Scene):
    kind = "COLMAP model"
    model: Path
    root: Path
    """What the model's names of photos start from."""
    sizes: dict[Path, tuple[int, int]]

    @classmethod
    def within(cls, folder: Path, source: Path, photos: Path | None) -> Self | None:
        truth = sorted(file for form in ("bin", "txt") for file in folder.glob(f"*.{form}"))
        stems = {file.stem for file in truth}
        if "images" not in stems or stems.isdisjoint(("cameras", "points3D")):
            return None
        model = _open(folder)
        images = sorted(_posed(model), key=lambda image: image.name)
        if not images:
            raise PatchmillError(f"the COLMAP model {folder} has no photos with a pose")
        above = [Path(os.path.normpath(folder.joinpath(*[".."] * steps))) for steps in range(4)]
        places = [photos] if photos else [place for level in above for place in (level / "images", level)]
        root = next((place for place in places if any((place / image.name).is_file() for image in images)), None)
        if root is None:
            raise PatchmillError(
                f"the photos of the COLMAP model {folder}, such as {images[0].name}, are not in {places[0]}; give "
                "their folder with --photos"
            )
        cameras = {root / image.name: model.camera(image.camera_id) for image in images}
        sizes = {file: (camera.width, camera.height) for file, camera in cameras.items()}
        project = next((level for level in above if root.resolve().is_relative_to(level.resolve())), folder)
        path = project if project.is_relative_to(source) else source
        return cls(path, list(sizes), folder, root, sizes, truth=truth)

    def read(self, file: Path) -> Photo:
        if (photo := Photo.read(file)).size != self.sizes[file]:
            ours, theirs = ("×".join(map(str, size)) for size in (photo.size, self.sizes[file]))
            raise BadPhotoError(file, f"it is {ours}, but its camera is {theirs}; give the photos that made the model")
        return photo

    def views(self, geometry: Geometry, identities: int, rng: np.random.Generator, workers: int) -> list[View]:
        if not (found := self.detect(workers)):
            return []
        model = _open(self.model)
        images = {self.root / image.name: image for image in _posed(model)}
        sightings = [_sightings(model, images[file], keypoints) for file, keypoints in found.items()]
        every = _Sightings(*map(np.concatenate, zip(*sightings, strict=True)))
        _, tracks, seen = np.unique(every.ids, return_inverse=True, return_counts=True)
        starts = np.cumsum([len(some.ids) for some in sightings])[:-1]
        tracked = list(zip(np.split(_scaled(every, tracks), starts), np.split(tracks, starts), strict=True))

        # Each of a photo's other keypoints is a location with one view, unless a track lies there.
        locations, count = [], len(seen)
        for (keypoints, numbers), others in zip(tracked, map(geometry.distinct, found.values()), strict=True):
            locations.append((np.concatenate([keypoints, others]), np.append(numbers, count + np.arange(len(others)))))
            count += len(others)
        seen = np.pad(seen, (0, count - len(seen)), constant_values=1)
        rank, usable = seen + rng.random(count), np.ones(count, bool)
        for keypoints, numbers in locations:
            usable[numbers[crowded(keypoints, rank[numbers])]] = False
        labels = choose(seen, usable, identities, rng)
        return [
            View.of_used(file, keypoints, labels[numbers])
            for file, (keypoints, numbers) in zip(found, locations, strict=True)
        ]

    def pairs(self) -> list[Pair]:
        model = _open(self.model)
        tracks = (sorted({seen.image_id for seen in point.track.elements}) for point in model.points3D.values())
        shared = Counter(pair for track in tracks for pair in combinations(track, 2))
        pairs = []
        for ids in (ids for ids, count in shared.items() if count >= SHARED_POINTS):
            a, b = sorted(map(model.image, ids), key=lambda image: image.name)
            cameras = model.camera(a.camera_id), model.camera(b.camera_id)
            essential = pycolmap.essential_matrix_from_pose(b.cam_from_world() * a.cam_from_world().inverse())
            pairs.append(Pair(self.root / a.name, self.root / b.name, partial(_near_line, *cameras, essential)))
        return sorted(pairs, key=lambda pair: pair[:2])


def _open(folder: Path) -> pycolmap.Reconstruction:
    try:
        return pycolmap.Reconstruction(folder)
    except Exception as error:  # C++'s errors arrive as several kinds
        raise PatchmillError(f"the COLMAP model {folder} is incomplete or damaged: {error}") from error


def _posed(model: pycolmap.Reconstruction) -> list[pycolmap.Image]:
    return [image for image in model.images.values() if image.has_pose]


def _sightings(model: pycolmap.Reconstruction, image: pycolmap.Image, keypoints: Keypoints) -> _Sightings:
    camera, pose = model.camera(image.camera_id), image.cam_from_world().matrix()
    seen = {point.point3D_id: point.xy for point in image.points2D if point.has_point3D()}
    ids, xy = np.array(sorted(seen), np.intp), np.reshape([seen[id] for id in sorted(seen)], (-1, 2)) - FIRST_PIXEL
    places = np.reshape([model.point3D(id).xyz for id in ids], (-1, 3)) @ pose[:, :3].T + pose[:, 3]
    step = 1e-4 * np.linalg.norm(places, axis=1, keepdims=True)
    projected = camera.img_from_cam(places)
    moved = [camera.img_from_cam(places + step * axis) - projected for axis in pose[:, :3].T]
    jacobians = np.stack(moved, 2) / step[..., None]

    points, detected = xy[:, 0] + 1j * xy[:, 1], np.full((len(ids), 4), np.nan, np.float32)
    i, j = near_pairs(points, positions(keypoints), PIXELS * max(1, max(camera.width, camera.height) / DETECTED_SIDE))
    nearest = cheapest(i, abs(points[i] - positions(keypoints)[j]))
    detected[i[nearest]] = keypoints[j[nearest]]
    return _Sightings(*(values[np.isfinite(jacobians).all((1, 2))] for values in (ids, points, jacobians, detected)))


def _scaled(sightings: _Sightings, tracks: Numbers) -> Keypoints:
    """A model holds no scales or angles, so a track takes those of its median detection, and carries them in 3-D.

    A view keeps its own detection where that agrees, for the detector's noise. A track with none gets the usual σ.
    """
    _, points, jacobians, detected = sightings
    known = np.isfinite(detected[:, 2])
    sigmas = np.where(known, detected[:, 2], np.median(detected[known, 2]) if known.any() else USUAL_SIGMA)
    angles = np.where(known, detected[:, 3], 0)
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


def _near_line(
    a: pycolmap.Camera, b: pycolmap.Camera, essential: Any, first: Points, second: Points
) -> NDArray[np.bool_]:
    """Whether each point lies near the other's epipolar line, once the lenses' distortion is undone."""
    ours, theirs = _rays(a, first), _rays(b, second)
    in_b, in_a = ours @ essential.T, theirs @ essential
    gap = abs((theirs * in_b).sum(1))
    pixels = (camera.mean_focal_length() * gap / np.hypot(*lines.T[:2]) for camera, lines in ((a, in_a), (b, in_b)))
    return np.asarray(np.maximum(*pixels) <= CORRECT_PIXELS)


def _rays(camera: pycolmap.Camera, points: Points) -> Floats:
    undistorted = camera.cam_from_img(np.stack([points.real, points.imag], 1) + FIRST_PIXEL)
    return np.column_stack([np.asarray(undistorted, float), np.ones(len(points))])

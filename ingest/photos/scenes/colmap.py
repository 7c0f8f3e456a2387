"""A COLMAP model as a scene. Its tracks are the identities."""

from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, pairwise
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import DETECTED_SIDE
from patchmill.ingest.base.text import some_of
from patchmill.ingest.photos.colmap_library import pycolmap
from patchmill.ingest.photos.detector import detect
from patchmill.ingest.photos.keypoints import Keypoints, Points, keypoints_at, one_per_location, positions
from patchmill.ingest.photos.linking import (
    DEGREES,
    OCTAVES,
    PIXELS,
    Numbers,
    cheapest,
    choose,
    crowded,
    degrees_apart,
    lie_beside,
    near_pairs,
)
from patchmill.ingest.photos.reading import BadPhotoError, Photo
from patchmill.ingest.photos.scenes.cameras import is_scaled_from, near_epipolar_curves, points_of, reprojects, rescaled
from patchmill.ingest.photos.scenes.colmap_files import STEMS, Floats, Image, read_model
from patchmill.ingest.photos.scenes.names import PhotoFinder, levels_above, plain_name
from patchmill.ingest.photos.scenes.scene import Cutting, Pair, Scene, View
from patchmill.ingest.sources.folders import Folder

USUAL_SIGMA = 2.0
PROBES, PROBED_SIDE = 3, 800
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
    causes = (
        "Were photos rotated, mirrored, cropped, undistorted or renamed since? Give the photos that made the model, "
        "with --photos"
    )
    model: Path
    files: dict[str, Path]
    """By the model's names for them."""
    cameras: dict[Path, pycolmap.Camera]
    probes: list[Image]
    """The few that see the most points."""
    fault: PatchmillError | None
    """Why it cannot be used, which does not matter if another model has its photos."""
    ceded: Sequence[Path] = ()
    """The photos that another model has."""

    @classmethod
    def within(cls, path: Path, folder: Folder, source: Path, photos: Path | None) -> "ColmapScene | None":
        truth = [path / name for name in folder.others if name.endswith((".bin", ".txt"))]
        if len({file.stem for file in truth}.intersection(STEMS)) < 2:
            return None
        images = read_model(path)
        finder, levels = PhotoFinder([image.name for image in images]), levels_above(path)
        fault, probes = _fault_of(path, images), sorted(images, key=lambda image: -len(image.ids))[:PROBES]
        home = next((above for level, above in pairwise(levels) if level.name == "sparse"), path)

        def scene(root: Path, files: dict[str, Path], fault: PatchmillError | None) -> ColmapScene:
            project = next((level for level in levels if root.resolve().is_relative_to(level.resolve())), home)
            cameras = {files[image.name]: image.camera for image in images}
            name = project if project.is_relative_to(source) else source
            return cls(name, list(cameras), path, files, cameras, probes, fault, truth=truth)

        roots = [photos] if photos else finder.roots(path)
        choices = {tuple(files.values()): (root, files) for root in roots if (files := finder.files(root))}
        if not choices:
            root = photos or home / "images"
            fault = fault or PatchmillError(
                f"the photos of the COLMAP model {path}, such as {images[0].name[:200]}, are not in {root}; give "
                "their folder with --photos"
            )
            choices = {(): (root, {image.name: root / image.name for image in images})}
        scenes = [scene(root, files, fault) for root, files in choices.values()]
        chosen = max(scenes, key=cls.fit) if len(scenes) > 1 else scenes[0]
        chosen.marks = {path: _digest_of_points(images)}
        return chosen

    @property
    def names(self) -> set[str]:
        return set(map(plain_name, self.files))

    def without(self, names: Set[str]) -> Self:
        """Without the photos of these plain names, and so without the points that they see."""
        ceded = {file for name, file in self.files.items() if plain_name(name) in names}
        return replace(self, photos=[file for file in self.photos if file not in ceded], ceded=sorted(ceded))

    def fit(self) -> float:
        """How many of a photo's observations lie on keypoints, beyond chance. Other photos have few."""
        for image in self.probes:
            with suppress(BadPhotoError):
                photo = self.fitted(self.files[image.name], Photo.read(self.files[image.name]))
                found = positions(one_per_location(photo.to_stored(detect(photo.pixels, "sift", side=PROBED_SIDE))))
                points, pixel = points_of(rescaled(image, photo.size)), max(1, max(photo.size) / PROBED_SIDE)
                hits, chance = (len(set(near_pairs(found, points + shift * pixel, pixel)[0])) for shift in (0, 7))
                return max(1, hits - chance) * (1.25 if photo.size == (image.camera.width, image.camera.height) else 1)
        return 0

    def fitted(self, file: Path, photo: Photo) -> Photo:
        camera = self.cameras[file]
        for frame in photo, Photo(photo.pixels):  # unlike COLMAP, some programs heed EXIF's rotation
            if is_scaled_from(frame.size, camera):
                return frame
        width, height = photo.size
        raise BadPhotoError(
            file,
            f"it is {width}×{height}, but its camera is {camera.width}×{camera.height}; give the photos that made the "
            "model, at any scale",
        )

    def views(self, cutting: Cutting, rng: np.random.Generator, workers: int) -> list[View]:
        if not (found := self.detect("sift", workers)):
            return []
        images = self._images()
        sightings = [
            _sightings(rescaled(images[file], self.sizes[file]), keypoints) for file, keypoints in found.items()
        ]
        if not self.trusted:
            self._check_observations(found, sightings)
        every = _Sightings(*map(np.concatenate, zip(*sightings, strict=True)))
        _, tracks, seen = np.unique(every.ids, return_inverse=True, return_counts=True)
        starts = np.cumsum([len(some.ids) for some in sightings])[:-1]
        tracked = list(zip(np.split(_scaled(every, tracks), starts), np.split(tracks, starts), strict=True))

        # Each of a photo's other keypoints is a location with one view, unless a track lies there.
        locations, count = [], len(seen)
        for (keypoints, numbers), others in zip(tracked, map(cutting.geometry.distinct, found.values()), strict=True):
            locations.append((np.concatenate([keypoints, others]), np.append(numbers, count + np.arange(len(others)))))
            count += len(others)
        seen = np.pad(seen, (0, count - len(seen)), constant_values=1)
        rank, usable = seen + rng.random(count), np.ones(count, bool)
        for keypoints, numbers in locations:
            usable[numbers[crowded(keypoints, rank[numbers])]] = False
        labels = choose(seen, usable, cutting.identities * len(self.photos), rng)
        return [
            View.of_used(file, keypoints, labels[numbers])
            for file, (keypoints, numbers) in zip(found, locations, strict=True)
        ]

    def pairs(self) -> list[Pair]:
        images, tracks = self._images(), defaultdict(list)
        for number, file in enumerate(self.photos):
            for point in images[file].ids.tolist():
                tracks[point].append(number)
        shared = Counter(pair for track in tracks.values() for pair in combinations(track, 2))

        def is_correct(a: Path, b: Path, first: Points, second: Points) -> NDArray[np.bool_]:
            ours, theirs = (rescaled(images[file], self.sizes[file]) for file in (a, b))
            return near_epipolar_curves(ours, theirs, first, second)

        pairs = sorted((self.photos[a], self.photos[b]) for (a, b), count in shared.items() if count >= SHARED_POINTS)
        return [Pair(a, b, partial(is_correct, a, b)) for a, b in pairs]

    def _check_observations(self, found: dict[Path, Keypoints], sightings: Sequence[_Sightings]) -> None:
        """Views that are only a few pixels off still look alike, but their observations miss the keypoints."""
        if _fit_only_in_the_middle(sightings, [self.sizes[file] for file in found]):
            raise self.misfit(list(found))
        observed = {file: some.points for file, some in zip(found, sightings, strict=True)}
        if shifted := [file for file in found if lie_beside(observed[file], positions(found[file]), self.sizes[file])]:
            raise self.misfit(shifted)

    def _images(self) -> dict[Path, Image]:
        """They are read again, since those of many models would not fit in memory."""
        images = {self.files[image.name]: image for image in read_model(self.model)}
        ceded = np.concatenate([np.empty(0, int), *(images[file].ids for file in self.ceded)])
        for file, image in images.items():
            kept = reprojects(image) & ~np.isin(image.ids, ceded)
            images[file] = image._replace(ids=image.ids[kept], pixels=image.pixels[kept], places=image.places[kept])
        return images


def _fault_of(model: Path, images: Sequence[Image]) -> PatchmillError | None:
    if not any(len(image.ids) for image in images):
        return PatchmillError(
            f"the COLMAP model {model} has no tracks, so nothing says which points its photos share; add them with "
            "`colmap point_triangulator`, or give only the folder of its photos"
        )
    if astray := [image.name[:200] for image in images if 2 * reprojects(image).sum() < len(image.ids)]:
        return PatchmillError(
            f"the COLMAP model {model} does not fit itself: the 2-D points of {some_of(astray, 3)} are not where their "
            "cameras see the 3-D points. Were only its cameras rescaled, or is it damaged? Give the original model, "
            "which serves photos at any scale"
        )
    return None


def _digest_of_points(images: Sequence[Image]) -> str:
    """It stays the same when the model is undistorted, rescaled or converted."""
    places = np.concatenate([np.empty((0, 3)), *(image.places for image in images)])
    return xxhash.xxh3_128_hexdigest(np.unique(places[:, 0]).tobytes())


def _sightings(image: Image, keypoints: Keypoints) -> _Sightings:
    camera, pose, ids, points = image.camera, image.pose.matrix(), image.ids, points_of(image)
    places = image.places @ pose[:, :3].T + pose[:, 3]
    step = 1e-4 * np.linalg.norm(places, axis=1, keepdims=True)
    projected = camera.img_from_cam(places)
    moved = [camera.img_from_cam(places + step * axis) - projected for axis in pose[:, :3].T]
    jacobians = np.stack(moved, 2) / step[..., None]

    detected = np.full((len(ids), 4), np.nan, np.float32)
    i, j = near_pairs(points, positions(keypoints), PIXELS * max(1, max(camera.width, camera.height) / DETECTED_SIDE))
    nearest = cheapest(i, abs(points[i] - positions(keypoints)[j]))
    detected[i[nearest]] = keypoints[j[nearest]]
    return _Sightings(*(values[np.isfinite(jacobians).all((1, 2))] for values in (ids, points, jacobians, detected)))


def _fit_only_in_the_middle(sightings: Sequence[_Sightings], sizes: Sequence[tuple[int, int]]) -> bool:
    """As observations do on photos with another lens distortion. On average, their views are still alike."""
    radii, hits = [], []
    for (_, points, _, detected), size in zip(sightings, sizes, strict=True):
        radii.append(abs(points - complex(*size) / 2) / max(size))
        hits.append(abs(positions(detected) - points) <= max(1, max(size) / DETECTED_SIDE))
    on_keypoints = np.concatenate(hits)[np.argsort(np.concatenate(radii))]
    middle, outside = on_keypoints[: len(on_keypoints) // 10], on_keypoints[len(on_keypoints) // 2 :]
    return bool(len(middle) >= 30 and middle.mean() > max(0.25, 3 * outside.mean()))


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

"""A COLMAP model as a scene. Its tracks are the identities."""

from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, pairwise
from pathlib import Path
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from patchmill.ingest.base.detectors import DETECTORS
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import KEYPOINTS
from patchmill.ingest.base.text import some_of
from patchmill.ingest.photos.colmap_library import pycolmap
from patchmill.ingest.photos.detector import detect, reduction
from patchmill.ingest.photos.keypoints import Keypoints, Points, one_per_location, positions
from patchmill.ingest.photos.linking import lie_beside, near_pairs
from patchmill.ingest.photos.reading import BadPhotoError, Photo
from patchmill.ingest.photos.scenes.cameras import is_scaled_from, near_epipolar_curves, points_of, reprojects, rescaled
from patchmill.ingest.photos.scenes.colmap_files import STEMS, Image, read_model
from patchmill.ingest.photos.scenes.names import PhotoFinder, levels_above, plain_name
from patchmill.ingest.photos.scenes.scene import Cutting, Pair, Scene, View
from patchmill.ingest.photos.scenes.sightings import (
    BESIDE,
    Sightings,
    as_keypoints,
    fit_only_in_the_middle,
    on_keypoints,
)
from patchmill.ingest.photos.scenes.tracked import Tracked, views_of_tracks
from patchmill.ingest.sources.folders import Folder

OWN_SHARE = 0.25
"""A detector made a model if more of its observations than this lie on its keypoints, beyond chance."""
PROBES, PROBED_SIDE = 3, 800
SHARED_POINTS = 15
"""Photos with fewer in common are not scored as a pair."""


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
                points = points_of(rescaled(image, photo.size))
                hits = max(1, *(_hits_beyond_chance(points, photo, detector) for detector in DETECTORS))
                return hits * (1.25 if photo.size == (image.camera.width, image.camera.height) else 1)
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
        by_detector = self.detect([cutting.detector] if self.trusted else DETECTORS, workers)
        if not (found := by_detector[cutting.detector]):
            return []
        images = self._images()
        sightings = [Sightings.of(rescaled(images[file], self.frames[file].size)) for file in found]
        if not self.trusted:
            self._check_observations(list(found), sightings, [list(some.values()) for some in by_detector.values()])
        observed = as_keypoints(sightings, list(found.values()), cutting.detector)
        each = np.split(observed, np.cumsum([len(some.ids) for some in sightings])[:-1])

        photos = []
        for (file, detected), keypoints, some in zip(found.items(), each, sightings, strict=True):
            has_scale, others = np.isfinite(keypoints[:, 2]), cutting.geometry.distinct(detected)
            keypoints, ids = keypoints[has_scale], some.ids[has_scale]
            kept, free = np.split(self.unmasked(file, np.concatenate([keypoints, others])), [len(ids)])
            photos.append(Tracked(file, keypoints[kept], ids[kept], others[free][:KEYPOINTS]))
        return views_of_tracks(photos, cutting.identities * len(self.photos), rng)

    def own_names(self) -> dict[str, Path]:
        return {name: file for name, file in self.files.items() if file not in self.ceded}

    def pairs(self) -> list[Pair]:
        images, tracks = self._images(), defaultdict(list)
        for number, file in enumerate(self.photos):
            for point in images[file].ids.tolist():
                tracks[point].append(number)
        shared = Counter(pair for track in tracks.values() for pair in combinations(track, 2))

        def is_correct(a: Path, b: Path, first: Points, second: Points) -> NDArray[np.bool_]:
            ours, theirs = (rescaled(images[file], self.frames[file].size) for file in (a, b))
            return near_epipolar_curves(ours, theirs, first, second)

        pairs = sorted((self.photos[a], self.photos[b]) for (a, b), count in shared.items() if count >= SHARED_POINTS)
        return [Pair(a, b, partial(is_correct, a, b)) for a, b in pairs]

    def _check_observations(
        self, files: list[Path], sightings: Sequence[Sightings], by_detector: Sequence[Sequence[Keypoints]]
    ) -> None:
        """Views that are only a few pixels off still look alike, but their observations miss the keypoints.

        The detector that made the model judges that, and all do if none clearly made it. On a regular pattern, the
        keypoints of one may well lie beside those of another.
        """
        hits = [on_keypoints(sightings, found) for found in by_detector]
        chances = [on_keypoints(sightings, found, BESIDE) for found in by_detector]
        excess = np.sum(hits, 1) - np.sum(chances, 1)
        is_own = excess.max() > OWN_SHARE * len(hits[0])
        # Corners prefer the middle of a photo, so they would meet any other detector's points mostly there.
        if fit_only_in_the_middle(sightings, hits[excess.argmax() if is_own else DETECTORS.index("sift")]):
            raise self.misfit(files)
        for judge in [excess.argmax()] if is_own else range(len(by_detector)):
            photos = zip(files, sightings, by_detector[judge], strict=True)
            shifted = [
                file
                for file, some, found in photos
                if lie_beside(some.points, positions(found), self.frames[file].size)
            ]
            if shifted:
                raise self.misfit(shifted)

    def _images(self) -> dict[Path, Image]:
        """They are read again, since those of many models would not fit in memory."""
        images = {self.files[image.name]: image for image in read_model(self.model)}
        ceded = np.concatenate([np.empty(0, int), *(images[file].ids for file in self.ceded)])
        for file, image in images.items():
            kept = reprojects(image) & ~np.isin(image.ids, ceded)
            images[file] = image._replace(ids=image.ids[kept], pixels=image.pixels[kept], places=image.places[kept])
        return images


def _hits_beyond_chance(points: Points, photo: Photo, detector: str) -> int:
    found = positions(one_per_location(photo.to_stored(detect(photo.pixels, detector, side=PROBED_SIDE))))
    pixel = reduction(photo.size, PROBED_SIDE)
    hits, chance = (len(set(near_pairs(found, points + shift * pixel, pixel)[0])) for shift in (0, BESIDE))
    return hits - chance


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

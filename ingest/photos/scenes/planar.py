"""Scenes whose views are related by homographies: real sequences, and a photo with warps of itself."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.text import read_text
from patchmill.ingest.photos.cutter import Geometry
from patchmill.ingest.photos.detector import detect_to_link, reduced, rescaling
from patchmill.ingest.photos.keypoints import (
    Keypoints,
    Points,
    carried,
    homography,
    inside,
    positions,
)
from patchmill.ingest.photos.linking import choose, crowded, lie_beside, link
from patchmill.ingest.photos.reading import Photo
from patchmill.ingest.photos.scenes.scene import Cutting, Pair, Scene, View
from patchmill.ingest.photos.warps import another_view
from patchmill.ingest.sources.folders import Folder

Matrix = NDArray[np.floating[Any]]

WARPS = 5
CORRECT_PIXELS = 3.0
MOST_ZOOM = 12
"""Beyond it, keypoints fall so close together that each could be linked to any."""
LAYOUTS = {r"H1to(\d+)p(?:\.txt)?": "img{}", r"H_1_(\d+)(?:\.txt)?": "{}"}
"""Oxford's and HPatches': a homography's file, and the stem of the photo that it leads to."""


@dataclass
class SequenceScene(Scene):
    kind = "sequence"
    causes = (
        "A homography must lead from the first photo to the other, in their pixels as they are stored: was it inverted "
        "or transposed, or were photos resized, cropped, rotated or renamed? Mend it or leave it out"
    )
    homographies: dict[Path, Matrix]
    """From the first photo to each."""

    @classmethod
    def within(cls, path: Path, folder: Folder, photos: Container[Path]) -> Self | None:
        """`photos` are the images that are no masks or the like."""
        for pattern, stem in LAYOUTS.items():
            matches = filter(None, (re.fullmatch(pattern, name) for name in folder.others))
            files = dict(sorted((int(match[1]), path / match[0]) for match in matches))
            if files:
                matrices = {1: np.eye(3)} | {number: _read_homography(file) for number, file in files.items()}
                named = (_photo_named(stem.format(number), path, folder, photos) for number in matrices)
                homographies = dict(zip(named, matrices.values(), strict=True))
                return cls(path, list(homographies), homographies, truth=list(files.values()))
        return None

    def views(self, cutting: Cutting, rng: np.random.Generator, workers: int) -> list[View]:
        # Corners lie so close together that a shifted one often meets another, so SIFT's keypoints judge.
        by_detector = self.detect({cutting.detector, cutting.detector if self.trusted else "sift"}, workers)
        if not (found := by_detector[cutting.detector]):
            return []
        back = {file: np.linalg.inv(self.homographies[file]) for file in found}
        for file, keypoints in found.items():
            zooms = carried(keypoints, homography(back[file]))[:, 2] / keypoints[:, 2]
            found[file] = keypoints[(zooms > 1 / MOST_ZOOM) & (zooms < MOST_ZOOM)]
            if len(found[file]) < len(keypoints) / 2:
                raise PatchmillError(
                    f"the homography of {file} does not fit it: it scales most of the photo by more than {MOST_ZOOM} "
                    "times. Was it transposed? Its last row must be the perspective, as in 0 0 1"
                )
        first = self.photos[0]
        if first in found and not self.trusted:
            there = {file: homography(back[file])(positions(by_detector["sift"][file])) for file in found}
            if shifted := [file for file in found if lie_beside(there[file], there[first], self.frames[first].size)]:
                raise self.misfit(shifted)
        identities = cutting.identities * len(self.photos)
        kept = [keypoints[self.unmasked(file, keypoints)] for file, keypoints in found.items()]
        return _linked(list(found), kept, list(back.values()), cutting.geometry, identities, rng)

    def pairs(self) -> list[Pair]:
        first, *others = self.photos
        return [Pair(first, other, partial(_lands_near, self.homographies[other])) for other in others]


class WarpedPhoto(Scene):
    kind = "photo"

    def views(self, cutting: Cutting, rng: np.random.Generator, workers: int) -> list[View]:
        if (image := self.of_each(lambda _, photo: reduced(photo.pixels), 1).get(self.path)) is None:
            return []
        images, back = zip((image, np.eye(3)), *(another_view(image, rng) for _ in range(WARPS)), strict=True)
        found = []
        for view, matrix in zip(images, back, strict=True):
            keypoints = detect_to_link(view, cutting.detector)
            found.append(keypoints[inside(homography(matrix)(positions(keypoints)), (image.shape[1], image.shape[0]))])
        if self.masks:  # all views at once, so that the mask is decoded once
            frame, views = self.frames[self.path], zip(found, back, strict=True)
            in_image = np.concatenate([carried(own, homography(matrix)) for own, matrix in views])
            kept = self.unmasked(self.path, frame.to_stored(carried(in_image, rescaling(image, frame.pixels))))
            each = np.split(kept, np.cumsum(list(map(len, found)))[:-1])
            found = [keypoints[own] for keypoints, own in zip(found, each, strict=True)]
        if not len(found[0]):  # the warps' keypoints are then only the steps of their light
            return []
        return _linked(list(map(Photo, images)), found, back, cutting.geometry, cutting.identities, rng)


def _linked(
    photos: Sequence[Path | Photo],
    found: Sequence[Keypoints],
    back: Sequence[Matrix],
    geometry: Geometry,
    identities: int,
    rng: np.random.Generator,
) -> list[View]:
    """`back` leads from each photo to the scene's own frame."""
    found = [geometry.distinct(keypoints) for keypoints in found]
    in_scene = [carried(keypoints, homography(matrix)) for keypoints, matrix in zip(found, back, strict=True)]
    pixels = [there[:, 2] / here[:, 2] for there, here in zip(in_scene, found, strict=True)]
    location_of, locations = link(in_scene, pixels, oriented=not geometry.log_polar)
    seen = np.bincount(location_of)
    labels = choose(seen, ~crowded(locations, seen + rng.random(len(seen))), identities, rng)[location_of]
    each = np.split(labels, np.cumsum([len(keypoints) for keypoints in found])[:-1])
    return [View.of_used(photo, keypoints, own) for photo, keypoints, own in zip(photos, found, each, strict=True)]


def _lands_near(matrix: Matrix, first: Points, second: Points) -> NDArray[np.bool_]:
    return abs(homography(matrix)(first) - second) <= CORRECT_PIXELS


def _read_homography(file: Path) -> Matrix:
    try:
        matrix = np.array(read_text(file).split(), float).reshape(3, 3)
        if np.isfinite(matrix).all() and np.linalg.matrix_rank(matrix) == 3:
            return matrix
    except ValueError:
        pass
    raise PatchmillError(f"{file} is no homography; it must hold the nine numbers of an invertible matrix, and spaces")


def _photo_named(stem: str, path: Path, folder: Folder, photos: Container[Path]) -> Path:
    names = [name for name in folder.images if Path(name).stem.lower() == stem]
    names = [name for name in names if path / name in photos] or names
    if len(names) != 1:
        has = f"both {' and '.join(names)}" if names else "none"
        raise PatchmillError(f"the homographies in {path} need one photo named {stem}, but it has {has}")
    return path / names[0]

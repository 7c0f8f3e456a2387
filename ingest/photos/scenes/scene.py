"""What `cut` and `eval` ask of a scene."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.text import composed, printable
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.photos.cutter import Geometry
from patchmill.ingest.photos.detector import detect
from patchmill.ingest.photos.keypoints import Keypoints, Points
from patchmill.ingest.photos.linking import UNUSED, Numbers
from patchmill.ingest.photos.reading import BadPhotoError, Photo


class View(NamedTuple):
    """The patches to cut from one image. A large scene's photos do not fit in memory, so each is read again."""

    photo: Path | Photo
    keypoints: Keypoints
    """In the stored frame."""
    labels: Numbers

    @classmethod
    def of_used(cls, photo: Path | Photo, keypoints: Keypoints, labels: Numbers) -> Self:
        used = labels != UNUSED
        return cls(photo, keypoints[used], labels[used])


class Pair(NamedTuple):
    """Two photos, and a test of whether matches between them are correct. Points are in the stored frames."""

    first: Path
    second: Path
    is_correct: Callable[[Points, Points], NDArray[np.bool_]]


@dataclass
class Scene(ABC):
    kind: ClassVar[str]
    path: Path
    """The photo or folder that it is named after."""
    photos: list[Path]
    truth: list[Path] = field(default_factory=list, kw_only=True)
    """The files that relate its photos."""
    bad: dict[Path, BadPhotoError] = field(default_factory=dict, kw_only=True)
    """The photos that it had to do without."""

    @abstractmethod
    def views(self, geometry: Geometry, identities: int, rng: np.random.Generator, workers: int) -> list[View]:
        """With at most so many `identities`."""

    def board(self, source: Path) -> str:
        """Its name, among the scenes of `source`."""
        return composed(printable("/".join(self.path.relative_to(source).parts) or source.resolve().name))

    def pairs(self) -> list[Pair]:
        return []

    def read(self, file: Path) -> Photo:
        return Photo.read(file)

    def detect(self, workers: int) -> dict[Path, Keypoints]:
        """The keypoints of each photo that can be read, in its stored frame."""

        def attempt(file: Path) -> Keypoints | None:
            try:
                photo = self.read(file)
                return photo.to_stored(detect(photo.pixels))
            except BadPhotoError as error:
                self.bad[file] = error
                return None

        found = zip(self.photos, ordered_map(attempt, self.photos, workers), strict=True)
        return {file: keypoints for file, keypoints in found if keypoints is not None}

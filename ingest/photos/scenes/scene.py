"""What `cut` and `eval` ask of a scene."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.text import composed, printable, some_of
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.build.likeness import Read, misfits
from patchmill.ingest.corpus.scenes import is_among
from patchmill.ingest.photos.cutter import Geometry, cut
from patchmill.ingest.photos.detector import detect_to_link
from patchmill.ingest.photos.keypoints import Gray, Keypoints, Points, unmasked
from patchmill.ingest.photos.linking import UNUSED, Numbers
from patchmill.ingest.photos.looks import look_of
from patchmill.ingest.photos.masks import Masks
from patchmill.ingest.photos.reading import BadPhotoError, Photo

Result = TypeVar("Result")

INNER_RINGS = 5 / 8
"""The share of a log-polar patch that is checked. A geometry that is a little off leaves the outer rings alike."""


@dataclass(frozen=True, kw_only=True)
class Cutting:
    """What decides a scene's patches, besides the scene."""

    geometry: Geometry
    detector: str
    identities: int
    """At most, for each of its photos."""
    seed: int = 0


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
    causes: ClassVar[str] = ""
    """Why photos may not fit its geometry, and the remedy."""
    path: Path
    """The photo or folder that it is named after."""
    photos: list[Path]
    truth: list[Path] = field(default_factory=list, kw_only=True)
    """The files that relate its photos."""
    bad: dict[Path, BadPhotoError] = field(default_factory=dict, kw_only=True)
    """The photos that it had to do without."""
    trusted: bool = field(default=False, kw_only=True)
    """The user vouches for its geometry."""
    masks: Masks | None = field(default=None, kw_only=True)
    frames: dict[Path, Photo] = field(default_factory=dict, kw_only=True)
    """Each photo that has been read, but blank: it has the size and the orientation, and takes no memory."""
    marks: dict[Path, str] = field(default_factory=dict, kw_only=True)
    """The look of each of those, and whatever else it is known by."""
    digests: list[str] = field(default_factory=list, kw_only=True)
    """Of each photo's bytes."""
    spare: list[int] = field(default_factory=list, kw_only=True)
    """If it is never to be held out whole, the identities that may validate in its place, in the order of choice."""

    @abstractmethod
    def views(self, cutting: Cutting, rng: np.random.Generator, workers: int) -> list[View]:
        """What to cut from each photo that can be read, or from each warp of one."""

    def board(self, source: Path) -> str:
        """Its name, among the scenes of `source`."""
        return composed(printable("/".join(self.path.relative_to(source).parts) or source.resolve().name))

    def own_names(self) -> dict[str, Path]:
        """Its photos, by the names that its own files have for them."""
        return {}

    def pairs(self) -> list[Pair]:
        return []

    def read(self, file: Path) -> Photo:
        photo = self.fitted(file, Photo.read(file))
        if file not in self.frames and (look := look_of(photo.pixels)):
            self.marks[file] = look
        self.frames[file] = Photo(np.broadcast_to(np.uint8(0), photo.pixels.shape), photo.orientation)
        return photo

    def fitted(self, file: Path, photo: Photo) -> Photo:
        """The photo in the frame that the scene's geometry refers to."""
        return photo

    def patches(self, views: Sequence[View], geometry: Geometry, workers: int) -> Iterator[Gray]:
        def of(view: View) -> Gray:
            photo = view.photo if isinstance(view.photo, Photo) else self.read(view.photo)
            return cut(photo.pixels, photo.to_upright(view.keypoints), geometry)

        return ordered_map(of, views, workers)

    def check(self, labels: Numbers, counts: Sequence[int], read: Read, geometry: Geometry) -> None:
        """Refuse photos that show other things than its geometry says. Each sound one has so many of the patches."""
        if self.trusted or not self.truth:
            return
        photos = [photo for photo in self.photos if photo not in self.bad]
        origins = np.arange(len(counts)).repeat(counts)
        columns = math.ceil(INNER_RINGS * geometry.shape[1]) if geometry.log_polar else None
        if wrong := misfits(labels, origins, lambda rows: read(rows)[..., :columns], geometry.log_polar):
            raise self.misfit([photos[number] for number in wrong])

    def misfit(self, photos: Sequence[Path]) -> PatchmillError:
        return PatchmillError(
            f"the {self.kind} {self.truth[0].parent} does not fit {some_of(list(map(str, photos)), 3)}: where it says "
            f"that two photos show the same point, they do not. {self.causes}. --trust-identities takes it as it is"
        )

    def of_each(self, work: Callable[[Path, Photo], Result], workers: int) -> dict[Path, Result]:
        """The result for each photo that can be read and masked."""

        def attempt(file: Path) -> Result | None:
            try:
                photo = self.read(file)
                self.unmasked(file, np.empty((0, 4), np.float32))  # a bad mask makes a bad photo
                return work(file, photo)
            except BadPhotoError as error:
                self.bad[file] = error
                return None

        results = ordered_map(attempt, self.photos, workers) if workers > 1 else map(attempt, self.photos)
        return {file: result for file, result in zip(self.photos, results, strict=True) if result is not None}

    def detect(self, detectors: Collection[str], workers: int) -> dict[str, dict[Path, Keypoints]]:
        """For each detector, the keypoints of each photo that can be read, in its stored frame."""

        def of(_: Path, photo: Photo) -> dict[str, Keypoints]:
            return {name: photo.to_stored(detect_to_link(photo.pixels, name)) for name in detectors}

        found = self.of_each(of, workers)
        return {name: {file: own[name] for file, own in found.items()} for name in detectors}

    def unmasked(self, file: Path, keypoints: Keypoints) -> NDArray[np.bool_]:
        """Which of these may be cut. They are in the stored frame of a photo that has been read."""
        frame = self.frames[file]
        try:
            mask = self.masks.read(file, frame) if self.masks else None
        except BadPhotoError as error:
            raise BadPhotoError(file, f"its mask {error}") from error
        return np.ones(len(keypoints), bool) if mask is None else unmasked(frame.to_upright(keypoints), mask)


def copies_in(scenes: Iterable[Scene]) -> list[Path]:
    """Of the photos that have been read, those that look the same as a larger one, or an earlier one of their size."""
    photos = [(scene, file) for scene in scenes for file in scene.photos if file in scene.marks]
    sizes = {file: scene.frames[file].pixels.size for scene, file in photos if file not in scene.bad}
    marks = {file: scene.marks[file] for scene, file in photos}
    looks, copies = list[int](), []
    for file in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if is_among(marks[file], looks):
            copies.append(file)
        else:
            looks.append(int(marks[file], 16))
    return copies

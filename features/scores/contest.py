"""The terms on which `eval` compares models on photos, with ground truth or without."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from patchmill.features.baselines import BASELINES, SIFT_WINDOW, RootSift
from patchmill.features.describing import Describer
from patchmill.features.model import Model
from patchmill.ingest.corpus.manifest import Radii
from patchmill.ingest.corpus.scenes import share_a_photo
from patchmill.ingest.photos.cutter import Geometry
from patchmill.ingest.photos.detector import detect
from patchmill.ingest.photos.keypoints import Keypoints, locations_of
from patchmill.ingest.photos.masks import Masks
from patchmill.ingest.photos.reading import Photo
from patchmill.ingest.photos.scenes.scene import Scene
from patchmill.ingest.photos.staging import content_of
from patchmill.ingest.sources.images.channels import Mask

PHOTOS_KEPT = 32
"""The features of so many photos are in memory at a time."""
RAW_PATCH = Geometry((16, 16), (0, SIFT_WINDOW / 2))
"""What the baseline `pixels` sees of a photo: RootSIFT's window."""


@dataclass(frozen=True)
class Contest:
    describers: Sequence[Describer]
    learnt: Mapping[str, Sequence[str]]
    """The marks of the photos that each model was trained on."""
    masks: Masks | None
    max_pairs: int
    max_keypoints: int
    max_side: int

    @classmethod
    def of(
        cls,
        models: Sequence[Model],
        learnt: Mapping[str, Sequence[str]],
        masks: Masks | None,
        max_pairs: int,
        max_keypoints: int,
        max_side: int,
        detector: str | None,
        radii: Radii | None,
    ) -> Self:
        """`radii` are for the models that record none, if there are any. Baselines ignore those and `detector`."""
        trained = [model for model in models if model.name not in BASELINES or model.checkpoint]
        lacking = [model for model in trained if model.radii is None] or trained

        def describer(model: Model) -> Describer:
            if model in trained:
                return Describer.of(model, max_keypoints, max_side, detector, radii if model in lacking else None)
            return Describer(model, None if isinstance(model, RootSift) else RAW_PATCH, "sift", max_keypoints, max_side)

        return cls(list(map(describer, models)), learnt, masks, max_pairs, max_keypoints, max_side)

    def mask(self, file: Path, photo: Photo) -> Mask | None:
        return self.masks.read(file, photo) if self.masks else None

    def detect(self, photo: Photo, detector: str, mask: Mask | None) -> Keypoints:
        """The budget is one of locations, so SIFT's further angles cost it nothing."""
        return photo.to_stored(detect(photo.pixels, detector, self.max_keypoints, self.max_side, mask))

    def learners(self, scenes: Iterable[Scene]) -> list[str]:
        """The models that were trained on any photo of these scenes, which have been read."""
        if not any(self.learnt.values()):
            return []
        marks = [mark for scene in scenes for mark in (content_of(scene), *scene.digests, *scene.marks.values())]
        return [name for name, theirs in self.learnt.items() if share_a_photo(marks, theirs)]


def count_locations(keypoints: Keypoints, rows: NDArray[np.integer[Any]]) -> int:
    """A location that is matched at several angles counts once."""
    return len(np.unique(locations_of(keypoints)[rows]))

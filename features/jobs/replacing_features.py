"""What would be lost if a new feature file took the place of an old one."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from patchmill.features.files.hloc import FEATURE_ARRAYS, FeatureFile
from patchmill.features.files.keeping import sealed_item
from patchmill.features.files.model_record import SAME_DISTANCE, is_same_model
from patchmill.features.files.storage import DAMAGE, Record
from patchmill.features.jobs.replacing import narrower, once
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.outputs import Loss
from patchmill.ingest.base.text import some_of
from patchmill.ingest.photos.keypoints import Keypoints
from patchmill.ingest.photos.reading import Photo

Successors = Mapping[str | None, list[str]]
"""For a photo's name in the old file, the names that it may have in the new one."""

SAMPLED = 8


@dataclass(frozen=True)
class Replacement:
    """The new file."""

    record: Record
    files: Mapping[str, Path]
    contents: Mapping[str, str]
    """The digests of the photos that it will hold."""
    describe: Callable[[Photo, Keypoints], NDArray[np.float32]]

    @property
    def loss(self) -> Loss:
        return once(self._loss)

    def _loss(self, path: Path) -> str | None:
        with closing(FeatureFile(path)) as old:
            if old.keys != {f"{name}/{key}" for name in old.names for key in FEATURE_ARRAYS}:
                return "holds features that another program wrote"
            successors = defaultdict(list)
            for name in self.contents:
                parts = PurePosixPath(name).parts  # beside a second folder, a photo's name gains that of its own
                for start in range(len(parts)):
                    successors[old.find("/".join(parts[start:]))].append(name)
            if others := [name for name in old.names if name not in successors]:
                return f"holds the features of other photos: {some_of(others)}"
            if old.model and not is_same_model(old.model, self.record["model"]):
                return f"holds the features of {old.model['name']}, which was another model or checkpoint"
            judge = self._by_digests if old.model else self._by_samples
            return self._by_settings(old.record) or judge(old, successors)

    def _by_settings(self, old: Record) -> str | None:
        if lack := narrower(old, self.record):
            return lack
        if old.get("masked") and not self.record["masked"]:
            return "was made with --masks"
        if old.get("source", self.record["source"]) != self.record["source"]:
            return "holds other keypoints"
        if "detector" not in old.get("settings", {}) and self.record["settings"].get("detector") == "corners":
            return "holds SIFT's keypoints, and the new file would have corners"
        return None

    def _by_digests(self, old: FeatureFile, successors: Successors) -> str | None:
        """A photo has changed if its folder is the same, by its place or by half of its photos. Else it is another."""
        if edited := [name for name in old.names if _is_edited(old, name)]:
            return f"holds features that another program wrote or changed: {some_of(edited)}"
        changed = [
            name
            for name in old.names
            if not any(self.contents[new] in old.photo_digests(name) for new in successors[name])
        ]
        if old.record["photos"] != self.record["photos"] and len(changed) > len(old.names) / 2:
            return f"holds the features of other photos of the same names, from another folder: {some_of(changed)}"
        return None

    def _by_samples(self, old: FeatureFile, successors: Successors) -> str | None:
        """Version 1 records neither its photos nor its model, so a few keypoints of each are described again."""
        for name in old.names:
            if not any(self._is_made_again(old, name, self.files[new]) for new in successors[name]):
                return f"holds other descriptors of {name}, by another model or checkpoint, or of another photo"
        return None

    def _is_made_again(self, old: FeatureFile, name: str, file: Path) -> bool:
        try:
            photo = Photo.read(file)
            keypoints = old.keypoints(name, photo, None)
        except PatchmillError:
            return False
        some = np.linspace(0, len(keypoints) - 1, min(SAMPLED, len(keypoints))).astype(int)
        ours, theirs = self.describe(photo, keypoints[some]), old.descriptors(name, len(keypoints))[some]
        return ours.shape == theirs.shape and bool((np.linalg.norm(ours - theirs, axis=1) < SAME_DISTANCE).all())


def _is_edited(old: FeatureFile, name: str) -> bool:
    with suppress(*DAMAGE):  # what cannot be read is no loss
        return sealed_item(old.file[name]) is None
    return False

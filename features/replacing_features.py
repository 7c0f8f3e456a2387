"""What would be lost if a new feature file took the place of an old one."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from patchmill.features.hloc import FEATURE_ARRAYS, FeatureFile
from patchmill.features.replacing import narrower, once
from patchmill.features.storage import Record
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.outputs import Loss
from patchmill.ingest.base.text import some_of
from patchmill.ingest.photos.keypoints import Keypoints
from patchmill.ingest.photos.reading import Photo

Describe = Callable[[Photo, Keypoints], NDArray[np.float32]]

SAMPLED, SAME_COSINE = 8, 0.995
"""A run and its exported file agree by more than this, at any precision."""


def features_loss(record: Record, files: Mapping[str, Path], describe: Describe) -> Loss:
    """Names cannot tell one photo or model from another, so a few of each photo's keypoints are described again."""

    def is_made_again(old: FeatureFile, name: str, file: Path) -> bool:
        try:
            photo = Photo.read(file)
            keypoints = old.keypoints(name, photo, None)
        except PatchmillError:
            return False
        some = np.linspace(0, len(keypoints) - 1, min(SAMPLED, len(keypoints))).astype(int)
        ours, theirs = describe(photo, keypoints[some]), old.descriptors(name, len(keypoints))[some]
        return ours.shape == theirs.shape and bool((np.square(ours - theirs).sum(1) < 2 * (1 - SAME_COSINE)).all())

    def loss(path: Path) -> str | None:
        with closing(FeatureFile(path)) as old:
            if old.keys != {f"{name}/{key}" for name in old.names for key in FEATURE_ARRAYS}:
                return "holds features that another program wrote"
            successors = defaultdict(list)
            for name, file in files.items():
                parts = PurePosixPath(name).parts  # beside a second folder, a photo's name gains that of its own
                for start in range(len(parts)):
                    successors[old.find("/".join(parts[start:]))].append(file)
            if others := [name for name in old.names if name not in successors]:
                return f"holds the features of other photos: {some_of(others)}"
            theirs, ours = old.record.get("model", {}).get("name"), record["model"]["name"]
            if lack := narrower(old.record, record):
                return lack if theirs in (None, ours) else f"holds the features of {theirs}: it {lack}"
            if old.record.get("source", record["source"]) != record["source"]:
                return "holds other keypoints"
            if "detector" not in old.record.get("settings", {}) and record["settings"].get("detector") == "corners":
                return "holds SIFT's keypoints, and the new file would have corners"
            for name in old.names:
                if not any(is_made_again(old, name, file) for file in successors[name]):
                    return f"holds other descriptors of {name}, by another model or checkpoint, or of another photo"
        return None

    return once(loss)

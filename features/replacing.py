"""What would be lost if a new feature file or match file took the place of an old one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import cache
from pathlib import Path, PurePosixPath

import h5py
import numpy as np
from numpy.typing import NDArray

from patchmill.features.hloc import FEATURE_ARRAYS, MATCH_ARRAYS, FeatureFile, Pair, match_arrays, pair_key
from patchmill.features.neighbours import Matches
from patchmill.features.storage import VERSION, Record, keys_of, record_of
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.outputs import FOREIGN, Loss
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
            if narrower := _narrower(old.record, record):
                return narrower if theirs in (None, ours) else f"holds the features of {theirs}: it {narrower}"
            if old.record.get("source", record["source"]) != record["source"]:
                return "holds other keypoints"
            if "detector" not in old.record.get("settings", {}) and record["settings"].get("detector") == "corners":
                return "holds SIFT's keypoints, and the new file would have corners"
            for name in old.names:
                if not any(is_made_again(old, name, file) for file in successors[name]):
                    return f"holds other descriptors of {name}, by another model or checkpoint, or of another photo"
        return None

    return _once(loss)


def matches_loss(record: Record, pairs: Callable[[], Iterable[Pair]], match: Callable[[Pair], Matches]) -> Loss:
    """Matches mean nothing without their feature file, so those of an earlier file of the same name are no loss."""

    def loss(path: Path) -> str | None:
        with h5py.File(path, locking=False) as old:
            theirs, keys = record_of(old), keys_of(old)
            groups = sorted({key.rpartition("/")[0] for key in keys})
            if theirs["version"] > VERSION or set(keys) != {f"{g}/{key}" for g in groups for key in MATCH_ARRAYS}:
                return FOREIGN
            if any(old[group]["matches0"].dtype != np.int32 for group in groups):
                return "holds another matcher's matches"
            ours = {pair_key(names): names for pair in pairs() for names in (pair, (pair[1], pair[0]))}
            if others := [group for group in groups if group not in ours]:
                return f"holds the matches of other pairs: {some_of(others)}"
            if (narrower := _narrower(theirs, record)) or theirs.get("source") == record["source"]:
                return narrower
            for group in groups:
                partners, scores = (old[group][key][()] for key in MATCH_ARRAYS)
                if (kept := partners >= 0).any():
                    again, again_scores = match_arrays(len(partners), match(ours[group]))
                    is_same = (again == partners) & np.isclose(again_scores, scores, atol=1e-4)
                    return None if is_same[kept].all() else "holds the matches of other features or another matcher"
        return None

    return _once(loss)


def _narrower(old: Record, new: Record) -> str | None:
    """More keypoints, a higher ratio and no verification all keep what there was. Other changes do not."""
    for name, value in old.get("settings", {}).items():
        ours = new["settings"].get(name)
        widens = ours is not None and name in ("max_keypoints", "ratio") and ours > value
        if ours != value and not widens and (name, ours) != ("verify", False):
            flag = f"--no-{name}" if value is False else f"--{name.replace('_', '-')} {value}"
            return f"was made with {flag}, and the new file would lack some of what it holds"
    return None


def _once(loss: Loss) -> Loss:
    """The check is repeated when the new file takes its name, but an unchanged file need not be read again."""
    remembered = cache(lambda path, *_: loss(path))
    return lambda path: remembered(path, path.stat().st_ino, path.stat().st_ctime_ns, path.stat().st_size)

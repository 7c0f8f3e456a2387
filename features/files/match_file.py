"""hloc's file of matches: a group for each pair of photos."""

import json
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchmill.features.files.hloc import FeatureFile
from patchmill.features.files.storage import Item, noticing_damage, open_input
from patchmill.features.pairs import Pair
from patchmill.features.pairs.neighbours import Matches
from patchmill.features.pairs.verifying import Cameras
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.photos.colmap_library import pycolmap

ARRAYS = "matches0", "matching_scores0"
FEATURES = "patchmill_features"
"""An attribute of a pair's group, with the digests of its two photos' features."""
OUTLIERS, GEOMETRY = "@patchmill_outliers", "@patchmill_geometry"
"""With these two, a later run can write the pair to a database without matching it again."""
ESTIMATED_CAMERAS = "camera1", "camera2"


def pair_key(names: Pair) -> str:
    return "/".join(name.replace("/", "-") for name in names)


def matches_item(digests: tuple[str, str], first_keypoints: int, matches: Matches) -> Item:
    """For each keypoint of the first photo, its partner or −1, and its score."""
    partners, scores = np.full(first_keypoints, -1, np.int32), np.zeros(first_keypoints, np.float32)
    first, second = matches.pairs.T
    partners[first], scores[first] = second, (matches.similarities + 1) / 2
    return {"matches0": partners, "matching_scores0": scores, f"@{FEATURES}": np.array(digests, "S")}


def geometry_item(found: Matches, geometry: pycolmap.TwoViewGeometry) -> Item:
    fields = {name: value for name, value in geometry.todict().items() if value is not None}
    is_outlier = ~np.isin(found.pairs[:, 0], fields.pop("inlier_matches")[:, 0])
    fields |= {name: fields[name]["params"] for name in ESTIMATED_CAMERAS if name in fields}
    text = json.dumps(fields | {"config": int(fields["config"])}, default=np.ndarray.tolist)
    return {OUTLIERS: found.pairs[is_outlier].astype(np.int32), GEOMETRY: np.bytes_(text)}


def geometry_of(item: Item, cameras: Cameras) -> tuple[NDArray[np.uint32], pycolmap.TwoViewGeometry]:
    """All the matches that were found, and the geometry with those that fit it."""
    partners, outliers = item["matches0"].copy(), item[OUTLIERS]
    partners[outliers[:, 0]] = outliers[:, 1]
    found = _rows(partners).astype(np.uint32)
    fields = json.loads(item[GEOMETRY].item())
    for name, camera in zip(ESTIMATED_CAMERAS, cameras, strict=True):
        if name in fields:
            fields[name] = pycolmap.Camera(camera.todict() | {"params": fields[name]})
    geometry = pycolmap.TwoViewGeometry(inlier_matches=found[~np.isin(found[:, 0], outliers[:, 0])])
    for name in filter(lambda name: hasattr(geometry, name), fields):  # a later pycolmap may have written it
        setattr(geometry, name, fields[name])
    return found, geometry


def _rows(partners: NDArray[np.integer]) -> NDArray[np.intp]:
    rows = np.flatnonzero(partners >= 0)
    return np.column_stack([rows, partners[rows]]).astype(np.intp)


class MatchFile:
    """Iterating gives each pair's names and matches. It refuses matches that were not made from `features`.

    With `against`, that is the file of each pair's second photo.
    """

    def __init__(self, path: Path, features: FeatureFile, against: FeatureFile | None = None) -> None:
        self.path = path
        self.file, self.record, keys = open_input(path, "matches", "match")
        self.groups = [key.removesuffix("/matches0") for key in keys if key.endswith("/matches0")]
        self.holds_more = len(keys) != len(ARRAYS) * len(self.groups)
        if not self.groups:
            raise PatchmillError(f"{path} holds no matches in hloc's layout; `patchmill match` makes such a file")
        self._sources = features, against or features
        self._photos = [defaultdict[str, list[str]](list) for _ in self._sources]
        for source, photos in zip(self._sources, self._photos, strict=True):
            for name in source.names:
                photos[name.replace("/", "-")].append(name)

    def is_verified(self, group: str) -> bool:
        """Whether its matches are known to fit a geometry. hloc's are not, even if it added them to our file."""
        return bool(self.record.get("settings", {}).get("verify")) and FEATURES in self.file[group].attrs

    def close(self) -> None:
        self.file.close()

    def __len__(self) -> int:
        return len(self.groups)

    def __iter__(self) -> Iterator[tuple[Pair, Matches]]:
        count, digest = cache(lambda source, name: len(source.points(name))), cache(FeatureFile.digest)
        for group in self.groups:
            if (pair := self.pair(group)) is None:
                raise self._other_features(f"it has the pair {group}")
            with noticing_damage(self.path):
                recorded = [text.decode() for text in self.file[group].attrs.get(FEATURES, ())]
                length, matches = len(self.file[group]["matches0"]), self.matches(group)
            for source, name, theirs in zip(self._sources, pair, recorded, strict=False):
                if theirs != digest(source, name):
                    raise self._other_features(f"it is for other features of {name}")
            counts = list(map(count, self._sources, pair))
            # hloc's dense matchers end the array at its last match.
            is_whole = length in (counts[0], matches.pairs[:, 0].max(initial=-1) + 1)
            if not is_whole or (matches.pairs >= counts).any():
                raise self._other_features(f"it is for other keypoints of {' or '.join(pair)}")
            yield pair, matches

    def matches(self, group: str) -> Matches:
        partners, scores = (self.file[group][key][()] for key in ARRAYS)
        found = _rows(partners)
        return Matches(found, 2 * scores[found[:, 0]].astype(np.float32) - 1)

    def pair(self, group: str) -> Pair | None:
        """hloc writes - for / in a name, and / between the two. Its first versions wrote _ between them."""
        gap, (first, second) = "/" if "/" in group else "_", self._photos
        halves = [(group[:at], group[at + 1 :]) for at, letter in enumerate(group) if letter == gap]
        pairs = [pair for a, b in halves for pair in product(first.get(a, ()), second.get(b, ()))]
        if len(pairs) > 1:
            raise PatchmillError(f"{self.path}: {group} could mean several pairs of photos; rename one of them")
        return pairs[0] if pairs else None

    def _other_features(self, reason: str) -> PatchmillError:
        return PatchmillError(
            f"{self.path} was not made from {self._sources[0].path} as it is now, since {reason}; run "
            "`patchmill match` on that file"
        )

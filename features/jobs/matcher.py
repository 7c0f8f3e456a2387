"""Matching and verifying pairs of photos, of which those that an earlier run has done are only looked up."""

from collections.abc import Iterator
from contextlib import closing
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.features.files.hloc import FeatureFile
from patchmill.features.files.keeping import Work
from patchmill.features.files.match_file import geometry_item, geometry_of, matches_item, pair_key
from patchmill.features.files.storage import Item, digest
from patchmill.features.pairs import Pair
from patchmill.features.pairs.neighbours import Matches, match
from patchmill.features.pairs.retrieval import Read
from patchmill.features.pairs.verifying import Cameras, unknown_cameras, verify_matches
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.base.wording import counted
from patchmill.ingest.photos.colmap_library import pycolmap

CACHED_PHOTOS = 16


class Matcher:
    """A pair's first photo is in the file `first`, and its second in `second`, which is the same but for a map."""

    def __init__(self, first: FeatureFile, second: FeatureFile, ratio: float, verify: bool, workers: int) -> None:
        self.first, self.second, self.ratio, self.verify, self.workers = first, second, ratio, verify, workers
        self.cameras: dict[str, pycolmap.Camera] = {}
        """Those of the database, if there is one."""
        self.counts: dict[Pair, int] = {}
        """The number of matches of each pair so far."""
        self.keys: dict[str, str] = {}
        """For each pair's group in the file, the key of its work."""
        self._digest, self._size = cache(FeatureFile.digest), cache(FeatureFile.size)
        self._features = lru_cache(CACHED_PHOTOS)(_read)

    def match(self, pairs: list[Pair], work: Work) -> None:
        def look_up(pair: Pair) -> bool:
            if (group := pair_key(pair)) in self.keys:
                raise PatchmillError(f"two pairs would be called {group}, as hloc writes - for /; rename a photo")
            self.keys[group] = self._key(pair)
            item = work.find(self.keys[group])
            self.counts[pair] = 0 if item is None else _count(item)
            return item is not None

        def make(pair: Pair) -> None:
            item = self._item(pair)
            work.add(self.keys[pair_key(pair)], item)
            self.counts[pair] = _count(item)

        missing = [pair for pair in pairs if not look_up(pair)]
        if len(missing) < len(pairs):
            log.info(f"matched already: {len(pairs) - len(missing):,} of {counted(len(pairs), 'pair')}")
        made = ordered_map(make, missing, self.workers, ahead=4 * self.workers)
        with Progress("matching", len(missing), "pairs") as progress, closing(made):
            for _ in made:
                progress.advance()

    def matched(self) -> list[Pair]:
        return [pair for pair, count in self.counts.items() if count]

    def geometries(self, work: Work) -> Iterator[tuple[Pair, NDArray[np.uint32], pycolmap.TwoViewGeometry]]:
        """Each pair with its unverified matches and its geometry, as a database has them."""
        for pair in self.counts:
            group = pair_key(pair)
            yield pair, *geometry_of(work.finished(group, self.keys[group]), self._cameras(pair))

    def neighbours(self, pair: Pair) -> Matches:
        (_, ours), (_, theirs) = map(self._features, (self.first, self.second), pair)
        if ours.shape[1] != theirs.shape[1]:
            raise PatchmillError(
                f"the descriptors of {pair[0]} in {self.first.path} have the length {ours.shape[1]}, and those of "
                f"{pair[1]} in {self.second.path} {theirs.shape[1]}; describe both with one model"
            )
        return match(ours, theirs, ratio=self.ratio)

    def reader(self, file: FeatureFile) -> Read:
        return lambda name: _read(file, name)[1]

    def is_one_photo(self, pair: Pair) -> bool:
        """A query may be in the map as well."""
        return pair[0] == pair[1] and len(set(self._digests(pair))) == 1

    def _item(self, pair: Pair) -> Item:
        (first, _), (second, _) = map(self._features, (self.first, self.second), pair)
        found = self.neighbours(pair)
        if not (self.verify or self.cameras):
            return matches_item(self._digests(pair), len(first), found)
        geometry, verified = verify_matches(self._cameras(pair), first, second, found)
        item = matches_item(self._digests(pair), len(first), verified if self.verify else found)
        return item | geometry_item(found, geometry)

    def _key(self, pair: Pair) -> str:
        """A digest of all that decides the pair's item."""
        lenses = None
        if self.verify or self.cameras:
            a, b = self._cameras(pair)
            lenses = a.camera_id == b.camera_id, [(c.params.tolist(), c.has_prior_focal_length) for c in (a, b)]
        return digest(self._digests(pair), self.ratio, self.verify, lenses)

    def _digests(self, pair: Pair) -> tuple[str, str]:
        return self._digest(self.first, pair[0]), self._digest(self.second, pair[1])

    def _cameras(self, pair: Pair) -> Cameras:
        if self.cameras:
            return self.cameras[pair[0]], self.cameras[pair[1]]
        return unknown_cameras(self._size(self.first, pair[0]), self._size(self.second, pair[1]))


def _read(file: FeatureFile, name: str) -> tuple[NDArray[np.float32], NDArray[Any]]:
    points = file.points(name)
    return points, file.descriptors(name, len(points))


def _count(item: Item) -> int:
    return int(np.count_nonzero(item["matches0"] >= 0))

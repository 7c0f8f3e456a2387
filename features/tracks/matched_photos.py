"""What `cut` reads of a file of features and a file of matches: which photos they are of, and their best pairs."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from patchmill.features.files.hloc import FeatureFile, file_digest
from patchmill.features.files.interrupts import interruptible
from patchmill.features.files.match_file import MatchFile
from patchmill.features.pairs import Pair, Size
from patchmill.features.pairs.verifying import unknown_cameras, verify_matches
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.text import some_of
from patchmill.ingest.photos.companions import without_companions
from patchmill.ingest.photos.keypoints import Points, positions
from patchmill.ingest.photos.reading import photos_in

FEWEST_MATCHES = 30
PAIRS_A_PHOTO = 4
"""Its strongest. Tracks join the rest, and weaker pairs are the likeliest to confuse two like parts of a scene."""


class StoredPair(NamedTuple):
    names: Pair
    group: str
    is_verified: bool


@dataclass(frozen=True)
class MatchedPhotos:
    features: FeatureFile
    matches: MatchFile

    @property
    def detector(self) -> str | None:
        """That of the keypoints, if `describe` found them."""
        detector: str | None = self.features.record.get("settings", {}).get("detector")
        return detector

    @property
    def models_detector(self) -> str | None:
        """The same, unless they are RootSIFT's, which is no model to learn further."""
        return self.detector if self.features.record.get("model", {}).get("radii") else None

    def files(self, sources: Sequence[Path]) -> dict[str, Path]:
        """The described photos that are, or should be, in the sources. Their names may begin above or below those."""
        photos = {source: photos_in(source) for source in sources}
        roots = self._roots(file for own in photos.values() for file in own.values())
        if not roots:
            raise PatchmillError(
                f"none of the photos of {self.features.path}, such as {self.features.names[0]}, are in "
                f"{some_of(list(map(str, sources)))}; give the folder that was described"
            )
        root = max(roots, key=lambda root: (self._is_described(roots[root]), len(roots[root])))
        files, used = roots[root], set(roots[root].values())
        missing = [name for name in self.features.names if name not in files]
        for source, own in photos.items():
            place = _whole(source)
            for name in missing:
                if (root / name).is_relative_to(place):
                    files.setdefault(name, source / (root / name).relative_to(place))
            if not used.issuperset(own.values()):
                names = without_companions(source, list(own)) if source.is_dir() else own
                if new := [str(own[name]) for name in names if own[name] not in used]:
                    log.warning(f"left out {some_of(new)}, for which {self.features.path} has no features")
        return files

    def groups(self, names: Sequence[str]) -> list[list[StoredPair]]:
        """For each group of these photos that matches join, the few pairs that tracks need. The strongest are first."""
        kept, taken, members = [], Counter[str](), {name: [name] for name in names}
        for stored in self._strongest_first(set(names)):
            fewer, more = sorted((members[name] for name in stored.names), key=len)
            is_needed = fewer is not more or min(taken[name] for name in stored.names) < PAIRS_A_PHOTO
            if is_needed and (stored.is_verified or len(self.verified(stored)[0]) >= FEWEST_MATCHES):
                kept.append(stored)
                taken.update(stored.names)
                if fewer is not more:
                    more += fewer
                    members |= dict.fromkeys(fewer, more)
        groups = defaultdict[str, list[StoredPair]](list)
        for stored in kept:
            first_member = members[stored.names[0]][0]
            groups[first_member].append(stored)
        return list(groups.values())

    def tried(self) -> set[str]:
        """The photos that are in any pair, with matches or without."""
        return {name for group in self.matches.groups for name in self.matches.pair(group) or ()}

    def verified(self, pair: StoredPair) -> tuple[Points, Points]:
        """Where its matches begin and end."""
        (first, second), found = map(self.features.points, pair.names), self.matches.matches(pair.group)
        if not pair.is_verified:
            _, found = verify_matches(unknown_cameras(*map(self._size, pair.names)), first, second, found)
        return positions(first[found.pairs[:, 0]]), positions(second[found.pairs[:, 1]])

    def _roots(self, files: Iterable[Path]) -> dict[Path, dict[str, Path]]:
        """Each folder that may have been described, with the files that have a described name from there."""
        roots = defaultdict[Path, dict[str, Path]](dict)
        for file in files:
            whole = _whole(file)
            for root in whole.parents:
                if name := self.features.find(str(whole.relative_to(root))):
                    roots[root][name] = file
        return roots

    def _strongest_first(self, names: set[str]) -> list[StoredPair]:
        """The pairs among these photos that have enough matches."""
        counts = {}
        with Progress("reading matches", len(self.matches), "pairs") as progress:
            for group, (pair, found) in zip(self.matches.groups, self.matches, strict=True):
                if len(found.pairs) >= FEWEST_MATCHES and len(names.intersection(pair)) == 2:
                    counts[StoredPair(pair, group, self.matches.is_verified(group))] = len(found.pairs)
                progress.advance()
        if not all(stored.is_verified for stored in counts):
            log.info(f"{self.matches.path} has matches that are not known to be verified, so they are verified now")
        return sorted(counts, key=lambda stored: (-counts[stored], stored))

    def _size(self, name: str) -> Size:
        if f"{name}/image_size" in self.features.keys:
            return self.features.size(name)
        width, height = np.ceil(self.features.points(name).max(0, initial=0) + 1)
        return int(width), int(height)

    def _is_described(self, files: dict[str, Path]) -> bool:
        """Going by the first. Another folder may hold reduced copies or masks under the same names."""
        name, file = min(files.items())
        return file.is_file() and file_digest(file) in self.features.photo_digests(name)


@contextmanager
def matched_photos(features: Path, matches: Path) -> Iterator[MatchedPhotos]:
    with (
        interruptible(),
        closing(FeatureFile(features)) as feature_file,
        closing(MatchFile(matches, feature_file)) as match_file,
    ):
        yield MatchedPhotos(feature_file, match_file)


def _whole(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (a link keeps its own name)

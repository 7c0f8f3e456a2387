"""Verified matches between plain photos, by which models are compared where there is no ground truth."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from statistics import fmean, median
from time import perf_counter
from typing import NamedTuple

from patchmill.features.describing import Describer, Descriptors
from patchmill.features.pairs import Size
from patchmill.features.pairs.neighbours import match
from patchmill.features.pairs.verifying import unknown_cameras, verify_matches
from patchmill.features.scores.contest import PHOTOS_KEPT, Contest, count_locations
from patchmill.features.scores.scouting import scout
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import Progress
from patchmill.ingest.base.wording import Report, counted
from patchmill.ingest.photos.keypoints import Keypoints
from patchmill.ingest.photos.reading import Photo
from patchmill.ingest.photos.scenes.scene import Scene
from patchmill.ingest.sources.images.channels import Mask


class Described(NamedTuple):
    size: Size
    keypoints: Keypoints
    descriptors: Descriptors


@dataclass
class Contender:
    """One model at work, with its counts and its times."""

    contest: Contest
    describer: Describer
    verified: list[int] = field(default_factory=list)
    photo_seconds: list[float] = field(default_factory=list)
    pair_seconds: list[float] = field(default_factory=list)

    def describe(self, photo: Photo, mask: Mask | None) -> Described:
        if not self.photo_seconds:  # a first call also starts threads and loads kernels
            self._described(photo, mask)
        start = perf_counter()
        described = self._described(photo, mask)
        self.photo_seconds.append(perf_counter() - start)
        return described

    def match(self, first: Described, second: Described) -> None:
        start = perf_counter()
        cameras = unknown_cameras(first.size, second.size)
        found = match(first.descriptors, second.descriptors)
        _, verified = verify_matches(cameras, first.keypoints[:, :2], second.keypoints[:, :2], found)
        self.pair_seconds.append(perf_counter() - start)
        self.verified.append(count_locations(first.keypoints, verified.pairs[:, 0]))

    def scores(self) -> Report:
        return {
            "verified_matches_a_pair": fmean(self.verified),
            "pairs_verified": sum(map(bool, self.verified)),
            "seconds_a_photo": median(self.photo_seconds),
            "seconds_a_pair": fmean(self.pair_seconds),
        }

    def _described(self, photo: Photo, mask: Mask | None) -> Described:
        keypoints, geometry = self.contest.detect(photo, self.describer.detector, mask), self.describer.geometry
        keypoints = geometry.distinct(keypoints) if geometry else keypoints
        return Described(photo.size, keypoints, self.describer.describe(photo, keypoints))


def compare_on_photos(contest: Contest, source: Path, photos: Sequence[Scene]) -> Report:
    """What `eval --json` prints for plain photos, each of which is a scene of its own."""
    pairs, seen = scout(contest, source, photos)
    contenders = {describer.model.name: Contender(contest, describer) for describer in contest.describers}

    @lru_cache(PHOTOS_KEPT)
    def features(file: Path) -> list[Described]:
        """The models take turns at each photo, so that a busy machine slows them alike."""
        photo = Photo.read(file)
        mask = contest.mask(file, photo)
        return [contender.describe(photo, mask) for contender in contenders.values()]

    with Progress("matching", len(pairs), "pairs") as progress:
        for pair in pairs:
            for contender, first, second in zip(contenders.values(), *map(features, pair), strict=True):
                contender.match(first, second)
            progress.advance()
    if not any(any(contender.verified) for contender in contenders.values()):
        raise PatchmillError(
            f"no model verified a match in the {counted(len(pairs), 'likeliest pair')} of photos in {source}. Models "
            "are compared on photos that overlap, or on a corpus; give a folder of either"
        )

    learners = contest.learners(seen)
    return {
        "keypoints": contest.max_keypoints,
        "photos": len({file for pair in pairs for file in pair}),
        "pairs": [[file.relative_to(source).as_posix() for file in pair] for pair in pairs],
        "models": {
            name: {**contender.scores(), "learnt": name in learners, "verified_matches": contender.verified}
            for name, contender in contenders.items()
        },
    }

"""A fixed sample of overlapping pairs among any number of photos, found without the models that it is to judge.

The scout is ORB on small copies: it is quick, and it is no kin of any model. It finds only easy pairs, so it gathers
small groups, whose other pairs it has never judged.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import combinations, islice
from math import comb
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray

from patchmill.features.pairs import Size
from patchmill.features.pairs.neighbours import Matches, match
from patchmill.features.pairs.pairing import choose_pairs
from patchmill.features.pairs.verifying import unknown_cameras, verify_matches
from patchmill.features.scores.contest import PHOTOS_KEPT, Contest
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.text import some_of
from patchmill.ingest.base.threads import default_workers, ordered_map
from patchmill.ingest.photos.detector import reduced
from patchmill.ingest.photos.reading import BadPhotoError, Photo
from patchmill.ingest.photos.scenes.scene import Scene, copies_in
from patchmill.ingest.sources.images.channels import Mask

Pair = tuple[Path, Path]
Item = TypeVar("Item")

SAMPLES = 128, 512
"""The photos that are read, at first and at most. Of 5,000 that each overlap four others, 512 hold a hundred pairs."""
SIDE, KEYPOINTS, FAINTEST, RATIO = 512, 500, 7, 0.8
GROUP = 5


class Sketch(NamedTuple):
    """ORB's features of a small copy."""

    size: Size
    points: NDArray[np.float32]
    descriptors: NDArray[np.uint8]

    @classmethod
    def of(cls, photo: Photo, mask: Mask | None) -> Self:
        small, orb = reduced(photo.pixels, SIDE), cv2.ORB.create(KEYPOINTS, fastThreshold=FAINTEST)
        allowed = None if mask is None else reduced(mask * np.uint8(255), SIDE)
        has_room = min(small.shape) > 2 * orb.getEdgeThreshold()  # the pyramid of a sliver would run out of pixels
        found, descriptors = orb.detectAndCompute(small, allowed) if has_room else ((), None)
        points = np.array([point.pt for point in found], np.float32).reshape(-1, 2)
        return cls(small.shape[::-1], points, np.array(descriptors if found else (), np.uint8).reshape(-1, 32))


def scout(contest: Contest, source: Path, photos: Sequence[Scene]) -> tuple[list[Pair], list[Scene]]:
    """The pairs, and the photos that were read to find them."""
    shuffled = _shuffled(photos)
    sketches: dict[Path, Sketch] = {}
    for start, end in zip((0, *SAMPLES), SAMPLES, strict=False):
        sketches |= _sketches(contest, shuffled[start:end])
        seen = [photo for photo in photos if photo.path in sketches]
        copies = set(copies_in(seen))
        distinct = {file: sketch for file, sketch in sketches.items() if file not in copies}
        pairs, is_enough = _pairs(source, distinct, contest.max_pairs)
        if is_enough or end >= len(photos):
            break
    if copies:
        log.warning(f"left out as copies of other photos, or nearly so: {some_of(sorted(map(str, copies)))}")
    if not pairs:
        raise PatchmillError(f"{source} is no corpus, and to compare models it needs two different photos that overlap")
    return _in_blocks(pairs), seen


def _sketches(contest: Contest, photos: Sequence[Scene]) -> dict[Path, Sketch]:
    def sketch(scene: Scene) -> Sketch | None:
        try:
            photo = scene.read(scene.path)
        except BadPhotoError as error:
            log.warning(f"skipped {error}")
            return None
        return Sketch.of(photo, contest.mask(scene.path, photo))

    sketches = {}
    with Progress("reading", len(photos), "photos") as progress:
        for photo, made in zip(photos, ordered_map(sketch, photos, default_workers()), strict=True):
            if made:
                sketches[photo.path] = made
            progress.advance()
    return sketches


def _pairs(source: Path, sketches: Mapping[Path, Sketch], most: int) -> tuple[list[Pair], bool]:
    """Also whether the groups alone gave that many."""
    if comb(len(sketches), 2) <= most:
        return list(combinations(sorted(sketches), 2)), False

    @cache
    def matches(pair: Pair) -> Matches:
        return match(*(sketches[file].descriptors for file in pair), ratio=RATIO)

    @cache
    def overlap(pair: Pair) -> bool:
        first, second = (sketches[file] for file in pair)
        cameras = unknown_cameras(first.size, second.size)
        return bool(len(verify_matches(cameras, first.points, second.points, matches(pair))[1].pairs))

    candidates, around = _candidates(source, sketches), defaultdict[Path, list[Pair]](list)
    for pair in candidates:
        for file in pair:
            around[file].append(pair)
    chosen: dict[Pair, None] = {}
    with Progress("looking for overlaps", len(sketches), "photos") as progress:
        for file in sketches:
            group = {member for pair in islice(filter(overlap, around[file]), GROUP - 1) for member in pair}
            chosen |= dict.fromkeys(combinations(sorted(group), 2))
            if len(chosen) >= most:
                return list(chosen)[:most], True
            progress.advance()

    # Models verify much that ORB cannot. Its best guesses are added, as long as they bring few more photos to describe.
    files = {file for pair in chosen for file in pair}
    for pair in sorted(candidates, key=lambda pair: -len(matches(pair).pairs)):
        if len(files.union(pair)) <= PHOTOS_KEPT:
            files.update(pair)
            chosen[pair] = None
    return list(chosen)[:most], False


def _candidates(source: Path, sketches: Mapping[Path, Sketch]) -> list[Pair]:
    """Shuffled, or every group would draw on the photos whose names come first."""
    # The choice depends on the names, so they must not say where the folder lies.
    names = choose_pairs({str(file.relative_to(source)): sketch.descriptors for file, sketch in sketches.items()})
    pairs = [(source / a, source / b) for a, b in names]
    return _shuffled([(min(pair), max(pair)) for pair in pairs])


def _in_blocks(pairs: Sequence[Pair]) -> list[Pair]:
    """In an order in which most photos are still in memory when they are needed again."""
    files = dict.fromkeys(file for pair in pairs for file in pair)
    blocks = {file: 2 * number // PHOTOS_KEPT for number, file in enumerate(files)}
    return sorted(pairs, key=lambda pair: sorted(blocks[file] for file in pair))


def _shuffled(items: Sequence[Item]) -> list[Item]:
    return [items[number] for number in np.random.default_rng(0).permutation(len(items))]

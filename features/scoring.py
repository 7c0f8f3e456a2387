"""Correct matches between photos whose geometry is known, beside RootSIFT's at the same keypoints."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from patchmill.features.describing import Descriptors, describe_keypoints, geometry_of
from patchmill.features.model import Model
from patchmill.features.neighbours import match
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.wording import Report, counted
from patchmill.ingest.corpus.manifest import Radii
from patchmill.ingest.photos.detector import detect, root_sift
from patchmill.ingest.photos.keypoints import Keypoints, locations_of, positions
from patchmill.ingest.photos.reading import Photo
from patchmill.ingest.photos.scenes import scenes_in
from patchmill.ingest.photos.scenes.scene import Pair

Describe = Callable[[Photo, Keypoints], Descriptors]

BASELINE = "RootSIFT"
PHOTOS_KEPT = 32


def score_scenes(
    models: Sequence[Model],
    source: Path,
    photos: Path | None,
    max_pairs: int,
    max_keypoints: int,
    max_side: int,
    radii: Radii | None,
) -> Report:
    """What `eval --json` prints for photos. `photos` is where a COLMAP model's photos are, if not beside it."""

    def sift(photo: Photo, keypoints: Keypoints) -> Descriptors:
        return root_sift(photo.pixels, photo.to_upright(keypoints), max_side)

    describers: dict[str, Describe] = {BASELINE: sift}
    describers[f"upright {BASELINE}"] = lambda photo, keypoints: sift(photo, photo.with_upright_angles(keypoints))
    for model in models:
        describers[model.name] = partial(describe_keypoints, model, geometry_of(model, radii))

    scenes = [(scene, _spread(scene.pairs(), max_pairs)) for scene in scenes_in(source, photos)]
    scored = [(scene, pairs) for scene, pairs in scenes if pairs]
    if not scored:
        raise PatchmillError(f"{source} is no corpus, and has no homographies or COLMAP model to check matches by")
    if len(scored) < len(scenes):
        log.warning(f"left out {counted(len(scenes) - len(scored), 'photo')} with no homography or pose")

    @lru_cache(PHOTOS_KEPT)
    def features(file: Path) -> tuple[Keypoints, dict[str, Descriptors]]:
        photo = scene.read(file)
        keypoints = photo.to_stored(detect(photo.pixels, max_keypoints, max_side))
        return keypoints, {name: describe(photo, keypoints) for name, describe in describers.items()}

    report: Report = {}
    with Progress("matching", sum(len(pairs) for _, pairs in scored), "pairs") as progress:
        for scene, pairs in scored:
            features.cache_clear()
            counts: Counter[str] = Counter()
            for pair in pairs:
                (first, ours), (second, theirs) = features(pair.first), features(pair.second)
                locations = locations_of(first)  # one with several angles has a keypoint for each, but counts once
                for name in describers:
                    i, j = match(ours[name], theirs[name], ratio=1).pairs.T
                    correct = pair.is_correct(positions(first[i]), positions(second[j]))
                    counts[name] += len(np.unique(locations[i[correct]]))
                progress.advance()
            if max(counts.values()) < len(pairs):
                log.warning(f"hardly a match is correct in {scene.path}; does its geometry fit its photos as they are?")
            entry = report.setdefault(scene.board(source), {"pairs": 0, "right": Counter()})
            entry["pairs"] += len(pairs)
            entry["right"].update(counts)
    return {"keypoints": max_keypoints, "scenes": report}


def _spread(pairs: list[Pair], most: int) -> list[Pair]:
    return pairs if len(pairs) <= most else [pairs[number * len(pairs) // most] for number in range(most)]

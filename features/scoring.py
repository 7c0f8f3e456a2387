"""Correct matches between photos whose geometry is known, beside RootSIFT's."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchmill.features.baselines import RootSift
from patchmill.features.describing import Describer, Descriptors
from patchmill.features.model import Model
from patchmill.features.neighbours import match
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.wording import Report, counted
from patchmill.ingest.corpus.manifest import Radii
from patchmill.ingest.corpus.scenes import share_a_photo
from patchmill.ingest.photos.cutter import Geometry
from patchmill.ingest.photos.detector import detect, root_sift
from patchmill.ingest.photos.keypoints import Keypoints, locations_of, positions
from patchmill.ingest.photos.reading import Photo
from patchmill.ingest.photos.scenes import scenes_in
from patchmill.ingest.photos.scenes.scene import Cutting, Pair, Scene
from patchmill.ingest.photos.staging import content_of

Features = dict[str, tuple[Keypoints, Descriptors]]
"""A photo's, by the name of each model."""

BASELINE = "RootSIFT"
PHOTOS_KEPT = 32
CHECKED_GEOMETRY, CHECKED_IDENTITIES = Geometry((32, 32), (0.5, 16.0)), 100
SURE_RATIO, FEWEST_SURE, SURE_SHARE = 0.6, 30, 0.2
"""RootSIFT's matches at this ratio are nearly all correct. Of so many, the geometry must accept this share."""


def score_scenes(
    models: Sequence[Model],
    source: Path,
    photos: Path | None,
    max_pairs: int,
    learnt: Mapping[str, Sequence[str]],
    trust_identities: bool,
    max_keypoints: int,
    max_side: int,
    detector: str | None,
    radii: Radii | None,
) -> Report:
    """What `eval --json` prints for photos.

    `photos` is where a COLMAP model's photos are, if not beside it. `learnt` has the marks of the photos that each
    model was trained on. `radii` are for the models that record none, if there are any.
    """
    contenders = [model for model in models if not isinstance(model, RootSift)]
    lacking = [model for model in contenders if model.radii is None] or contenders
    describers = [
        Describer.of(model, max_keypoints, max_side, detector, radii if model in lacking else None)
        for model in contenders
    ]

    scenes = [(scene, _spread(scene.pairs(), max_pairs)) for scene in scenes_in(source, photos)]
    scored = [(scene, pairs) for scene, pairs in scenes if pairs]
    if not scored:
        raise PatchmillError(f"{source} is no corpus, and has no homographies or COLMAP model to check matches by")
    if len(scored) < len(scenes):
        log.warning(f"left out {counted(len(scenes) - len(scored), 'photo')} with no homography or pose")
    for scene, pairs in () if trust_identities else scored:
        _check_identities(scene, pairs, models[0].threads)

    @lru_cache(PHOTOS_KEPT)
    def features(file: Path) -> Features:
        return _features(scene.read(file), describers, max_keypoints, max_side)

    report: Report = {}
    with Progress("matching", sum(len(pairs) for _, pairs in scored), "pairs") as progress:
        for scene, pairs in scored:
            features.cache_clear()
            counts: Counter[str] = Counter()
            sure: defaultdict[Path, list[bool]] = defaultdict(list)
            for pair in pairs:
                ours, theirs = features(pair.first), features(pair.second)
                for name in ours:
                    locations, correct = _matched(pair, ours, theirs, name, ratio=1)
                    counts[name] += len(np.unique(locations[correct]))  # one with several angles counts once
                _, correct = _matched(pair, ours, theirs, BASELINE, SURE_RATIO)
                for file in pair.first, pair.second:
                    sure[file] += correct.tolist()
                progress.advance()
            # A geometry that is off by a few pixels still joins views that look alike, but rejects correct matches.
            wrong = [file for file, some in sure.items() if len(some) >= FEWEST_SURE and np.mean(some) < SURE_SHARE]
            if wrong and not trust_identities:
                raise scene.misfit(wrong)
            entry = report.setdefault(scene.board(source), {"pairs": 0, "right": Counter(), "learnt_by": []})
            entry["pairs"] += len(pairs)
            entry["right"].update(counts)
            entry["learnt_by"] = sorted({*entry["learnt_by"], *_learners(scene, learnt)})
    return {"keypoints": max_keypoints, "scenes": report}


def _features(photo: Photo, describers: Sequence[Describer], most: int, side: int) -> Features:
    """The baseline's come first. Each detector runs once."""
    detectors = {"sift", *(describer.detector for describer in describers)}
    found = {name: photo.to_stored(detect(photo.pixels, name, most, side)) for name in detectors}
    blobs, upright = found["sift"], photo.with_upright_angles(found["sift"])
    features = {
        name: (keypoints, root_sift(photo.pixels, photo.to_upright(keypoints), side))
        for name, keypoints in ((BASELINE, blobs), (f"upright {BASELINE}", upright))
    }
    for describer in describers:
        keypoints = found[describer.detector]
        features[describer.model.name] = keypoints, describer.describe(photo, keypoints)
    return features


def _matched(
    pair: Pair, ours: Features, theirs: Features, name: str, ratio: float
) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Each match's location in the first photo, and whether it is correct."""
    (first, descriptors), (second, others) = ours[name], theirs[name]
    i, j = match(descriptors, others, ratio=ratio).pairs.T
    return locations_of(first)[i], pair.is_correct(positions(first[i]), positions(second[j]))


def _check_identities(scene: Scene, pairs: Sequence[Pair], workers: int) -> None:
    """As `cut` does, for the photos that are scored."""
    files = {file for pair in pairs for file in (pair.first, pair.second)}
    scene = replace(scene, photos=[file for file in scene.photos if file in files])
    cutting = Cutting(geometry=CHECKED_GEOMETRY, detector="sift", identities=CHECKED_IDENTITIES)
    views = scene.views(cutting, np.random.default_rng(0), workers)
    for error in scene.bad.values():
        raise error
    patches = np.concatenate(list(scene.patches(views, CHECKED_GEOMETRY, workers)))
    labels = [view.labels for view in views]
    scene.check(np.concatenate(labels), list(map(len, labels)), patches.__getitem__, CHECKED_GEOMETRY)


def _learners(scene: Scene, learnt: Mapping[str, Sequence[str]]) -> list[str]:
    if not any(learnt.values()):
        return []
    marks = [content_of(scene), *scene.digests, *scene.marks.values()]
    return [name for name, theirs in learnt.items() if share_a_photo(marks, theirs)]


def _spread(pairs: list[Pair], most: int) -> list[Pair]:
    return pairs if len(pairs) <= most else [pairs[number * len(pairs) // most] for number in range(most)]

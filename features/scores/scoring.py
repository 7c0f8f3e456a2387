"""Correct matches between photos whose geometry is known, beside RootSIFT's."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchmill.features.baselines import RootSift
from patchmill.features.describing import Descriptors
from patchmill.features.pairs.neighbours import match
from patchmill.features.scores.contest import PHOTOS_KEPT, Contest, count_locations
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.wording import Report, counted
from patchmill.ingest.photos.cutter import Geometry
from patchmill.ingest.photos.detector import root_sift
from patchmill.ingest.photos.keypoints import Keypoints, positions
from patchmill.ingest.photos.reading import Photo
from patchmill.ingest.photos.scenes.scene import Cutting, Pair, Scene

Features = dict[str, tuple[Keypoints, Descriptors]]
"""A photo's, by the name of each model."""

BASELINE = "RootSIFT"
CHECKED_GEOMETRY, CHECKED_IDENTITIES = Geometry((32, 32), (0.5, 16.0)), 100
SURE_RATIO, FEWEST_SURE, SURE_SHARE = 0.6, 30, 0.2
"""RootSIFT's matches at this ratio are nearly all correct. Of so many, the geometry must accept this share."""


def score_scenes(contest: Contest, source: Path, scenes: Sequence[Scene], trust_identities: bool) -> Report:
    """What `eval --json` prints for the scenes under `source`, of which some have a geometry."""
    paired = [(scene, _spread(scene.pairs(), contest.max_pairs)) for scene in scenes]
    scored = [(scene, pairs) for scene, pairs in paired if pairs]
    if not scored:
        raise PatchmillError(
            f"no two photos in {source} share enough of a COLMAP model's points; to do without the model, give only "
            "the folder of its photos"
        )
    if len(scored) < len(scenes):
        log.warning(
            f"left out {counted(len(scenes) - len(scored), 'photo')} with no homography or pose; a folder of only "
            "such photos is scored by verified matches"
        )
    for scene, pairs in () if trust_identities else scored:
        _check_identities(scene, pairs, contest.describers[0].model.threads)

    @lru_cache(PHOTOS_KEPT)
    def features(file: Path) -> Features:
        return _features(contest, file, scene.read(file))

    report: Report = {}
    with Progress("matching", sum(len(pairs) for _, pairs in scored), "pairs") as progress:
        for scene, pairs in scored:
            features.cache_clear()
            counts: Counter[str] = Counter()
            sure: defaultdict[Path, list[bool]] = defaultdict(list)
            for pair in pairs:
                ours, theirs = features(pair.first), features(pair.second)
                for name, (keypoints, _) in ours.items():
                    rows, correct = _matched(pair, ours, theirs, name, ratio=1)
                    counts[name] += count_locations(keypoints, rows[correct])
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
            entry["learnt_by"] = sorted({*entry["learnt_by"], *contest.learners([scene])})
    return {"keypoints": contest.max_keypoints, "scenes": report}


def _features(contest: Contest, file: Path, photo: Photo) -> Features:
    """The baseline's come first. Each detector runs once, and both kinds of RootSIFT are read from one pyramid."""
    describers = [describer for describer in contest.describers if not isinstance(describer.model, RootSift)]
    detectors = {"sift", *(describer.detector for describer in describers)}
    mask = contest.mask(file, photo)
    found = {name: contest.detect(photo, name, mask) for name in detectors}
    blobs, upright = found["sift"], photo.with_upright_angles(found["sift"])
    both = np.split(root_sift(photo.pixels, photo.to_upright(np.vstack([blobs, upright])), contest.max_side), 2)
    features = {BASELINE: (blobs, both[0]), f"upright {BASELINE}": (upright, both[1])}
    for describer in describers:
        keypoints = found[describer.detector]
        features[describer.model.name] = keypoints, describer.describe(photo, keypoints)
    return features


def _matched(
    pair: Pair, ours: Features, theirs: Features, name: str, ratio: float
) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Each match's keypoint in the first photo, and whether it is correct."""
    (first, descriptors), (second, others) = ours[name], theirs[name]
    i, j = match(descriptors, others, ratio=ratio).pairs.T
    return i, pair.is_correct(positions(first[i]), positions(second[j]))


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


def _spread(pairs: list[Pair], most: int) -> list[Pair]:
    return pairs if len(pairs) <= most else [pairs[number * len(pairs) // most] for number in range(most)]

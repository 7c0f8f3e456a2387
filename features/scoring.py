"""Right matches between photos whose geometry is known, beside RootSIFT's at the same keypoints."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchmill.features.describing import PhotoModel
from patchmill.features.neighbours import mutual_neighbours
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.wording import Report, counted, table, written
from patchmill.ingest.photos.detector import detect, root_sift
from patchmill.ingest.photos.keypoints import Keypoints, positions, spots_of
from patchmill.ingest.photos.reading import Photo
from patchmill.ingest.photos.scenes import scenes_in
from patchmill.ingest.photos.scenes.scene import Pair, Scene

Descriptors = NDArray[np.float32]
Describe = Callable[[Photo, Keypoints], Descriptors]

BASELINE = "RootSIFT"
PHOTOS_KEPT = 32


def score_scenes(
    models: Sequence[PhotoModel], source: Path, photos: Path | None, most: int, side: int, most_pairs: int
) -> Report:
    scenes = [(scene, _spread(scene.pairs(), most_pairs)) for scene in scenes_in(source, photos)]
    if not (scored := [(scene, pairs) for scene, pairs in scenes if pairs]):
        raise PatchmillError(f"{source} is no corpus, and has no homographies or COLMAP model to tell right matches by")
    if len(scored) < len(scenes):
        log.warning(f"left out {counted(len(scenes) - len(scored), 'photo')} with no homography or pose")

    def sift(photo: Photo, keypoints: Keypoints) -> Descriptors:
        return root_sift(photo.pixels, photo.to_upright(keypoints), side)

    describers: dict[str, Describe] = {BASELINE: sift}
    describers[f"upright {BASELINE}"] = lambda photo, keypoints: sift(photo, photo.unturned(keypoints))
    describers |= {model.name: model.describe for model in models}
    report: Report = {}
    with Progress("matching", sum(len(pairs) for _, pairs in scored), "pairs") as progress:
        for scene, pairs in scored:
            right: Counter[str] = Counter()
            for counts in _right_matches(scene, pairs, describers, most, side):
                right.update(counts)
                progress.advance()
            if max(right.values()) < len(pairs):
                log.warning(f"hardly a match is right in {scene.path}; does its geometry fit its photos as they are?")
            entry = report.setdefault(scene.board(source), {"pairs": 0, "right": Counter()})
            entry["pairs"] += len(pairs)
            entry["right"].update(right)
    return {"keypoints": most, "scenes": report}


def _spread(pairs: list[Pair], most: int) -> list[Pair]:
    return pairs if len(pairs) <= most else [pairs[number * len(pairs) // most] for number in range(most)]


def _right_matches(
    scene: Scene, pairs: Sequence[Pair], describers: Mapping[str, Describe], most: int, side: int
) -> Iterator[dict[str, int]]:
    """A spot with several angles has as many chances, but counts once."""

    @lru_cache(PHOTOS_KEPT)
    def features(file: Path) -> tuple[Keypoints, dict[str, Descriptors]]:
        photo = scene.read(file)
        keypoints = photo.to_stored(detect(photo.pixels, most, side))
        return keypoints, {name: describe(photo, keypoints) for name, describe in describers.items()}

    for pair in pairs:
        (first, ours), (second, theirs) = features(pair.first), features(pair.second)
        counts, spots = {}, spots_of(first)
        for name in describers:
            i, j = mutual_neighbours(ours[name], theirs[name]).pairs.T
            right = pair.is_right(positions(first[i]), positions(second[j]))
            counts[name] = len(np.unique(spots[i[right]]))
        yield counts


def lines(report: Report) -> list[str]:
    scenes = report["scenes"]
    totals: Counter[str] = Counter()
    for scene in scenes.values():
        totals.update(scene["right"])
    rows = [
        [
            written(name),
            *(scene["right"][name] for scene in scenes.values()),
            total,
            f"{total / totals[BASELINE] - 1:+.0%}" if totals[BASELINE] else "none",
        ]
        for name, total in totals.items()
    ]
    pairs = counted(sum(scene["pairs"] for scene in scenes.values()), "pair")
    title = f"right mutual matches in {pairs} of photos, at the same {report['keypoints']:,} keypoints at most"
    return [title, *table([["", *map(written, scenes), "total", "gain"], *rows])]

"""Tracks to identities, whether a COLMAP model has them or matches make them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from patchmill.ingest.photos.keypoints import Keypoints
from patchmill.ingest.photos.linking import Numbers, choose, crowded
from patchmill.ingest.photos.scenes.scene import View


class Tracked(NamedTuple):
    """A photo's keypoints: those that lie on tracks, with their tracks' ids, and `others`, which may be confusers."""

    photo: Path
    keypoints: Keypoints
    ids: Numbers
    others: Keypoints


def views_of_tracks(
    photos: Sequence[Tracked], identities: int, rng: np.random.Generator, octaves: float = math.inf
) -> list[View]:
    """The longest tracks become `identities`. Keypoints at one place are one, unless their σ is `octaves` apart."""
    ids, seen = np.unique(np.concatenate([photo.ids for photo in photos]), return_counts=True)

    # Each of a photo's other keypoints is a location with one view, unless a track lies there.
    locations, count = [], len(seen)
    for _, keypoints, own, others in photos:
        numbers = np.append(ids.searchsorted(own), count + np.arange(len(others)))
        locations.append((np.concatenate([keypoints, others]), numbers))
        count += len(others)
    seen = np.pad(seen, (0, count - len(seen)), constant_values=1)
    rank, usable = seen + rng.random(count), np.ones(count, bool)
    for keypoints, numbers in locations:
        usable[numbers[crowded(keypoints, rank[numbers], octaves)]] = False
    labels = choose(seen, usable, identities, rng)
    return [
        View.of_used(photo.photo, keypoints, labels[numbers])
        for photo, (keypoints, numbers) in zip(photos, locations, strict=True)
    ]

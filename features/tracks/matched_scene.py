"""Photos that verified matches join, as a scene to cut. Its tracks are the identities."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchmill.features.tracks.guiding import guided_matches
from patchmill.features.tracks.joining import ALONE, Tracks
from patchmill.features.tracks.matched_photos import FEWEST_MATCHES, MatchedPhotos, StoredPair
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.text import some_of
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.build.likeness import Read
from patchmill.ingest.photos.cutter import Geometry
from patchmill.ingest.photos.detector import detect, reduction
from patchmill.ingest.photos.keypoints import Keypoints
from patchmill.ingest.photos.linking import Numbers, crowded
from patchmill.ingest.photos.reading import BadPhotoError, Photo
from patchmill.ingest.photos.scenes.scene import Cutting, Scene, View, copies_in
from patchmill.ingest.photos.scenes.tracked import Tracked, views_of_tracks

STRONGEST, ALL_KEYPOINTS, FEWEST_KEYPOINTS = 2048, 10**6, 128
"""So many of a photo's keypoints may join tracks. Among many photos they are fewer, which bounds the memory."""
MOST_VIEWS = 12
OCTAVES = 0.75
"""A corner that is found on two levels of the pyramid is matched on each, so it is two identities."""


@dataclass
class MatchedScene(Scene):
    kind = "matched scene"
    matched: MatchedPhotos
    names: dict[Path, str]
    stored: list[StoredPair]

    def own_names(self) -> dict[str, Path]:
        return {name: file for file, name in self.names.items()}

    def fitted(self, file: Path, photo: Photo) -> Photo:
        try:
            self.matched.features.check_photo(self.names[file], file, photo)
        except PatchmillError as error:
            raise BadPhotoError(file, str(error).replace(str(file), "it", 1)) from error
        return photo

    def views(self, cutting: Cutting, rng: np.random.Generator, workers: int) -> list[View]:
        if not (found := self.of_each(lambda file, photo: self._keypoints(file, photo, cutting), workers)):
            return []
        ids = dict(zip(found, self._tracks(found, not cutting.geometry.log_polar, workers), strict=True))
        if copies := copies_in([self]):
            log.warning(f"left out as copies of other photos: {some_of(list(map(str, copies)), 3)}")
        for copy in copies:  # it may link others, but adds no view
            ids[copy] = ids[copy][:0]
            found[copy] = found[copy][:0]
        photos = [
            Tracked(file, found[file][kept], ids[file][kept], found[file][ids[file] == ALONE])
            for file, kept in zip(found, _thinned(list(ids.values()), rng), strict=True)
        ]
        views = views_of_tracks(photos, cutting.identities * len(self.photos), rng, OCTAVES)
        self.spare = rng.permutation(_isolated(views)).tolist()
        return views

    def check(self, labels: Numbers, counts: Sequence[int], read: Read, geometry: Geometry) -> None:
        """A photo whose digest is recorded has been checked by that."""
        if not all(map(self.matched.features.photo_digests, self.names.values())):
            super().check(labels, counts, read, geometry)

    def misfit(self, photos: Sequence[Path]) -> PatchmillError:
        return PatchmillError(
            f"the matches in {self.matched.matches.path} do not fit {some_of(list(map(str, photos)), 3)}. Give the "
            "photos that were described, or describe and match these. --trust-identities takes them as they are"
        )

    def _keypoints(self, file: Path, photo: Photo, cutting: Cutting) -> Keypoints:
        """The model is to learn at its own detector's. The matches of any other keypoints still guide those."""
        features, name = self.matched.features, self.names[file]
        is_ours = bool(features.photo_digests(name))  # hloc may have added the photo
        if is_ours and self.matched.detector == cutting.detector and cutting.geometry.log_polar:
            found = features.keypoints(name, photo, None)
        elif features.record.get("masked") and not self.masks:
            raise PatchmillError(
                f"{features.path} was made with --masks, but `cut` must detect keypoints of its own here, which would "
                "lie on what is masked; give it the same --masks"
            )
        else:
            found = photo.to_stored(detect(photo.pixels, cutting.detector))
        found = cutting.geometry.distinct(found)
        most = min(STRONGEST, max(FEWEST_KEYPOINTS, ALL_KEYPOINTS // len(self.photos)))
        return found[np.flatnonzero(self.unmasked(file, found))[:most]]

    def _tracks(self, found: dict[Path, Keypoints], oriented: bool, workers: int) -> list[Numbers]:
        numbers = {self.names[file]: number for number, file in enumerate(found)}
        pixels = [reduction(self.frames[file].size) for file in found]
        reduced = [_shrunk(keypoints, pixel) for keypoints, pixel in zip(found.values(), pixels, strict=True)]

        def guided(pair: StoredPair) -> tuple[tuple[int, int], NDArray[np.intp]]:
            (a, b), (first, second) = (numbers[name] for name in pair.names), self.matched.verified(pair)
            return (a, b), guided_matches(reduced[a], reduced[b], first / pixels[a], second / pixels[b], oriented)

        tracks, pairs = Tracks(reduced), [pair for pair in self.stored if numbers.keys() >= set(pair.names)]
        progress = Progress("linking", len(pairs), "pairs")
        with progress, closing(ordered_map(guided, pairs, workers)) as results:
            for photos, matches in results:
                tracks.join(photos, matches)
                progress.advance()
        return tracks.ids()


def matched_scenes(matched: MatchedPhotos, sources: Sequence[Path]) -> list[tuple[Path, Scene]]:
    """A scene for each group of photos that matches join, with the source of its first photo."""
    files, scenes = matched.files(sources), list[tuple[Path, Scene]]()
    unmatched, order = dict(files), {name: number for number, name in enumerate(matched.features.names)}
    for pairs in matched.groups(list(files)):
        own = sorted({name for pair in pairs for name in pair.names}, key=order.__getitem__)
        names = {unmatched.pop(name): name for name in own}
        source = next(source for source in sources if files[own[0]].is_relative_to(source))
        home = Path(os.path.commonpath(names)) if all(file.is_relative_to(source) for file in names) else source
        truth = [matched.features.path, matched.matches.path]
        scenes.append((source, MatchedScene(home, list(names), matched, names, pairs, truth=truth)))
    if not scenes:
        raise PatchmillError(
            f"no two of these photos have {FEWEST_MATCHES} verified matches in {matched.matches.path}, so there are no "
            "tracks; without --features and --matches, `cut` learns from distortions of each photo"
        )
    _warn_of_unmatched(matched, list(unmatched))
    return sorted(scenes, key=lambda found: found[1].photos[0])


def _warn_of_unmatched(matched: MatchedPhotos, names: list[str]) -> None:
    tried = matched.tried() if names else set()
    if weak := [name for name in names if name in tried]:
        log.warning(f"left out {some_of(weak)}: no other photo has {FEWEST_MATCHES} verified matches with it")
    if new := [name for name in names if name not in tried]:
        log.warning(f"left out {some_of(new)}, of which {matched.matches.path} has no pair; run `match` again")


def _shrunk(keypoints: Keypoints, pixel: float) -> Keypoints:
    return np.column_stack([keypoints[:, :3] / np.float32(pixel), keypoints[:, 3]])


def _thinned(ids: Sequence[Numbers], rng: np.random.Generator) -> list[NDArray[np.bool_]]:
    """For each photo's keypoints, whether they are among the MOST_VIEWS that their track keeps."""
    every = np.concatenate(ids)
    order, kept = np.lexsort((rng.random(len(every)), every)), every >= 0
    place_in_track = np.arange(len(every)) - every[order].searchsorted(every[order])
    kept[order] &= place_in_track < MOST_VIEWS
    return np.split(kept, np.cumsum(list(map(len, ids)))[:-1])


def _isolated(views: Sequence[View]) -> Numbers:
    """The identities whose place has no other patch in any photo, on any level. Only those validate without a leak."""
    shared = [np.empty(0, np.intp)]
    for _, keypoints, labels in views:
        rank = np.arange(len(labels))
        shared.append(labels[crowded(keypoints, rank) | crowded(keypoints, -rank)])
    labels = np.concatenate([view.labels for view in views])
    return np.setdiff1d(labels[labels >= 0], np.concatenate(shared))

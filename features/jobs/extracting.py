"""Folders of photos to a file of features."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from patchmill.features.describing import Describer, without_masked
from patchmill.features.files.hloc import FeatureFile, features_item, file_digest
from patchmill.features.files.interrupts import interruptible
from patchmill.features.files.keeping import Work, keeping
from patchmill.features.files.model_record import model_record
from patchmill.features.files.storage import Record, digest, source_mark
from patchmill.features.jobs.replacing_features import Replacement
from patchmill.features.model import Shape
from patchmill.features.opening import open_model
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import DETECTED_SIDE, KEYPOINTS
from patchmill.ingest.base.outputs import Output
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.text import printable, some_of
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.base.wording import counted
from patchmill.ingest.corpus.manifest import Radii
from patchmill.ingest.photos.companions import without_companions
from patchmill.ingest.photos.detector import reduction
from patchmill.ingest.photos.keypoints import Keypoints
from patchmill.ingest.photos.masks import Masks
from patchmill.ingest.photos.reading import BadPhotoError, Photo, check_photo, photos_in

Location = str | os.PathLike[str]
Found = tuple[Photo, Keypoints, float]
"""With the keypoints' uncertainty in pixels."""


@interruptible()
def describe_photos(
    model: Any,
    photos: Location | Iterable[Location],
    out: Location,
    *,
    masks: Location | None = None,
    keypoints: Location | None = None,
    scale: float | None = None,
    max_keypoints: int = KEYPOINTS,
    max_side: int = DETECTED_SIDE,
    detector: str | None = None,
    radii: Radii | None = None,
    size: int | Shape | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
) -> dict[str, int]:
    """`patchmill describe`: write the features of photos in hloc's layout. Returns each photo's number of keypoints.

    `photos` is a folder, a photo, or several of either. `keypoints` is a file in that layout, whose keypoints are
    described in place of detected ones. `scale` is their σ if they have none, which a model of corners can do without.
    `masks` is a folder of masks as COLMAP has them. Only what an earlier call with this `out` has not done is done.
    """
    describer = Describer.of(open_model(model), max_keypoints, max_side, detector, radii, size)
    root, files = _named([Path(photos)] if isinstance(photos, str | os.PathLike) else list(map(Path, photos)))
    masking = Masks(Path(masks), files) if masks else None
    with ExitStack() as stack:
        given = stack.enter_context(closing(FeatureFile(Path(keypoints)))) if keypoints else None
        job = _Job(describer, masking.photos if masking else files, masking, given, scale)
        record = job.record(root, Path(out))
        contents = job.check(skip_bad)
        keys = {name: job.key(name, content, record) for name, content in contents.items()}

        replacement = Replacement(record, job.files, contents, describer.describe)
        output = Output(Path(out), replacement.loss, overwrite, job.inputs())
        work = stack.enter_context(keeping(output, "describe", 0))
        counts = _describe_missing(job, work, keys, contents)
        skipped = [name for name in job.files if name not in counts]
        if not counts:
            raise PatchmillError(f"no photo could be described: {some_of(skipped)}")
        if len(counts) < len(contents):  # making an Output checks it: the old file may hold what is now unreadable
            fewer = replace(replacement, contents={name: contents[name] for name in counts})
            Output(Path(out), fewer.loss, overwrite)
        work.write(record, {printable(name): keys[name] for name in counts})
    if skipped and not skip_bad:  # damage that showed only in decoding must not cost the other photos
        raise PatchmillError(
            f"{some_of(skipped)} cannot be {'read or masked' if masks else 'read'}, so {out} holds only the other "
            f"{counted(len(counts), 'photo')}. Replace what is bad and run this again, or accept that with --skip-bad"
        )
    if blank := [name for name, count in counts.items() if not count]:
        log.warning(f"there are no keypoints in {some_of(blank)}{', outside what is masked' if masks else ''}")
    return counts


@dataclass(frozen=True)
class _Job:
    """The photos, and all that decides their features."""

    describer: Describer
    files: dict[str, Path]
    masks: Masks | None
    given: FeatureFile | None
    scale: float | None

    def record(self, root: Path, out: Path) -> Record:
        """Its settings are those that decide the keypoints."""
        settings: Record = {}
        if self.given is None:
            settings = {"detector": self.describer.detector, "max_keypoints": int(self.describer.max_keypoints)}
        elif self.scale is not None:
            settings = {"scale": float(self.scale)}
        if self.given is None or (self.scale is None and not self.given.has_scales):
            settings["max_side"] = int(self.describer.max_side)
        return {
            "model": model_record(self.describer),
            "photos": source_mark(root, out),
            "masked": self.masks is not None,
            "source": source_mark(self.given.path, out) if self.given else None,
            "settings": settings,
        }

    def inputs(self) -> list[Path]:
        paths = [Path(self.describer.model.name), *self.files.values()]
        paths += self.masks.files.values() if self.masks else []
        paths += [self.given.path] if self.given else []
        return [path for path in paths if path.exists()]

    def check(self, skip_bad: bool) -> dict[str, str]:
        """Most faults can be named before any work is done. Returns the digest of each photo that shows none."""
        contents = {}
        with Progress("checking", len(self.files), "photos") as progress:
            for name, file in self.files.items():
                try:
                    check_photo(file)
                    if self.masks:
                        self.masks.check(file)
                    if self.given and self.given.find(name) is None:
                        raise BadPhotoError(file, f"{self.given.path} has no keypoints for {name}")
                    contents[name] = file_digest(file)
                except BadPhotoError as error:
                    error.unless_skipping(skip_bad)
                    log.warning(f"skipped {error}")
                progress.advance()
        return contents

    def key(self, name: str, content: str, record: Record) -> str:
        mask = self.masks.files.get(self.files[name]) if self.masks else None
        given = self.given.given(self._spelled(name)) if self.given else None
        settings = record["settings"], self.describer.detector, int(self.describer.max_side)
        return digest(record["model"]["digest"], settings, content, mask and file_digest(mask), given)

    def find(self, name: str) -> Found:
        photo = Photo.read(self.files[name])
        mask = self.masks.read(self.files[name], photo) if self.masks else None
        if self.given is None:
            return photo, self.describer.detect(photo, mask), reduction(photo.size, self.describer.max_side)
        own, sigma = self._spelled(name), self.describer.usual_scale(photo) if self.scale is None else self.scale
        return photo, without_masked(self.given.keypoints(own, photo, sigma), photo, mask), self.given.uncertainty(own)

    def _spelled(self, name: str) -> str:
        return (self.given and self.given.find(name)) or name


def _describe_missing(job: _Job, work: Work, keys: dict[str, str], contents: dict[str, str]) -> dict[str, int]:
    """Returns the number of keypoints of each photo that `work` now has."""

    def find(name: str) -> Found | None:
        try:
            return job.find(name)
        except BadPhotoError as error:
            log.warning(f"skipped {error}")
            return None

    counts = {}
    for name, key in keys.items():
        if kept := work.find(key):
            counts[name] = len(kept["keypoints"])
    missing = [name for name in keys if name not in counts]
    if counts:
        log.info(f"kept the features of {counted(len(counts), 'photo')}; {len(missing):,} left to describe")
    if job.given:  # keypoints that do not fit their photo are refused before any work is done
        missing = list(filter(find, missing))
    progress = Progress("describing", len(keys), "photos", len(counts))
    with progress, closing(ordered_map(find, missing, 1)) as results:
        for name, found in zip(missing, results, strict=True):
            if found:
                photo, keypoints, uncertainty = found
                descriptors = job.describer.describe(photo, keypoints, name)
                work.add(keys[name], features_item(contents[name], photo, keypoints, descriptors, uncertainty))
                counts[name] = len(keypoints)
            progress.advance()
    return {name: counts[name] for name in keys if name in counts}


def _named(sources: list[Path]) -> tuple[Path, dict[str, Path]]:
    """The deepest folder that holds all the photos, which COLMAP and hloc are given, and their paths from there."""
    if not sources:
        raise PatchmillError("give at least one photo or folder")
    places = [Path(os.path.abspath(source)) for source in sources]  # noqa: PTH100 (a link keeps its own name)
    folders = [place.parent if place.is_file() else place for place in places]
    root = Path(os.path.commonpath(folders))
    files: dict[str, Path] = {}
    for source, place, folder in zip(sources, places, folders, strict=True):
        # From the top of the file system, a name would be a path of this machine.
        steps = folder.relative_to(root if root.name else place.parent)
        found = photos_in(source)
        for name in without_companions(source, list(found)) if source.is_dir() else found:
            file = files.setdefault(str(steps / name), found[name])
            if file != found[name] and not file.samefile(found[name]):
                raise PatchmillError(f"{file} and {found[name]} would have one name; link both into one folder")
    return root, files

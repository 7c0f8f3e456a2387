"""Folders of photos to a file of features."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from patchmill.features.describing import Describer
from patchmill.features.hloc import FeatureFile, write_features
from patchmill.features.model import Shape
from patchmill.features.opening import open_model
from patchmill.features.replacing_features import features_loss
from patchmill.features.storage import Record, source_mark, writing
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import DETECTED_SIDE, KEYPOINTS
from patchmill.ingest.base.outputs import Output
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.text import some_of
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.base.wording import counted
from patchmill.ingest.corpus.manifest import Radii
from patchmill.ingest.photos.companions import without_companions
from patchmill.ingest.photos.keypoints import Keypoints
from patchmill.ingest.photos.reading import BadPhotoError, Photo, check_photo, photos_in

Location = str | os.PathLike[str]


def describe_photos(
    model: Any,
    photos: Location | Iterable[Location],
    out: Location,
    *,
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
    """
    describer = Describer.of(open_model(model), max_keypoints, max_side, detector, radii, size)
    files = _named([Path(photos)] if isinstance(photos, str | os.PathLike) else list(map(Path, photos)))

    def read(name: str) -> tuple[Photo, Keypoints, float]:
        photo = Photo.read(files[name])
        if given is None:
            return photo, describer.detect(photo), describer.reduction(photo)
        if (own := given.find(name)) is None:
            raise BadPhotoError(files[name], f"{keypoints} has no keypoints for {name}")
        sigma = describer.usual_scale(photo) if scale is None else scale
        return photo, given.keypoints(own, photo, sigma), given.uncertainty(own)

    def prepare(name: str) -> tuple[str, Photo, Keypoints, float] | None:
        try:
            return name, *read(name)
        except BadPhotoError as error:
            log.warning(f"skipped {error}")
            skipped.append(name)
            return None

    counts, skipped = dict[str, int](), list[str]()
    with ExitStack() as stack:
        given = stack.enter_context(closing(FeatureFile(Path(keypoints)))) if keypoints else None
        for name, file in files.items():  # most faults can be named before any work is done
            try:
                if given:
                    read(name)
                else:
                    check_photo(file)
            except BadPhotoError as error:
                error.unless_skipping(skip_bad)

        record = _record(describer, given, scale, Path(out))
        inputs = [Path(path) for path in (describer.model.name, keypoints, *files.values()) if path]
        loss = features_loss(record, files, describer.describe)
        output = Output(Path(out), loss, overwrite, [path for path in inputs if path.exists()])

        apply = stack.enter_context(writing(output, record))
        progress = stack.enter_context(Progress("describing", len(files), "photos"))
        prepared = stack.enter_context(closing(ordered_map(prepare, files, 1)))
        for name, photo, found, uncertainty in filter(None, prepared):
            apply(write_features, name, photo.size, found, describer.describe(photo, found, name), uncertainty)
            counts[name] = len(found)
            progress.advance()
        if not counts:
            raise PatchmillError(f"no photo could be described: {some_of(skipped)}")
    if skipped and not skip_bad:  # damage that showed only in decoding must not cost the other photos
        raise PatchmillError(
            f"{some_of(skipped)} cannot be read, so {out} holds only the other {counted(len(counts), 'photo')}. "
            "Replace what is damaged and run this again, or accept that with --skip-bad"
        )
    if blank := [name for name, count in counts.items() if not count]:
        log.warning(f"there are no keypoints in {some_of(blank)}")
    return counts


def _record(describer: Describer, given: FeatureFile | None, scale: float | None, out: Path) -> Record:
    """Its settings are those that decide the keypoints."""
    settings: Record = {}
    if given is None:
        settings = {"detector": describer.detector, "max_keypoints": int(describer.max_keypoints)}
    elif scale is not None:
        settings = {"scale": float(scale)}
    if given is None or (scale is None and not given.has_scales):
        settings["max_side"] = int(describer.max_side)
    geometry = describer.geometry
    shape, radii = (geometry.shape, geometry.radii) if geometry else (None, None)
    return {
        "model": {"name": Path(describer.model.name).name, "patch_size": shape, "radii": radii},
        "source": source_mark(given.path, out) if given else None,
        "settings": settings,
    }


def _named(sources: list[Path]) -> dict[str, Path]:
    """Photos by their paths from the deepest folder that holds them all, which is what COLMAP and hloc are given."""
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
    return files

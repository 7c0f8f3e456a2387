"""Photos to keypoints and descriptors. Patches are cut by the geometry that the model records, as its corpus was."""

import math
import os
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.features.hloc import FeatureFile, write_features, writing
from patchmill.features.model import Model, Shape, on_host
from patchmill.features.opening import open_model
from patchmill.ingest.base import arguments
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import DETECTED_SIDE, KEYPOINTS
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.text import some_of
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.corpus.manifest import Radii, same_radius
from patchmill.ingest.photos.cutter import Geometry, cut
from patchmill.ingest.photos.detector import detect
from patchmill.ingest.photos.keypoints import Keypoints, inside, keypoints_from, positions
from patchmill.ingest.photos.reading import BadPhotoError, Photo, check_photo, photos_in

Descriptors = NDArray[np.float32]
Location = str | os.PathLike[str]

PIXELS_AT_ONCE = 2**24
"""Many patches are cut before any is described, because a model's threads keep spinning for a while after each call."""


def describe(
    model: Any,
    image: Any,
    keypoints: Any = None,
    *,
    max_keypoints: int = KEYPOINTS,
    max_side: int = DETECTED_SIDE,
    radii: Radii | None = None,
    size: int | Shape | None = None,
) -> tuple[Keypoints, Descriptors]:
    """An image's keypoints, as rows of x, y, σ and the angle in degrees, and their descriptors, as rows of unit length.

    `model` is anything that `open_model` takes or gives. `image` is a path, a Pillow image, a gray or RGB array, or a
    tensor. `keypoints` may be OpenCV's, kornia's frames, or rows as above with or without the angle. By default, the
    `max_keypoints` strongest are detected in a copy of at most `max_side` pixels. `radii` and `size` are those of the
    model's patches, and are needed only if it does not record them.
    """
    if isinstance(image, str | os.PathLike) and Path(image).is_dir():
        raise PatchmillError(f"{image} is a folder; describe takes one photo, and describe_photos a whole folder")
    model = open_model(model)
    geometry, photo = geometry_of(model, radii, size), Photo.of(image)
    found = _detect(photo, geometry, max_keypoints, max_side) if keypoints is None else keypoints_from(keypoints)
    return found, describe_keypoints(model, geometry, photo, found)


def describe_photos(
    model: Any,
    photos: Location,
    out: Location,
    *,
    keypoints: Location | None = None,
    scale: float | None = None,
    max_keypoints: int = KEYPOINTS,
    max_side: int = DETECTED_SIDE,
    radii: Radii | None = None,
    size: int | Shape | None = None,
    skip_bad: bool = False,
) -> dict[str, int]:
    """`patchmill describe`: write a folder's features in hloc's layout. Returns each photo's number of keypoints.

    `keypoints` is a file in that layout, whose keypoints are described in place of detected ones. `scale` is their σ
    if they have none.
    """
    model = open_model(model)
    geometry, files = geometry_of(model, radii, size), photos_in(Path(photos))
    if not skip_bad:  # most bad photos can be named before any work is done
        for path in files.values():
            try:
                check_photo(path)
            except BadPhotoError as error:
                error.unless_skipping(skip_bad)

    def prepare(name: str) -> tuple[str, Photo, Keypoints] | None:
        try:
            photo = Photo.read(files[name])
            if given is None:
                return name, photo, _detect(photo, geometry, max_keypoints, max_side)
            if (own := given.find(name)) is None:
                raise BadPhotoError(files[name], f"{keypoints} has no keypoints for {name}")
            return name, photo, given.keypoints(own, photo, scale)
        except BadPhotoError as error:
            error.unless_skipping(skip_bad)
            log.warning(f"skipped {error}")
            return None

    counts = {}
    with (
        closing(FeatureFile(Path(keypoints))) if keypoints else nullcontext() as given,
        writing(Path(out), "descriptors", given.path if given else None) as file,
        Progress("describing", len(files), "photos") as progress,
        closing(ordered_map(prepare, files, 1)) as prepared,
    ):
        for name, photo, found in filter(None, prepared):
            write_features(file, name, photo.size, found, describe_keypoints(model, geometry, photo, found, name))
            counts[name] = len(found)
            progress.advance()
        if not counts:
            raise PatchmillError(f"every photo in {photos} was skipped")
    if blank := [name for name, count in counts.items() if not count]:
        log.warning(f"there are no keypoints in {some_of(blank)}")
    return counts


def geometry_of(model: Model, radii: Radii | None, size: int | Shape | None = None) -> Geometry:
    """How to cut the model's patches. Wrong radii would lose most matches without a sign, so none are guessed."""
    radii = arguments.converted("radii", arguments.radii, radii) or model.radii
    shape = arguments.converted("size", arguments.patch_size, size) or model.shape
    if shape is None:
        raise PatchmillError(f"{model.name} does not record the size of its patches; give it in Python, like size=32")
    if model.shape not in (None, shape):
        raise PatchmillError(f"{model.name} takes patches of {model.shape}; leave out size")
    if radii is None:
        raise PatchmillError(
            f"{model.name} does not record how its patches were cut. Give their radii in a keypoint's sigmas: "
            "--radii INNER,OUTER for log-polar ones and --radii 0,HALF_SIDE for Cartesian ones, or radii= in Python"
        )
    if model.radii and not all(map(same_radius, radii, model.radii)):
        raise PatchmillError(f"{model.name} learnt from {Geometry(shape, model.radii)}; leave out the radii")
    geometry = Geometry(shape, model.radii or radii)
    if model.log_polar not in (None, geometry.log_polar):
        raise PatchmillError(f"{model.name} is not for {geometry}; of radii, only Cartesian ones start at 0")
    return geometry


def describe_keypoints(
    model: Model, geometry: Geometry, photo: Photo, keypoints: Keypoints, name: object = "the image"
) -> Descriptors:
    """The keypoints are in the frame in which the photo is stored."""
    if not len(keypoints):
        return np.empty((0, model.descriptor_length(geometry.shape)), np.float32)
    if (outside := ~inside(positions(keypoints), photo.size, margin=-1)).any():
        raise PatchmillError(
            f"{outside.sum():,} keypoints, such as {tuple(keypoints[outside.argmax(), :2].tolist())}, lie outside "
            f"the {photo.size[0]}×{photo.size[1]} pixels of {name}; they are x and then y, before any EXIF rotation"
        )
    described, upright = [], photo.to_upright(keypoints)
    cut_at_once, batch = max(1, PIXELS_AT_ONCE // math.prod(geometry.shape)), 4 * model.batch_size(geometry.shape)
    for start in range(0, len(upright), cut_at_once):
        patches = cut(photo.pixels, upright[start : start + cut_at_once], geometry, model.threads)
        for pixels in np.split(patches, range(batch, len(patches), batch)):
            described.append(model(pixels[:, None] / np.float32(255)))
    descriptors = np.concatenate([on_host(some) for some in described], dtype=np.float32)
    if not np.isfinite(descriptors).all():
        raise PatchmillError(f"{model.name} gives descriptors that are not finite")
    descriptors /= np.linalg.norm(descriptors, axis=1, keepdims=True).clip(min=1e-12)
    return descriptors


def _detect(photo: Photo, geometry: Geometry, most: int, side: int) -> Keypoints:
    if most < 1 or side < 16:
        raise PatchmillError(f"max_keypoints must be at least 1 and max_side at least 16, not {most} and {side}")
    return photo.to_stored(geometry.distinct(detect(photo.pixels, most, side)))

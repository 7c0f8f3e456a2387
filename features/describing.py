"""A photo to keypoints and descriptors. Patches are cut by the geometry that the model records, as its corpus was."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.features.model import Model, Shape, on_host
from patchmill.features.opening import open_model
from patchmill.ingest.base import arguments
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import DETECTED_SIDE, KEYPOINTS
from patchmill.ingest.corpus.manifest import Radii
from patchmill.ingest.patch_kind import PatchKind
from patchmill.ingest.photos.cutter import Geometry, cut
from patchmill.ingest.photos.detector import detect
from patchmill.ingest.photos.keypoints import Keypoints, inside, keypoints_from, positions
from patchmill.ingest.photos.reading import Photo

Descriptors = NDArray[np.float32]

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
    found = (
        detect_keypoints(photo, geometry, max_keypoints, max_side) if keypoints is None else keypoints_from(keypoints)
    )
    return found, describe_keypoints(model, geometry, photo, found)


def geometry_of(model: Model, radii: Radii | None, size: int | Shape | None = None) -> Geometry:
    """How to cut the model's patches. Wrong radii would lose most matches without a sign, so none are guessed."""
    radii = arguments.converted("radii", arguments.radii, radii) or model.radii
    shape = arguments.converted("size", arguments.patch_size, size) or model.shape
    if shape is None:
        raise PatchmillError(f"{model.name} does not record the size of its patches; give it in Python, like size=32")
    if radii is None:
        raise PatchmillError(
            f"{model.name} does not record how its patches were cut. Give their radii in a keypoint's sigmas: "
            "--radii INNER,OUTER for log-polar ones and --radii 0,HALF_SIDE for Cartesian ones, or radii= in Python"
        )
    remedy = "leave out the radii" if model.radii else "of radii, only Cartesian ones start at 0"
    model.kind.check(model.name, PatchKind(radii=radii), "this command", remedy)
    if model.shape not in (None, shape):
        raise PatchmillError(f"{model.name} takes patches of {model.shape}; leave out size")
    return Geometry(shape, model.radii or radii)


def describe_keypoints(
    model: Model, geometry: Geometry, photo: Photo, keypoints: Keypoints, name: object = "the image"
) -> Descriptors:
    """The keypoints are in the frame in which the photo is stored."""
    if not len(keypoints):
        return np.empty((0, model.descriptor_length(geometry.shape)), np.float32)
    slack = 1 + max(photo.size) / 2**11  # hloc stores keypoints as float16, which rounds them by that share
    if (outside := ~inside(positions(keypoints), photo.size, margin=-slack)).any():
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


def detect_keypoints(photo: Photo, geometry: Geometry, most: int, side: int) -> Keypoints:
    if most < 1 or side < 16:
        raise PatchmillError(f"max_keypoints must be at least 1 and max_side at least 16, not {most} and {side}")
    return photo.to_stored(geometry.distinct(detect(photo.pixels, "sift", most, side)))

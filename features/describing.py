"""A photo to keypoints and descriptors, by the detector and the geometry that the model records of its corpus."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from patchmill.features.baselines import RootSift
from patchmill.features.model import Model, Shape, on_host
from patchmill.features.opening import open_model
from patchmill.ingest.base import arguments
from patchmill.ingest.base.detectors import detector_for
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import DETECTED_SIDE, KEYPOINTS
from patchmill.ingest.corpus.manifest import Radii
from patchmill.ingest.patch_kind import PatchKind
from patchmill.ingest.photos import corners
from patchmill.ingest.photos.cutter import Geometry, cut
from patchmill.ingest.photos.detector import detect, reduction, root_sift
from patchmill.ingest.photos.keypoints import Gray, Keypoints, inside, keypoints_from, positions, unmasked
from patchmill.ingest.photos.masks import mask_for
from patchmill.ingest.photos.reading import Photo
from patchmill.ingest.sources.images.channels import Mask

Descriptors = NDArray[np.float32]

PIXELS_AT_ONCE = 2**24
"""Many patches are cut before any is described, because torch's threads keep spinning for a while after each call."""


def describe(
    model: Any,
    image: Any,
    keypoints: Any = None,
    *,
    mask: Any = None,
    max_keypoints: int = KEYPOINTS,
    max_side: int = DETECTED_SIDE,
    detector: str | None = None,
    radii: Radii | None = None,
    size: int | Shape | None = None,
) -> tuple[Keypoints, Descriptors]:
    """An image's keypoints, as rows of x, y, σ and the angle in degrees, and their descriptors, as rows of unit length.

    `model` is anything that `open_model` takes or gives, such as "pretrained". `image` is a path, a Pillow image, a
    gray or RGB array, or a tensor. `keypoints` may be OpenCV's, kornia's frames, or rows as above with or without the
    angle; a model of corners also takes x and y alone. By default, the `max_keypoints` strongest are detected in a
    copy of at most `max_side` pixels, by the model's own `detector`: "corners" or "sift". `radii` and `size` are those
    of the model's patches, and are needed only if it does not record them. `mask` is an image too: no
    keypoint lies where it is 0, and any that is given there is left out.
    """
    if isinstance(image, str | os.PathLike) and Path(image).is_dir():
        raise PatchmillError(f"{image} is a folder; describe takes one photo, and describe_photos a whole folder")
    describer = Describer.of(open_model(model), max_keypoints, max_side, detector, radii, size)
    photo = Photo.of(image)
    mask = None if mask is None else mask_for(photo, mask)
    if keypoints is None:
        found = describer.detect(photo, mask)
    else:
        found = without_masked(keypoints_from(keypoints, describer.usual_scale(photo)), photo, mask)
    return found, describer.describe(photo, found)


@dataclass(frozen=True)
class Describer:
    """A model, with the way to find its keypoints and to cut its patches."""

    model: Model
    geometry: Geometry | None
    """None for RootSIFT."""
    detector: str
    max_keypoints: int
    max_side: int

    @classmethod
    def of(
        cls,
        model: Model,
        max_keypoints: int,
        max_side: int,
        detector: str | None = None,
        radii: Radii | None = None,
        size: int | Shape | None = None,
    ) -> Self:
        if max_keypoints < 1 or max_side < 16:
            raise PatchmillError(
                f"max_keypoints must be at least 1 and max_side at least 16, not {max_keypoints} and {max_side}"
            )
        if isinstance(model, RootSift):
            if detector not in (None, "sift") or radii is not None or size is not None:
                raise PatchmillError("rootsift has SIFT's detector and window; leave out the detector, radii and size")
            return cls(model, None, "sift", max_keypoints, max_side)
        geometry = geometry_of(model, radii, size)
        # Patches of unknown origin are most likely of blobs, which have a scale of their own as SIFT's keypoints do.
        detector = detector_for(geometry.log_polar, detector or model.detector or "sift")
        return cls(model, geometry, detector, max_keypoints, max_side)

    def detect(self, photo: Photo, mask: Mask | None = None) -> Keypoints:
        """In the frame in which the photo is stored."""
        found = detect(photo.pixels, self.detector, self.max_keypoints, self.max_side, mask)
        return photo.to_stored(self.geometry.distinct(found) if self.geometry else found[: self.max_keypoints])

    def usual_scale(self, photo: Photo) -> float | None:
        """The σ for keypoints that have none. Most corners share one, but a blob's cannot be guessed."""
        return corners.SIGMAS[0] * reduction(photo.size, self.max_side) if self.detector == "corners" else None

    def describe(self, photo: Photo, keypoints: Keypoints, name: object = "the image") -> Descriptors:
        """The keypoints are in the frame in which the photo is stored."""
        slack = 1 + max(photo.size) / 2**11  # hloc stores keypoints as float16, which rounds them by that share
        if (outside := ~inside(positions(keypoints), photo.size, margin=-slack)).any():
            raise PatchmillError(
                f"{outside.sum():,} keypoints, such as {tuple(keypoints[outside.argmax(), :2].tolist())}, lie outside "
                f"the {photo.size[0]}×{photo.size[1]} pixels of {name}; they are x and then y, before any EXIF rotation"
            )
        if self.geometry is None:
            return root_sift(photo.pixels, photo.to_upright(keypoints), self.max_side)
        return describe_keypoints(self.model, self.geometry, photo, keypoints)


def without_masked(keypoints: Keypoints, photo: Photo, mask: Mask | None) -> Keypoints:
    """The keypoints are in the frame in which the photo is stored, and the mask is upright."""
    return keypoints if mask is None else keypoints[unmasked(photo.to_upright(keypoints), mask)]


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


def describe_keypoints(model: Model, geometry: Geometry, photo: Photo, keypoints: Keypoints) -> Descriptors:
    if not len(keypoints):
        return np.empty((0, model.descriptor_length(geometry.shape)), np.float32)
    upright, step = photo.to_upright(keypoints), max(1, PIXELS_AT_ONCE // math.prod(geometry.shape))
    parts = np.split(upright, range(step, len(upright), step))
    return np.concatenate([describe_patches(model, cut(photo.pixels, part, geometry, model.threads)) for part in parts])


def describe_patches(model: Model, patches: Gray) -> Descriptors:
    step = 4 * model.batch_size((patches.shape[1], patches.shape[2]))
    described = [model(some[:, None] / np.float32(255)) for some in np.split(patches, range(step, len(patches), step))]
    descriptors = np.concatenate([on_host(some) for some in described], dtype=np.float32)
    if not np.isfinite(descriptors).all():
        raise PatchmillError(f"{model.name} gives descriptors that are not finite")
    descriptors /= np.linalg.norm(descriptors, axis=1, keepdims=True).clip(min=1e-12)
    return descriptors

"""Photos as people have them, as upright 8-bit gray."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import MAX_PHOTO_PIXELS, MAX_PHOTO_SIDE
from patchmill.ingest.base.progress import log
from patchmill.ingest.base.text import some_of
from patchmill.ingest.photos.gray import eight_bits
from patchmill.ingest.photos.keypoints import Gray, Keypoints, carried, homography, keypoints_at, positions
from patchmill.ingest.sources.folders import Folder, walk
from patchmill.ingest.sources.image_files import FORMATS, has_image_suffix
from patchmill.ingest.sources.images.channels import Decoded, orientation_of
from patchmill.ingest.sources.images.decoding import UnreadableError, check_whole, decode

UNREAD_SUFFIXES = tuple(f".{kind}" for kind in "arw cr2 cr3 dng gif heic heif jp2 jxl nef orf pef raf rw2".split())  # noqa: SIM905
"""Many raw formats are TIFFs whose first page is a thumbnail, so photos are known by their suffixes."""


class BadPhotoError(PatchmillError):
    """What `--skip-bad` passes over."""

    def __init__(self, file: Path, reason: str) -> None:
        super().__init__(f"{file}: {reason}")
        self.file, self.reason = file, reason

    def unless_skipping(self, skip_bad: bool) -> None:
        if not skip_bad:
            raise PatchmillError(f"{self}. Or leave it out with --skip-bad") from self


@dataclass(frozen=True)
class Photo:
    """COLMAP and hloc ignore EXIF's rotation, so keypoints come and go in the frame in which the file is stored."""

    pixels: Gray
    """Upright."""
    orientation: int = 1

    @classmethod
    def read(cls, file: Path) -> Self:
        return cls.of(file)

    @classmethod
    def of(cls, image: Any) -> Self:
        """From a path, a Pillow image, an array of gray or RGB and any alpha, or a tensor with its channels first."""
        if isinstance(image, cls):
            return image
        decoded = decoded_from(image)
        return cls(eight_bits(decoded.pixels, decoded.shown), decoded.orientation)

    @property
    def size(self) -> tuple[int, int]:
        """The width and height as stored."""
        height, width = self.pixels.shape
        return (height, width) if self.orientation in (5, 6, 7, 8) else (width, height)

    def to_stored(self, keypoints: Keypoints) -> Keypoints:
        return keypoints if self.orientation == 1 else carried(keypoints, homography(self._storing))

    def to_upright(self, keypoints: Keypoints) -> Keypoints:
        return keypoints if self.orientation == 1 else carried(keypoints, homography(np.linalg.inv(self._storing)))

    def with_upright_angles(self, keypoints: Keypoints) -> Keypoints:
        """The same keypoints, with angles that point to the right in the upright photo."""
        angles = self.to_stored(np.array([[0, 0, 1, 0]], np.float32))[:, 3]
        return keypoints_at(positions(keypoints), keypoints[:, 2], angles)

    @property
    def _storing(self) -> NDArray[np.float64]:
        height, width = self.pixels.shape
        x = (-1, 0, width - 1) if self.orientation in (2, 3, 6, 7) else (1, 0, 0)
        y = (0, -1, height - 1) if self.orientation in (3, 4, 7, 8) else (0, 1, 0)
        return np.array([y, x, (0, 0, 1)] if self.orientation in (5, 6, 7, 8) else [x, y, (0, 0, 1)], float)


def decoded_from(image: Any) -> Decoded:
    """Whatever `Photo.of` takes, at its own depth."""
    if isinstance(image, str | os.PathLike):
        with _naming(Path(image)):
            return decode(Path(image), _check_size)
    if isinstance(image, Image.Image):
        _check_size(image.height, image.width)
        decoded = Decoded.of_pillow(image)  # which loads it: a TIFF has then rotated itself
        return decoded.rotated(orientation_of(image))
    if hasattr(image, "detach"):
        narrow = image.is_floating_point() and image.element_size() < 4  # NumPy has no bfloat16
        image = (image.float() if narrow else image).detach().cpu()
        image = (image.movedim(-3, -1) if image.ndim > 2 and image.shape[-3] in (1, 3, 4) else image).squeeze(0)
    pixels = np.asarray(image)
    if pixels.dtype.kind not in "buif" or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (2,), (3,), (4,)):
        raise PatchmillError(
            f"an image is a path, or numbers of shape (height, width) or (height, width, 3), not "
            f"{type(image).__name__} of shape {pixels.shape}"
        )
    _check_size(*pixels.shape[:2])
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).any():
        raise PatchmillError("none of the image's pixels are finite")
    return Decoded.of(pixels)


def check_photo(file: Path) -> None:
    """What shows without decoding it: a bad header, a size past the limit, or a missing end."""
    with _naming(file):
        check_whole(file, _check_size)


def folders_of(root: Path) -> list[Folder]:
    """The folders under `root`, where only photos count as images."""
    if not root.exists():
        raise PatchmillError(f"{root} does not exist; check the path")
    folders = []
    for folder in walk(root):
        others = [name for name in folder.images if not has_image_suffix(name)] + folder.others
        folders.append(Folder(folder.steps, list(filter(has_image_suffix, folder.images)), others))
    names = (folder.path_of(name) for folder in folders for name in folder.others)
    if unread := [name for name in names if name.lower().endswith(UNREAD_SUFFIXES)]:
        log.warning(f"{root}: left out {some_of(unread)}; to use them, save them as JPEG, PNG or TIFF")
    return folders


def photos_in(path: Path) -> dict[str, Path]:
    """By their paths within a folder; or one photo, by its name."""
    if path.is_file():
        return {path.name: path}
    if not (names := [folder.path_of(name) for folder in folders_of(path) for name in folder.images]):
        raise no_photos(path)
    return {name: path / name for name in names}


def no_photos(path: Path) -> PatchmillError:
    return PatchmillError(f"{path} holds no photos: no {FORMATS} files")


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    if file.name.lower().endswith(UNREAD_SUFFIXES):
        raise BadPhotoError(file, f"{file.suffix} files are not read; save it as JPEG, PNG or TIFF")
    try:
        yield
    except UnreadableError as error:
        raise BadPhotoError(file, str(error)) from error


def _check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PHOTO_PIXELS or max(height, width) > MAX_PHOTO_SIDE:
        raise UnreadableError(
            f"the image is {width}×{height}, and a photo has from one pixel to {MAX_PHOTO_PIXELS // 10**6} megapixels, "
            f"and at most {MAX_PHOTO_SIDE:,} a side; shrink it"
        )

"""Photos as people have them, as upright 8-bit gray."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import MAX_PHOTO_PIXELS, MAX_PHOTO_SIDE
from patchmill.ingest.base.progress import log
from patchmill.ingest.base.text import some_of
from patchmill.ingest.photos.keypoints import Gray, Keypoints, carried, homography, keypoints_at, positions
from patchmill.ingest.sources.folders import Folder, walk
from patchmill.ingest.sources.image_files import has_image_suffix
from patchmill.ingest.sources.images.decoding import UnreadableError, decode, read_header
from patchmill.ingest.sources.pixels import luma

UNREAD_SUFFIXES = tuple(f".{kind}" for kind in "arw avif cr2 cr3 dng gif heic heif jxl nef orf raf rw2 webp".split())  # noqa: SIM905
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
        with _naming(file):
            pixels, orientation = decode(file, _check_size)
            return cls(_eight_bits(pixels), orientation)

    @classmethod
    def of(cls, image: Any) -> Self:
        """From a path, a Pillow image, a gray or RGB array, or a tensor with its channels first."""
        if isinstance(image, cls):
            return image
        if isinstance(image, str | os.PathLike):
            return cls.read(Path(image))
        if isinstance(image, Image.Image):
            upright = ImageOps.exif_transpose(image)  # which loads it: a TIFF has then rotated itself
            gray = upright if image.mode.startswith(("I", "F")) else upright.convert("L")
            return cls(cls.of(np.asarray(gray)).pixels, image.getexif().get(Tag.Orientation, 1))
        if hasattr(image, "detach"):
            image = (image.float() if image.is_floating_point() else image).detach().cpu()
            image = (image.movedim(-3, -1) if image.ndim > 2 and image.shape[-3] <= 4 else image).squeeze(0)
        pixels = np.asarray(image)
        if pixels.dtype.kind not in "buif" or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
            raise PatchmillError(
                f"an image is a path, or numbers of shape (height, width) or (height, width, 3), not "
                f"{type(image).__name__} of shape {pixels.shape}"
            )
        _check_size(*pixels.shape[:2])
        pixels = np.atleast_3d(pixels)
        return cls(_eight_bits(luma(pixels) if pixels.shape[2] > 1 else pixels[..., 0]))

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


def check_photo(file: Path) -> None:
    """What its header alone can show."""
    with _naming(file):
        _check_size(*read_header(file).shape)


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
    return PatchmillError(f"{path} holds no photos: no JPEG, PNG, TIFF, BMP or PGM files")


@contextmanager
def _naming(file: Path) -> Iterator[None]:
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


def _eight_bits(pixels: NDArray[Any]) -> Gray:
    """Values that fill a usual range keep their brightness. Others, such as 12 bits in 16, are stretched."""
    if pixels.dtype == np.uint8:
        return np.ascontiguousarray(pixels)
    low, high = float(pixels.min()), float(pixels.max())
    if not np.isfinite([low, high]).all():
        raise UnreadableError("some of the image's pixels are not finite; fill them in")
    if low >= 0:
        bright = 4 * float(np.percentile(pixels[::3, ::3].astype(float), 99.9, method="lower"))
        if 0 < bright < high:  # a few hot pixels must not darken all the others
            high = float(pixels.max(initial=0, where=pixels <= bright))
        for white in 1, 255, 65535:
            if white / 4 < high <= white:
                low, high = 0, white
    values = np.subtract(pixels, low, dtype=np.float32)
    values *= 255 / (high - low or 1)
    return np.ascontiguousarray(np.rint(values.clip(0, 255, out=values), out=values), np.uint8)

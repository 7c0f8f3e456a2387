"""Masks in COLMAP's convention: no keypoint lies on a black pixel."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import cv2
import numpy as np

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.ingest.base.text import composed, some_of
from patchmill.ingest.photos.reading import BadPhotoError, Photo, check_photo, decoded_from, folders_of
from patchmill.ingest.sources.images.channels import Decoded, Mask, upright
from patchmill.ingest.sources.images.decoding import UnreadableError, read_header

LOSSY = "JPEG", "WEBP", "AVIF"
GRAY_SHARE = 0.1
"""More of a mask than this is not just the soft edge of what it hides."""


class Masks:
    """The masks of some photos. `photos` has their files, by their paths from the folder that `source` mirrors."""

    def __init__(self, source: Path, photos: Mapping[str, Path]) -> None:
        self.files = dict.fromkeys(photos.values(), source) if source.is_file() else _paired(source, photos)
        """Each photo's mask, by the photo's file."""
        masks, place = {file.resolve() for file in self.files.values()}, source.resolve()
        within = {file for file in photos.values() if file.parent.resolve().is_relative_to(place)}
        spare = set() if within == set(photos.values()) else within
        self.photos = {name: file for name, file in photos.items() if file not in spare and file.resolve() not in masks}
        """Without those that are themselves masks."""
        self._warned: set[str] = set()
        bare = list({file: name for name, file in self.photos.items() if file not in self.files}.values())
        if len(bare) == len(set(self.photos.values())):
            name = next(iter(self.photos or photos))
            raise PatchmillError(f"{source} holds no mask for any photo; that of {name} would be {source / name}.png")
        if bare:
            log.warning(f"{source} has no mask for {some_of(bare)}, so keypoints may lie anywhere there")

    def check(self, file: Path) -> None:
        """What shows without decoding the photo in `file`, or its mask."""
        if mask := self.files.get(file):
            check_photo(mask)
            with suppress(UnreadableError):  # the photo's own faults are named where it is read
                ours, theirs = read_header(mask).shape, read_header(file).shape
                if not _is_scaled(sorted(ours), sorted(theirs)):
                    raise BadPhotoError(mask, _misfit(ours, theirs))

    def read(self, file: Path, photo: Photo) -> Mask | None:
        """That of the photo in `file`, as `mask_for` gives it."""
        return mask_for(photo, self.files[file], self._warned) if file in self.files else None


def mask_for(photo: Photo, source: Any, warned: set[str] | None = None) -> Mask:
    """True where keypoints may lie, for each of the upright photo's pixels. `source` is whatever a photo may be.

    `warned` has the warnings that need not be given again, and gains any new one.
    """
    file = Path(source) if isinstance(source, str | os.PathLike) else None
    decoded, doubts = decoded_from(source), list[str]()
    kind = read_header(file).kind if file else str(getattr(source, "format", ""))
    try:
        mask = _not_black(decoded, kind.endswith(LOSSY), doubts)
        mask = _fitted(mask, photo, decoded.orientation, doubts)
    except UnreadableError as error:
        raise (BadPhotoError(file, str(error)) if file else PatchmillError(f"the mask: {error}")) from error
    warned = set() if warned is None else warned
    for doubt in doubts:
        if doubt not in warned:
            warned.add(doubt)
            log.warning(f"{f'{file}, and any mask like it' if file else 'the mask'}: {doubt}")
    return mask


def _paired(folder: Path, photos: Mapping[str, Path]) -> dict[Path, Path]:
    """The mask of `a/b.jpg` is `a/b.jpg.png`, or else `a/b.png`. Any other format will do where there is no PNG."""
    images = [place.path_of(name) for place in folders_of(folder) for name in place.images]
    images.sort(key=lambda name: name.lower().endswith(".png"))
    by_stem, pairs = {_stem(name): folder / name for name in images}, {}
    for name, file in photos.items():
        mask = by_stem.get(composed(name)) or by_stem.get(_stem(name))
        if mask and not (file.exists() and mask.exists() and mask.samefile(file)):
            pairs[file] = mask
    return pairs


def _stem(name: str) -> str:
    return composed(name.removesuffix(PurePosixPath(name).suffix))


def _not_black(decoded: Decoded, is_lossy: bool, doubts: list[str]) -> Mask:
    """What is transparent counts as black, as it is hidden in a photo, unless that would leave nothing."""
    values = np.nan_to_num(decoded.pixels)
    white = float(values.max())
    # Lossy formats ripple at every edge, so black is not 0 there.
    mask: Mask = values > (white / 2 if is_lossy else 0)
    if decoded.shown is not None and (mask & decoded.shown).any():
        mask &= decoded.shown
    elif decoded.shown is not None and decoded.shown.any() and not mask.any():
        raise UnreadableError("it is only black and transparent, which is ambiguous; save it in black and white")
    if is_lossy and np.mean(abs(values - np.float32(white / 2)) < white / 4) > GRAY_SHARE:
        raise UnreadableError("it has much gray, so it is no mask; save masks in black and white, best as PNG")
    if np.mean(mask & (values < white / 2)) > GRAY_SHARE:
        doubts.append("it has much dark gray, but only black keeps keypoints off")
    return mask


def _fitted(mask: Mask, photo: Photo, orientation: int, doubts: list[str]) -> Mask:
    """COLMAP lays a mask on the photo as that is stored, but an editor shows the photo upright. Mostly, shapes tell."""
    as_stored = upright(mask, photo.orientation if orientation == 1 else 1)
    readings = [reading for reading in (as_stored, mask) if _is_scaled(reading.shape, photo.pixels.shape)]
    if not readings:
        raise UnreadableError(_misfit(mask.shape, photo.pixels.shape))
    if photo.orientation != 1 and not np.array_equal(readings[0], readings[-1]):
        doubts.append(
            "its photo is rotated by EXIF, and it was laid on the photo as stored, as COLMAP does; if it was drawn on "
            "the upright photo, rotate it to match"
        )
    values = np.ascontiguousarray(readings[0]).view(np.uint8)
    return cv2.resize(values, photo.pixels.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT).view(bool)


def _is_scaled(a: Any, b: Any) -> bool:
    """Whether two shapes have one aspect, to within a pixel of the smaller or 1%."""
    across, down = a[0] * b[1], a[1] * b[0]
    return bool(abs(across - down) <= max(*a, *b, across / 100))


def _misfit(mask: tuple[int, ...], photo: tuple[int, ...]) -> str:
    return f"it is {mask[1]}×{mask[0]}, but its photo is {photo[1]}×{photo[0]}; save it in the photo's shape"

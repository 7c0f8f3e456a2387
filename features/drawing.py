"""Two photos side by side, with lines between their matches."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from patchmill.features.describing import describe
from patchmill.features.model import Model
from patchmill.features.pairs.neighbours import match
from patchmill.features.pairs.verifying import unknown_cameras, verify_matches
from patchmill.ingest.base.errors import PatchmillError, needing_the_extra
from patchmill.ingest.base.outputs import FOREIGN, Output
from patchmill.ingest.base.progress import log
from patchmill.ingest.photos.detector import reduced, rescaling
from patchmill.ingest.photos.keypoints import Gray, Keypoints, positions
from patchmill.ingest.photos.reading import Photo

with needing_the_extra("photos"):
    import cv2

SIDE, GAP, LINES = 900, 8, 60
FRACTION_BITS = 4
FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
SIGNATURE = "patchmill draw"


def draw(
    model: Model, files: Sequence[Path], out: Path, ratio: float, overwrite: bool, **describing: Any
) -> tuple[int, int]:
    """Returns how many matches were verified and drawn, and how many were found. `describing` is for `describe`."""
    if out.suffix.lower() not in FORMATS:
        raise PatchmillError(f"{out} must end in .png or .jpg")
    output = Output(out, _unless_drawn, overwrite, files)
    a, b = map(Photo.read, files)
    (first, ours), (second, theirs) = (describe(model, photo, **describing) for photo in (a, b))
    for file, keypoints in zip(files, (first, second), strict=True):
        if not len(keypoints):
            log.warning(f"there are no keypoints in {file}: it is blank, or too small")
    found = match(ours, theirs, ratio=ratio)
    _, verified = verify_matches(unknown_cameras(a.size, b.size), first[:, :2], second[:, :2], found)
    i, j = verified.pairs.T
    picture, exif = Image.fromarray(_picture((a, b), (first[i], second[j]))), Image.Exif()
    exif[ExifTags.Base.Software] = SIGNATURE
    with output.partial() as partial:
        picture.save(partial, FORMATS[out.suffix.lower()], quality=85, exif=exif)
    return len(verified.pairs), len(found.pairs)


def _picture(photos: Sequence[Photo], matched: Sequence[Keypoints]) -> Gray:
    """In RGB. Every match has two dots, coloured by where it lies in the first photo. A few have a line too."""
    images = [reduced(photo.pixels, SIDE) for photo in photos]
    lefts = 0, images[0].shape[1] + GAP
    canvas = np.full((max(map(len, images)), lefts[1] + images[1].shape[1], 3), 255, np.uint8)
    ends = []
    for photo, image, keypoints, left in zip(photos, images, matched, lefts, strict=True):
        canvas[: len(image), left : left + image.shape[1]] = image[..., None]
        points = (rescaling(photo.pixels, image)(positions(photo.to_upright(keypoints))) + left) * 2**FRACTION_BITS
        ends.append(np.stack([points.real, points.imag], 1).round().astype(int).tolist())

    ramp = cv2.applyColorMap(np.linspace(30, 235, 256).astype(np.uint8), cv2.COLORMAP_TURBO).reshape(-1, 3).tolist()
    from_the_top = sorted(zip(*ends, strict=True), key=lambda line: line[0][::-1])
    for number, (start, end) in enumerate(from_the_top):
        colour = ramp[number * len(ramp) // len(from_the_top)]
        if number % math.ceil(len(from_the_top) / LINES) == 0:
            cv2.line(canvas, start, end, colour, 1, cv2.LINE_AA, FRACTION_BITS)
        for point in start, end:
            cv2.circle(canvas, point, 2 << FRACTION_BITS, colour, cv2.FILLED, cv2.LINE_AA, FRACTION_BITS)
    return canvas


def _unless_drawn(file: Path) -> str | None:
    with Image.open(file) as image:
        return None if image.getexif().get(ExifTags.Base.Software) == SIGNATURE else FOREIGN

"""The images that lie beside photos and are none: masks, depth and normal maps, thumbnails and reduced copies.

No one sign tells them. A folder `masks` may hold photos of a carnival, two cameras both write `IMG_0001`, and a
scanned drawing is as plain as a mask. So it takes two of the three: the name, a photo that it is named after, and the
pixels.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

import cv2
import numpy as np

from patchmill.ingest.base.progress import log
from patchmill.ingest.base.text import some_of
from patchmill.ingest.photos.reading import BadPhotoError, Photo
from patchmill.ingest.sources.images.decoding import UnreadableError, read_header

ROLE = re.compile(
    r"(mask|matte|alpha|trimap|silhouette|seg|segmentation|semantic|instance|label|annotation|depth|disp|disparity"
    r"|normal|confidence|flow|thumb|thumbnail|preview)(map)?s?"
)
FILLER = re.compile(r"colou?r|rgb|image|img|frame|map|jpe?g|png|tiff?")
"""Words in which the name of a photo and that of its companion may differ."""
TEXTURED_SHARE = 0.15
"""Of a map's pixels, fewer than this are gray, or else differ from their neighbours. Of a photo's, most are both."""

Key = tuple[str, ...]


def without_companions(root: Path, names: Sequence[str]) -> list[str]:
    """Those of the images under `root` that are photos. `names` are their paths from there, with `/`."""
    paths = {name: PurePosixPath(name) for name in names}
    folders = {folder for path in paths.values() for folder in path.parents}
    reduced = {folder for folder in folders if _is_numbered_copy(folder, folders)}
    named = {name for name, path in paths.items() if names_a_role(name)}
    if len(named) == len(names):  # the word then says what the photos show
        named = {name for name, path in paths.items() if names_a_role(path.name)}
    originals, kinds = defaultdict[Key, list[str]](list), defaultdict[object, list[str]](list)
    for name, path in paths.items():
        kinds[path.parent, re.sub(r"\d+", "", path.name)].append(name)
        if name not in named:
            originals[_key(path)].append(name)

    def is_companion(name: str) -> bool:
        path, key = paths[name], _key(paths[name])
        shorter = originals[key[:-1]] if len(key) > 1 and key[-1].isalpha() else []  # as 7.jpg is for 7_fg.png
        twins = [root / twin for twin in [*originals[key][:3], *shorter[:1]] if twin != name]
        lossless, file = path.suffix.lower() not in (".jpg", ".jpeg"), root / name
        if name in named and twins and lossless:
            return True
        if (name in named or not reduced.isdisjoint(path.parents)) and any(_is_smaller(file, twin) for twin in twins):
            return True
        if name in named:
            return len(named) < len(names) and _is_plain(file)
        return lossless and bool(twins) and _is_plain(file) and any(_maps(file, twin) for twin in twins)

    # Files that differ only in their numbers are of one kind, so a look at one clears a thousand photos.
    suspects = (name for kind in kinds.values() if any(map(is_companion, {kind[0], kind[-1]})) for name in kind)
    if companions := set(filter(is_companion, suspects)):
        log.info(f"{root}: left out as masks, depth maps or reduced copies: {some_of(sorted(companions), 3)}")
    return [name for name in names if name not in companions]


def names_a_role(name: str) -> bool:
    return any(map(ROLE.fullmatch, _words(name)))


def _words(text: str) -> list[str]:
    """`depthMaps/007` has depth, maps and 7."""
    words = re.findall(r"\d+|[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold())
    return [word.lstrip("0") or "0" for word in words]


def _key(path: PurePosixPath) -> Key:
    """What `7.jpg`, `7.jpg.png`, `mask_007.png` and `7_depth_0001.png` have in common."""
    key: list[str] = []
    for word in _words(path.stem):
        if ROLE.fullmatch(word) and key:
            break
        if not (ROLE.fullmatch(word) or FILLER.fullmatch(word)):
            key.append(word)
    return tuple(key)


def _is_numbered_copy(folder: PurePosixPath, folders: set[PurePosixPath]) -> bool:
    """As `images_2` is beside `images`."""
    match = re.fullmatch(r"(.+)_x?\d+x?", folder.name)
    return match is not None and folder.parent / match[1] in folders


def _shape(file: Path) -> tuple[int, int]:
    with suppress(UnreadableError):
        return read_header(file).shape
    return 0, 0


def _is_smaller(file: Path, twin: Path) -> bool:
    return 0 < math.prod(_shape(file)) < math.prod(_shape(twin))


def _maps(file: Path, twin: Path) -> bool:
    return _shape(file) == _shape(twin) and not _is_plain(twin)


def _is_plain(file: Path) -> bool:
    """Whether it is black and white, or is smooth but for some edges."""
    try:
        pixels = Photo.read(file).pixels
    except BadPhotoError:
        return False
    step = max(1, max(pixels.shape) // 256)
    pixels = pixels[::step, ::step]
    low, high = np.percentile(pixels, [0.5, 99.5])
    gray = abs(pixels - (low + high) / 2) < 0.4 * (high - low)
    textured = abs(cv2.Laplacian(pixels, cv2.CV_32F)) > max(2, (high - low) / 50)
    return bool(min(gray.mean(), textured.mean()) < TEXTURED_SHARE)

"""From a reader's blocks to patches of one size with finite values: the same for ingest, `embed` and `verify`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.corpus.sample import VALID, Bytes
from patchmill.ingest.sources.source import BadRows, Block, Part

LARGEST_VALUE = 1e17
"""Past this, a patch's variance overflows float32."""

CACHED_PIXELS = 2**17
"""Work that passes over pixels more than once takes this many at a time, which stay in a core's own cache."""

_STRAY_MASK = "it has a validity mask, but the first patches beside it have none; give all of them masks, or none"


@dataclass(frozen=True)
class Patches:
    pixels: NDArray[Any]
    """uint8, which stands for 0 to 1, or float32."""
    mask: Bytes | None
    low: NDArray[np.float32]
    high: NDArray[np.float32]
    bad: dict[int, str]
    """What is wrong with each row that cannot be used. Such rows hold zeros."""

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def values(self) -> NDArray[np.float32]:
        return as_values(self.pixels)


def as_values(pixels: NDArray[Any]) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        values = pixels.astype(np.float32, copy=False)
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        values *= np.float32(1 / np.iinfo(pixels.dtype).max)
    return values


def blocks_of(part: Part, start: int = 0) -> Iterator[tuple[int, Block | BadRows]]:
    """A part's blocks, each with its first row, held to the number of rows that the part announced."""
    row = start
    for block in part.read(start) if start < part.rows else ():
        if row + len(block) > part.rows:
            raise PatchmillError(
                f"{part.file} has more than the {part.rows:,} patches that it announced; did it change?"
            )
        if isinstance(block, Block) and block.mask is not None and not part.masked:
            block = BadRows(_STRAY_MASK, len(block))
        if isinstance(block, BadRows):  # a damaged array may lose millions of rows at once
            for n in range(0, len(block), 64):
                yield row + n, replace(block, rows=min(64, len(block) - n), spoils_part=block.spoils_part and n == 0)
        elif len(block):
            yield row, block
        row += len(block)
    if row < part.rows:
        raise PatchmillError(f"{part.locate(row)}: the file ends here, short of {part.rows:,} rows; did it change?")


def prepare(
    block: Block | BadRows, shape: tuple[int, int], *, resize: bool = False, largest: float = LARGEST_VALUE
) -> Patches:
    if isinstance(block, Block) and block.pixels.shape[1:] != shape and not resize:
        found, wanted = ("×".join(map(str, sides)) for sides in (block.pixels.shape[1:], shape))
        block = BadRows(f"the patch is {found} where {wanted} is needed (--size resizes)", len(block))
    if isinstance(block, BadRows):
        zeros = np.zeros(len(block), np.float32)
        bad = dict.fromkeys(range(len(block)), block.reason)
        return Patches(np.zeros((len(block), *shape), np.uint8), None, zeros, zeros, bad)

    pixels = block.pixels if block.pixels.dtype == np.uint8 else as_values(block.pixels)
    mask = None if block.mask is None else as_values(block.mask)
    if pixels.shape[1:] != shape:
        pixels = _resized(as_values(pixels), shape, Image.Resampling.LANCZOS, pixels.dtype == np.uint8)
        mask = None if mask is None else _resized(mask, shape, Image.Resampling.BILINEAR, True)

    low, high = _extremes(pixels)
    bad = {}
    for row in np.flatnonzero(~((-largest <= low) & (high <= largest))).tolist():
        finite = np.isfinite(block.pixels[row]).all()
        bad[row] = f"a pixel is too large to store (beyond ±{largest:g})" if finite else "a pixel is NaN or infinite"
    if block.mask is not None and block.mask.dtype.kind == "f":
        for row in np.flatnonzero(~np.isfinite(block.mask).all((1, 2))).tolist():
            bad.setdefault(row, "a pixel of the mask is NaN or infinite")
    if bad:
        pixels, mask = pixels.copy(), None if mask is None else np.nan_to_num(mask)
        pixels[list(bad)] = low[list(bad)] = high[list(bad)] = 0
    stored_mask = None if mask is None else np.rint(mask.clip(0, 1) * VALID).astype(np.uint8)
    return Patches(pixels, stored_mask, low, high, dict(sorted(bad.items())))


def _extremes(pixels: NDArray[Any]) -> NDArray[np.float32]:
    """Each patch's lowest value, and each one's highest."""
    extremes, chunk = np.empty((2, len(pixels)), pixels.dtype), max(1, CACHED_PIXELS // math.prod(pixels.shape[1:]))
    for start in range(0, len(pixels), chunk):
        some = slice(start, start + chunk)
        extremes[:, some] = pixels[some].min((1, 2)), pixels[some].max((1, 2))
    return as_values(extremes) + np.float32(0)  # which of 0 and -0 is found depends on the order of looking


def _resized(
    patches: NDArray[np.float32], shape: tuple[int, int], kernel: Image.Resampling, clip: bool
) -> NDArray[np.float32]:
    """Pillow widens its filter by the factor of shrinking, so fine detail averages out instead of aliasing."""
    images = (Image.fromarray(np.ascontiguousarray(patch)).resize(shape[::-1], kernel) for patch in patches)
    resized = np.stack([np.asarray(image) for image in images])
    return resized.clip(0, 1) if clip else resized

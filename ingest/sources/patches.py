"""From a reader's blocks to patches of one size with finite values: the same for ingest, `embed` and `verify`."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.corpus.sample import VALID, Bytes
from patchmill.ingest.sources.source import BadRows, Block, Part

LARGEST_VALUE = 1e17
"""Past this, a patch's variance overflows float32."""

CACHED_PIXELS = 2**17
"""Work that passes over pixels more than once takes this many at a time, which stay in a core's own cache."""

ROWS_AT_ONCE = 2**15
"""Where patches are tiny, what is kept for each row outweighs its pixels."""

Numbered = tuple[int, Block | BadRows]
"""A block with its first row."""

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


def blocks_of(part: Part, start: int = 0) -> Iterator[Numbered]:
    """A part's blocks, held to the number of rows that the part announced."""
    if start < part.rows:
        yield from _numbered(part, range(start, part.rows), part.read(start))


def pieces_of(part: Part, start: int = 0) -> Iterator[Iterable[Numbered]]:
    """The same blocks in pieces for threads. If the reader can, it leaves the reading to the thread that takes one."""
    if part.pieces and start < part.rows:
        for rows, blocks in part.pieces(start):
            yield _numbered(part, rows, blocks)
            start = rows.stop
    yield from ([numbered] for numbered in blocks_of(part, start))


def _numbered(part: Part, rows: range, blocks: Iterable[Block | BadRows]) -> Iterator[Numbered]:
    row = rows.start
    for block in blocks:
        if row + len(block) > rows.stop:
            raise PatchmillError(
                f"{part.file} has more than the {part.rows:,} patches that it announced; did it change?"
            )
        if isinstance(block, Block) and block.mask is not None and not part.masked:
            block = BadRows(_STRAY_MASK, len(block))
        if isinstance(block, BadRows):  # a damaged array may lose millions of rows at once
            for n in range(0, len(block), 64):
                yield row + n, replace(block, rows=min(64, len(block) - n), spoils_part=block.spoils_part and n == 0)
        else:
            for n in range(0, len(block), ROWS_AT_ONCE):
                yield row + n, block[n : n + ROWS_AT_ONCE]
        row += len(block)
    if row < rows.stop:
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
        pixels = _resized(as_values(pixels), shape, "LANCZOS", clip=pixels.dtype == np.uint8)
        mask = None if mask is None else _resized(mask, shape, "BILINEAR", clip=True)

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
    return Patches(pixels, None if mask is None else _levels(mask), low, high, dict(sorted(bad.items())))


def _cached_runs(pixels: NDArray[Any]) -> Iterator[slice]:
    step = max(1, CACHED_PIXELS // math.prod(pixels.shape[1:]))
    return (slice(start, start + step) for start in range(0, len(pixels), step))


def _levels(mask: NDArray[np.float32]) -> Bytes:
    levels = np.empty_like(mask, np.uint8)
    for some in _cached_runs(mask):
        scaled = mask[some].clip(0, 1)
        scaled *= VALID
        levels[some] = np.rint(scaled, out=scaled)
    return levels


def _extremes(pixels: NDArray[Any]) -> NDArray[np.float32]:
    """Each patch's lowest value, and each one's highest."""
    extremes = np.empty((2, len(pixels)), pixels.dtype)
    for some in _cached_runs(pixels):
        extremes[:, some] = pixels[some].min((1, 2)), pixels[some].max((1, 2))
    return as_values(extremes) + np.float32(0)  # which of 0 and -0 is found depends on the order of looking


def _resized(patches: NDArray[np.float32], shape: tuple[int, int], kernel: str, *, clip: bool) -> NDArray[np.float32]:
    """Pillow widens its filter by the factor of shrinking, so fine detail averages out instead of aliasing."""
    from PIL import Image  # slow to import, and arrays need it only with --size

    resampling = Image.Resampling[kernel]
    images = (Image.fromarray(np.ascontiguousarray(patch)).resize(shape[::-1], resampling) for patch in patches)
    resized = np.stack([np.asarray(image) for image in images])
    return resized.clip(0, 1) if clip else resized

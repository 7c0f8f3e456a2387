"""Patches that are stored one by one, as encoded images or small arrays, gathered into blocks."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import DamagedSourceError, PatchmillError
from patchmill.ingest.sources.images.decoding import UnreadableError, check_patch_size, decode, read_header
from patchmill.ingest.sources.pixels import CHANNELS, as_numbers, as_planes, block_of
from patchmill.ingest.sources.source import BLOCK_BYTES, BadRows, Block

Cell = Path | bytes | NDArray[Any] | BadRows
"""One stored patch: an image file, the bytes of an image or of a .npy, an array, or why there is none."""

SAMPLE = 64
"""Patches that are looked at to learn a source's shape."""

NPY_SIGNATURE = b"\x93NUMPY"

_MOST_CELLS = 4096
"""In one block, and in the search for a sample."""


def load_npy(data: bytes) -> NDArray[Any]:
    """A view of the bytes. NumPy's own reader copies them, which takes 38 µs for a 64×64 patch instead of 30."""
    stream, npy = BytesIO(data), np.lib.format
    try:
        read_npy_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read_npy_header(stream)
        if not dtype.hasobject:
            values = np.frombuffer(data, dtype, math.prod(shape), stream.tell())
            return values.reshape(shape, order="F" if fortran else "C")
    except Exception as error:  # a damaged header fails in Python's tokenizer as well as in NumPy
        raise UnreadableError(f"its .npy is cut short or damaged ({error}); save it again") from error
    raise UnreadableError("its .npy holds pickled objects, which are never loaded; save a numeric array")


def _loaded(cell: Cell) -> Path | bytes | NDArray[Any]:
    """An array, or an image that is still encoded."""
    if isinstance(cell, BadRows):
        raise UnreadableError(cell.reason)
    return load_npy(cell) if isinstance(cell, bytes) and cell.startswith(NPY_SIGNATURE) else cell


class Layout:
    """How one patch's axes are stored: as `--axes` says, or else as its shape suggests."""

    def __init__(self, axes: str | None = None) -> None:
        self.axes = (axes or "").lower().removeprefix("n")
        if axes is not None and "".join(sorted(self.axes)) not in ("hw", "chw"):
            raise PatchmillError(
                f"--axes {axes} cannot apply to patches that are stored one by one; "
                "give n, then h, w and c (if there are channels) in their stored order, such as nwh or nhwc"
            )
        self.transposed = self.axes.replace("c", "") == "wh"

    def planes(self, stack: NDArray[Any], *, masks: bool = False) -> NDArray[Any]:
        """(rows, channels, height, width) from the rows as they are stored. Masks need no channel axis."""
        shape, axes = stack.shape[1:], self.axes or "hw"
        if stack.dtype.kind not in "buif":
            raise UnreadableError(f"it holds {stack.dtype}, not pixels; store numbers")
        if len(shape) == 3 and not self.axes:
            axes = "chw" if shape[0] < shape[2] else "hwc"
        if len(shape) == 1 or (masks and len(shape) == 2):
            axes = axes.replace("c", "")
        if len(shape) == 1 and (side := math.isqrt(shape[0])) ** 2 == shape[0]:
            stack = stack.reshape(len(stack), side, side)
        if stack.ndim != 1 + len(axes) or ("c" in axes and shape[axes.index("c")] not in CHANNELS):
            raise UnreadableError(
                f"its shape {shape} is not that of one patch with the axes n{axes}; "
                "store each patch on its own, with its rows and up to 4 channels, or correct --axes"
            )
        planes = as_planes(stack, "n" + axes)
        check_patch_size(*planes.shape[2:])
        return as_numbers(planes)

    def block(self, patches: NDArray[Any], masks: NDArray[Any] | None = None) -> Block:
        """From rows that are arrays of one shape."""
        return _masked(self.planes(patches), None if masks is None else self.planes(masks, masks=True))

    def row(self, patch: Cell, mask: Cell | None = None) -> Block | BadRows:
        """A block of one row."""
        culprit = ""
        try:
            planes = self._decoded(patch, masks=False)
            culprit = "its mask: "
            return _masked(planes, None if mask is None else self._decoded(mask, masks=True))
        except UnreadableError as error:
            return BadRows(f"{culprit}{error}")

    def _decoded(self, cell: Cell, *, masks: bool) -> NDArray[Any]:
        if isinstance(stored := _loaded(cell), np.ndarray):
            return self.planes(stored[None], masks=masks)
        pixels = decode(stored).pixels
        return (pixels.T if self.transposed else pixels)[None, None]


def _masked(planes: NDArray[Any], masks: NDArray[Any] | None) -> Block:
    if masks is not None and masks.shape[2:] != planes.shape[2:]:
        raise UnreadableError(f"it is {masks.shape[2:]} and the patch is {planes.shape[2:]}; save them at one size")
    return block_of(planes, None if masks is None else block_of(masks).pixels)


def merged(rows: Iterable[Block | BadRows]) -> Iterator[Block | BadRows]:
    """Join single rows into blocks, each of one size and type."""
    for form, group in groupby(rows, _form):
        alike: Iterator[Any] = group
        if form is None:
            yield from alike
            continue
        for first in alike:
            most = min(_MOST_CELLS, max(1, BLOCK_BYTES // first.pixels.nbytes))
            run = [first, *islice(alike, most - 1)]
            masks = None if first.mask is None else np.concatenate([row.mask for row in run])
            yield Block(np.concatenate([row.pixels for row in run]), masks)


def _form(row: Block | BadRows) -> object:
    if isinstance(row, BadRows):
        return None
    return row.pixels.shape, row.pixels.dtype, None if row.mask is None else row.mask.dtype.char


def spread(names: Sequence[str]) -> Sequence[str]:
    """About SAMPLE of them, evenly from the first to the last."""
    return names[:: math.ceil(len(names) / SAMPLE)]


class Preview:
    """What a sample of a source's patches looks like."""

    def __init__(self, cells: Iterable[Cell], layout: Layout) -> None:
        self.layout, self.masked = layout, False
        self.shapes: Counter[tuple[int, int]] = Counter()
        self.kinds: set[str] = set()
        self.fault = ""  # of the first cell that cannot be read
        for cell in islice(cells, _MOST_CELLS):
            try:
                self.shapes[self._look_at(cell)] += 1
            except UnreadableError as error:
                self.fault = self.fault or str(error)
            if self.shapes.total() == SAMPLE:
                break

    def _look_at(self, cell: Cell) -> tuple[int, int]:
        if not isinstance(stored := _loaded(cell), np.ndarray):
            shape, kind = read_header(stored)
            check_patch_size(*shape)
            self.kinds.add(kind)
            return shape[::-1] if self.layout.transposed else shape
        _, channels, height, width = self.layout.planes(stored[None]).shape
        self.masked |= channels == 2
        form = "flat, taken to be square" if stored.ndim == 1 else f"channels: {CHANNELS[channels]}"
        self.kinds.add(f"{stored.dtype.name} arrays, {form}")
        return height, width

    @property
    def patch_shaped(self) -> bool:
        """Boxes, keypoints and homographies are small arrays too."""
        return bool(self.shapes) and min(self.shape()) >= 4

    def shape(self, first_row: object = "") -> tuple[int, int]:
        """The commonest. Where no cell could be read, the source is refused by its `first_row`."""
        if not self.shapes:
            raise DamagedSourceError(f"{first_row}: {self.fault}. No other patch that was tried can be read either")
        return self.shapes.most_common(1)[0][0]

    def __str__(self) -> str:
        sizes = ", ".join(f"{height}×{width}" for (height, width), _ in self.shapes.most_common(3))
        return f"{sizes}, {'; '.join(sorted(self.kinds))}" if sizes else f"unreadable: {self.fault}"

    def reading(self) -> list[str]:
        rows = "radius" if self.layout.transposed else "angle"
        return [
            f"pixels, by a sample of {self.shapes.total()}: {self}",
            f"colour becomes gray, EXIF orientations are applied, and the stored rows run along the {rows} (--axes)",
        ]

"""Patches that are stored one by one, as encoded images or small arrays, gathered into blocks."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import DamagedSourceError, PatchmillError
from patchmill.ingest.sources.images.decoding import Header, UnreadableError, check_patch_size, read_header, read_image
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


@dataclass(frozen=True)
class Layout:
    """How one patch's axes are stored: as `--axes` says, or else as its shape suggests."""

    axes: str | None = None

    @classmethod
    def given(cls, path: Path, axes: str | None) -> Self:
        letters = None if axes is None else axes.lower().removeprefix("n")
        if letters is not None and "".join(sorted(letters)) not in ("hw", "chw"):
            raise PatchmillError(
                f"{path} stores its patches one by one, so --axes {axes} cannot apply; "
                "give n, then h, w and c (if there are channels) in their stored order, such as nwh or nhwc"
            )
        return cls(letters)

    @property
    def transposed(self) -> bool:
        return self.axes is not None and self.axes.index("w") < self.axes.index("h")

    def axes_of(self, shape: tuple[int, ...]) -> str:
        if self.axes is not None and len(shape) in (1, len(self.axes)):
            return self.axes
        if self.axes is not None:
            raise UnreadableError(f"its shape {shape} does not fit --axes n{self.axes}; give a letter for each axis")
        if len(shape) in (1, 2):
            return "hw"
        if len(shape) == 3 and min(shape[0], shape[2]) <= max(CHANNELS):
            return "chw" if shape[0] < shape[2] else "hwc"
        raise UnreadableError(f"its shape {shape} is not that of one patch; store each patch on its own")

    def planes(self, stack: NDArray[Any]) -> NDArray[Any]:
        """(rows, channels, height, width) from the rows as they are stored."""
        if stack.dtype.kind not in "buif":
            raise UnreadableError(f"it holds {stack.dtype}, not pixels; store numbers")
        axes = self.axes_of(stack.shape[1:])
        if stack.ndim == 2:
            side = math.isqrt(stack.shape[1])
            if side * side != stack.shape[1]:
                raise UnreadableError(f"its {stack.shape[1]} values make no square; store the patch with its rows")
            stack, axes = stack.reshape(len(stack), side, side), axes.replace("c", "")
        planes = as_planes(stack, "n" + axes)
        if planes.shape[1] not in CHANNELS:
            raise UnreadableError(f"it has {planes.shape[1]} channels, and a patch has 1 to 4; check --axes")
        check_patch_size(*planes.shape[2:])
        return as_numbers(planes)

    def block(self, patches: NDArray[Any], masks: NDArray[Any] | None = None) -> Block:
        """From rows that are arrays of one shape."""
        return _masked(self.planes(patches), None if masks is None else self._of_masks(masks).planes(masks))

    def row(self, patch: Cell, mask: Cell | None = None) -> Block | BadRows:
        """A block of one row."""
        try:
            planes = self._decoded(_loaded(patch))
        except UnreadableError as error:
            return BadRows(str(error))
        if mask is None:
            return block_of(planes)
        try:
            stored = _loaded(mask)
            layout = self._of_masks(stored[None]) if isinstance(stored, np.ndarray) else self
            return _masked(planes, layout._decoded(stored))
        except UnreadableError as error:
            return BadRows(f"its mask: {error}")

    def _of_masks(self, stack: NDArray[Any]) -> "Layout":
        """A mask that is stored apart has no channel axis, unless its shape shows one."""
        return self if self.axes is None or stack.ndim > 3 else Layout(self.axes.replace("c", ""))

    def _decoded(self, stored: Path | bytes | NDArray[Any]) -> NDArray[Any]:
        if isinstance(stored, np.ndarray):
            return self.planes(stored[None])
        pixels = read_image(stored)
        return (pixels.T if self.transposed else pixels)[None, None]


def _loaded(cell: Cell) -> Path | bytes | NDArray[Any]:
    """An array, or an image that is still encoded."""
    if isinstance(cell, BadRows):
        raise UnreadableError(cell.reason)
    return load_npy(cell) if isinstance(cell, bytes) and cell.startswith(NPY_SIGNATURE) else cell


def _masked(planes: NDArray[Any], masks: NDArray[Any] | None) -> Block:
    if masks is None:
        return block_of(planes)
    if masks.shape[2:] != planes.shape[2:]:
        sizes = ["×".join(map(str, array.shape[2:])) for array in (masks, planes)]
        raise UnreadableError(f"it is {sizes[0]} and the patch is {sizes[1]}; save them at one size")
    return block_of(planes, block_of(masks).pixels)


def merged(rows: Iterable[Block | BadRows]) -> Iterator[Block | BadRows]:
    """Join single rows into blocks, each of one size and type."""
    run: list[Block] = []
    for row in rows:
        if run and (isinstance(row, BadRows) or not _continues(run, row)):
            yield _joined(run)
            run = []
        if isinstance(row, BadRows):
            yield row
        else:
            run.append(row)
    if run:
        yield _joined(run)


def _continues(run: list[Block], row: Block) -> bool:
    return _form(row) == _form(run[0]) and len(run) < min(_MOST_CELLS, BLOCK_BYTES // row.pixels.nbytes)


def _form(row: Block) -> tuple[object, ...]:
    return row.pixels.shape, row.pixels.dtype, None if row.mask is None else row.mask.dtype.char


def _joined(run: list[Block]) -> Block:
    masks = [block.mask for block in run if block.mask is not None]
    return Block(np.concatenate([block.pixels for block in run]), np.concatenate(masks) if masks else None)


@dataclass
class Preview:
    """What a sample of a source's patches looks like."""

    layout: Layout
    shapes: Counter[tuple[int, int]] = field(default_factory=Counter)
    headers: list[Header] = field(default_factory=list)
    arrays: dict[str, None] = field(default_factory=dict)
    masked: bool = False
    fault: str = "it holds no patch"
    """Why the first cell could not be read."""

    @classmethod
    def of(cls, cells: Iterable[Cell], layout: Layout) -> Self:
        preview = cls(layout)
        for position, cell in enumerate(islice(cells, _MOST_CELLS)):
            try:
                preview.shapes[preview._look_at(_loaded(cell))] += 1
            except UnreadableError as error:
                if position == 0:
                    preview.fault = str(error)
            if preview.shapes.total() == SAMPLE:
                break
        return preview

    def _look_at(self, stored: Path | bytes | NDArray[Any]) -> tuple[int, int]:
        if not isinstance(stored, np.ndarray):
            header = read_header(stored)
            check_patch_size(*header.shape)
            self.headers.append(header)
            return header.shape[::-1] if self.layout.transposed else header.shape
        _, channels, height, width = self.layout.planes(stored[None]).shape
        self.masked |= channels == 2
        form = "flat, taken to be square" if stored.ndim == 1 else f"channels: {CHANNELS[channels]}"
        self.arrays[f"{stored.dtype.name} arrays, axes n{self.layout.axes_of(stored.shape)}, {form}"] = None
        return height, width

    @property
    def shape(self) -> tuple[int, int]:
        return self.shapes.most_common(1)[0][0]

    @property
    def patch_shaped(self) -> bool:
        """Boxes, keypoints and homographies are small arrays too."""
        return bool(self.shapes) and min(self.shape) >= 4

    def require_patches(self, first_row: str) -> None:
        if not self.shapes:
            raise DamagedSourceError(f"{first_row}: {self.fault}. No other patch that was tried can be read either")

    def __str__(self) -> str:
        if not self.shapes:
            return f"unreadable: {self.fault}"
        sizes = ", ".join(f"{height}×{width}" for (height, width), _ in self.shapes.most_common(3))
        return f"{sizes}, " + "; ".join([*dict.fromkeys(map(str, self.headers)), *self.arrays])

    def reading(self) -> list[str]:
        lines = [f"pixels, by a sample of {self.shapes.total()}: {self}"]
        if self.headers:
            lines.append(
                "images keep their depth and are rotated upright by their EXIF orientation; "
                "colour becomes gray by luma 601, and alpha is ignored"
            )
        if self.layout.transposed:
            return [*lines, "stored rows are radius and columns are angle, as --axes says; each patch is transposed"]
        swapped = "--axes with w before h" if self.arrays else "--axes nwh"
        return [*lines, f"stored rows are angle and columns are radius; {swapped} transposes each patch"]

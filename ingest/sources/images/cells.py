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
from patchmill.ingest.sources.images.decoding import (
    Header,
    UnreadableError,
    check_patch_size,
    luma,
    read_header,
    read_image,
)
from patchmill.ingest.sources.source import BLOCK_BYTES, BadRows, Block

Cell = Path | bytes | NDArray[Any] | BadRows
"""One stored patch: an image file, the bytes of an image or of a .npy, an array, or why there is none."""

SAMPLE = 64
"""Patches that are looked at to learn a source's shape."""

NPY_SIGNATURE = b"\x93NUMPY"

_PATIENCE = 4096
_CHANNELS = {
    1: "one channel",
    2: "channel 2 is the validity mask",
    3: "colour, turned gray by luma 601",
    4: "colour, turned gray by luma 601; alpha is ignored",
}


def load_npy(data: bytes) -> NDArray[Any]:
    """The array in a .npy's bytes, as a view: the size that the header claims is never allocated."""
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
        if len(shape) == 3 and min(shape[0], shape[2]) <= len(_CHANNELS):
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
        if "c" not in axes:
            stack, axes = stack[:, None], "c" + axes
        planes = stack.transpose(0, *(axes.index(letter) + 1 for letter in "chw"))
        if planes.shape[1] not in _CHANNELS:
            raise UnreadableError(f"it has {planes.shape[1]} channels, and a patch has 1 to 4; check --axes")
        check_patch_size(*planes.shape[2:])
        return planes.astype(planes.dtype.newbyteorder("="), copy=False)

    def block(self, stack: NDArray[Any]) -> Block:
        planes = self.planes(stack)
        if planes.dtype == bool:
            planes = planes * np.uint8(255)
        if planes.shape[1] > 2:
            return Block(luma(np.moveaxis(planes, 1, -1)))
        return Block(planes[:, 0], _validity(planes[:, 1]) if planes.shape[1] == 2 else None)

    def mask(self, stack: NDArray[Any]) -> NDArray[Any]:
        """A mask that is stored apart has no channel axis of the patch's, unless its shape shows one."""
        bare = self if self.axes is None or stack.ndim > 3 else Layout(self.axes.replace("c", ""))
        return bare.block(stack).pixels

    def row(self, patch: Cell, mask: Cell | None = None) -> Block | BadRows:
        """A block of one row."""
        try:
            block = self._decode(patch)
        except UnreadableError as error:
            return BadRows(str(error))
        if mask is None:
            return block
        try:
            stored = _loaded(mask)
            return masked(
                block, self.mask(stored[None]) if isinstance(stored, np.ndarray) else self._decode(stored).pixels
            )
        except UnreadableError as error:
            return BadRows(f"its mask: {error}")

    def _decode(self, cell: Cell) -> Block:
        stored = _loaded(cell)
        if isinstance(stored, np.ndarray):
            return self.block(stored[None])
        pixels = read_image(stored)
        return Block((pixels.T if self.transposed else pixels)[None])


def _loaded(cell: Cell) -> Path | bytes | NDArray[Any]:
    """An array, or an image that is still encoded."""
    if isinstance(cell, BadRows):
        raise UnreadableError(cell.reason)
    return load_npy(cell) if isinstance(cell, bytes) and cell.startswith(NPY_SIGNATURE) else cell


def _validity(mask: NDArray[Any]) -> NDArray[Any]:
    """Integer masks come as 0 and 1 as often as at full scale, and mean the same."""
    if mask.dtype.kind == "f":
        return mask
    full = 65535 if mask.dtype == np.uint16 else 255
    return mask.astype(np.float32) / np.where(mask.max(axis=(1, 2), keepdims=True) > 1, full, 1).astype(np.float32)


def masked(block: Block, mask: NDArray[Any]) -> Block:
    if mask.shape != block.pixels.shape:
        sizes = ["×".join(map(str, array.shape[1:])) for array in (mask, block.pixels)]
        raise UnreadableError(f"it is {sizes[0]} and the patch is {sizes[1]}; save them at one size")
    return Block(block.pixels, _validity(mask))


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
    first = run[0]
    alike = (first.pixels.shape, first.pixels.dtype) == (row.pixels.shape, row.pixels.dtype)
    room = len(run) < min(_PATIENCE, BLOCK_BYTES // first.pixels.nbytes)
    return alike and room and (first.mask is None) == (row.mask is None)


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
        for position, cell in enumerate(islice(cells, _PATIENCE)):
            try:
                preview.shapes[preview._look_at(_loaded(cell))] += 1
            except UnreadableError as error:
                preview.fault = preview.fault if position else str(error)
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
        form = "flat, taken to be square" if stored.ndim == 1 else _CHANNELS[channels]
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
                "images keep their depth and are turned upright by their EXIF orientation; "
                "colour becomes gray by luma 601, and alpha is ignored"
            )
        if self.layout.transposed:
            return [*lines, "stored rows are radius and columns are angle, as --axes says; each patch is transposed"]
        swapped = "--axes with w before h" if self.arrays else "--axes nwh"
        return [*lines, f"stored rows are angle and columns are radius; {swapped} transposes each patch"]

"""Stored patches as blocks of gray pixels, with every row that cannot be read accounted for."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.limits import MAX_SIDE
from patchmill.ingest.sources.arrays.axes import MAX_CHANNELS, Axes
from patchmill.ingest.sources.arrays.tree import Array, CutOffError, Divisible, ReadError, Slicer, StreamError
from patchmill.ingest.sources.pixels import as_numbers, as_planes, block_of, luma
from patchmill.ingest.sources.source import BLOCK_BYTES, BadRows, Block, Piece


@dataclass(frozen=True)
class Stack:
    """An array of patches whose axes are known."""

    array: Array
    axes: Axes

    @property
    def axis(self) -> int:
        return self.axes.order.index("n")

    def for_threads(self) -> "Stack | None":
        if isinstance(self.array.storage, Divisible):
            with suppress(ReadError, OSError):  # reading in sequence reports it, row by row
                if storage := self.array.storage.for_threads(self.axis):
                    return Stack(replace(self.array, storage=storage), self.axes)
        return None

    def planes(self, stored: Slicer, start: int, stop: int) -> NDArray[Any]:
        values = _numbers(stored(start, stop))
        # The elements of a vector need not be like the first.
        axes = Axes(self.axes.order, values.shape)
        if axes["v"] != self.axes["v"] or axes["c"] > MAX_CHANNELS or max(axes.size) > MAX_SIDE:
            raise ReadError(f"the element is {' × '.join(map(str, values.shape[1:]))}, unlike the others")
        return as_planes(values, axes.order)


def read_pieces(pixels: Stack, mask: Stack | None, start: int) -> Iterator[Piece]:
    """Every row from `start` on, or none if the arrays have to be read in sequence."""
    shared_pixels = pixels.for_threads()
    shared_mask = mask.for_threads() if mask and shared_pixels else None
    if shared_pixels is None or (mask and shared_mask is None):
        return
    step = shared_pixels.array.storage.entries_at_once(pixels.axis) * pixels.axes["v"]
    for first in range(start - start % step, pixels.axes.rows, step):
        rows = range(max(first, start), min(first + step, pixels.axes.rows))
        yield Piece(rows, read_blocks(shared_pixels, shared_mask, rows.start, rows.stop))


def read_blocks(pixels: Stack, mask: Stack | None, start: int, stop: int) -> Iterator[Block | BadRows]:
    """In blocks of about BLOCK_BYTES. An identity's views are stored together, so `stop` may not fall among them."""
    entry, skipped = divmod(start, pixels.axes["v"])
    for block in _blocks(pixels, mask, entry, stop // pixels.axes["v"]):
        if isinstance(block, BadRows):
            yield replace(block, rows=len(block) - skipped)
        else:
            step = max(1, BLOCK_BYTES // block.pixels[0].nbytes)
            yield from (block[first : first + step] for first in range(skipped, len(block), step))
        skipped = 0


def _blocks(pixels: Stack, mask: Stack | None, entry: int, stop: int) -> Iterator[Block | BadRows]:
    """Blocks from one entry along n up to another. An entry is one patch, or one identity's views."""
    views, step = pixels.axes["v"], pixels.array.storage.entries_at_once(pixels.axis)
    try:
        with ExitStack() as files:
            readers = [
                partial(stack.planes, files.enter_context(stack.array.storage.open(stack.axis)))
                for stack in (pixels, mask)
                if stack is not None
            ]
            while entry < stop:
                for block in _salvaged(readers, entry, min(entry - entry % step + step, stop), views):
                    entry += len(block) // views
                    yield block
    except (ReadError, OSError) as error:
        yield BadRows(str(error), (stop - entry) * views, spoils_part=isinstance(error, StreamError))


def _salvaged(readers: Sequence[Slicer], start: int, stop: int, views: int) -> Iterator[Block | BadRows]:
    """The entries as one block, or failing that in halves, so that damage costs only the rows that it touches."""
    try:
        block = _block(*(read(start, stop) for read in readers))
    except CutOffError:
        raise
    except ReadError as error:
        if stop - start == 1:
            yield BadRows(str(error), views)
            return
    else:
        yield block
        return
    middle = (start + stop) // 2
    yield from _salvaged(readers, start, middle, views)
    yield from _salvaged(readers, middle, stop, views)


def _block(planes: NDArray[Any], masks: NDArray[Any] | None = None) -> Block:
    if masks is None:
        return block_of(planes)
    if masks.shape[2:] != planes.shape[2:]:
        raise ReadError("its mask has another size")
    return block_of(planes, masks[:, 0])


def _numbers(stored: NDArray[Any]) -> NDArray[Any]:
    """Plain numbers, also from Julia's pixel types."""
    if {"r", "g", "b"} <= set(stored.dtype.names or ()):
        return luma(np.stack([_numbers(stored[colour]) for colour in "rgb"], axis=-1))
    if stored.dtype.names:
        return _numbers(stored[stored.dtype.names[0]])
    if stored.dtype.kind not in "buif":
        raise ReadError("the element does not hold numbers")
    return as_numbers(stored)

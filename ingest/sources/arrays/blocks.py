"""Stored patches as blocks of gray pixels, with every row that cannot be read accounted for."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.limits import MAX_SIDE
from patchmill.ingest.sources.arrays.axes import MAX_CHANNELS, Stack
from patchmill.ingest.sources.arrays.tree import CutOffError, Divisible, ReadError, Slicer, StreamError
from patchmill.ingest.sources.pixels import as_numbers, as_planes, block_of, luma
from patchmill.ingest.sources.source import BLOCK_BYTES, BadRows, Block, Piece


def read_pieces(stacks: Sequence[Stack], start: int) -> Iterator[Piece]:
    """Every row from `start` on, or none if the arrays have to be read in sequence."""
    shared = []
    for stack in stacks:
        storage = None
        if isinstance(stack.array.storage, Divisible):
            with suppress(ReadError, OSError):  # reading in sequence reports it, row by row
                storage = stack.array.storage.for_threads(stack.axis)
        if storage is None:
            return
        shared.append(Stack(replace(stack.array, storage=storage), stack.order))
    pixels = shared[0]
    step = pixels.array.storage.entries_at_once(pixels.axis) * pixels["v"]
    for first in range(start - start % step, pixels.rows, step):
        rows = range(max(first, start), min(first + step, pixels.rows))
        yield Piece(rows, read_blocks(shared, rows.start, rows.stop))


def read_blocks(stacks: Sequence[Stack], start: int, stop: int) -> Iterator[Block | BadRows]:
    """From the pixels and, if there is a second stack, their masks, in blocks of about BLOCK_BYTES.

    An entry along n is one patch, or one identity's views. `stop` may not fall inside an entry.
    """
    views, step = stacks[0]["v"], stacks[0].array.storage.entries_at_once(stacks[0].axis)
    entry, skipped = divmod(start, views)
    end = stop // views
    try:
        with ExitStack() as files:
            readers = [
                partial(_planes, stack, files.enter_context(stack.array.storage.open(stack.axis))) for stack in stacks
            ]
            while entry < end:
                for block in _salvaged(readers, entry, min(entry - entry % step + step, end), views):
                    if isinstance(block, BadRows):
                        yield replace(block, rows=len(block) - skipped)
                    else:
                        rows = max(1, BLOCK_BYTES // block.pixels[0].nbytes)
                        yield from (block[first : first + rows] for first in range(skipped, len(block), rows))
                    entry, skipped = entry + len(block) // views, 0
    except (ReadError, OSError) as error:
        yield BadRows(str(error), (end - entry) * views - skipped, spoils_part=isinstance(error, StreamError))


def _planes(stack: Stack, stored: Slicer, start: int, stop: int) -> NDArray[Any]:
    planes = as_planes(_numbers(stored(start, stop)), stack.order)
    # The elements of a vector need not be like the first.
    rows, channels, *size = planes.shape
    if rows != (stop - start) * stack["v"] or channels > MAX_CHANNELS or max(size) > MAX_SIDE:
        raise ReadError(f"the element is {' × '.join(map(str, planes.shape))}, unlike the others")
    return planes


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

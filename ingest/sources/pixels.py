"""Stored channels as gray pixels and a validity mask, by one rule for arrays and for the cells of tables."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.sources.source import Block

CHANNELS = {1: "one, gray", 2: "two, pixels and validity mask", 3: "three, colour", 4: "four, colour (alpha ignored)"}
"""What each number of channels is taken for."""

_LUMA_601 = np.array([19595, 38470, 7471], np.uint32)  # sums to 2**16, so gray saved as colour comes back exactly


def luma(colour: NDArray[Any]) -> NDArray[Any]:
    """Gray from red, green and blue on the last axis. uint8 and uint16 keep their type."""
    if colour.dtype.kind == "u" and colour.itemsize <= 2:
        return np.asarray((colour[..., :3] @ _LUMA_601 + 2**15) >> 16, f"u{colour.itemsize}")
    return np.asarray(colour[..., :3] @ (_LUMA_601 / 2**16), np.result_type(colour.dtype, np.float32))


def as_planes(stored: NDArray[Any], order: str) -> NDArray[Any]:
    """(rows, channels, height, width) from an array whose axes have the letters of `--axes`.

    It is a view, unless the axes v and n have to be merged by copying.
    """
    for letter in "vc":
        if letter not in order:
            stored, order = stored[..., None], order + letter
    ordered = stored.transpose([order.index(letter) for letter in "nvchw"])
    return ordered.reshape(ordered.shape[0] * ordered.shape[1], *ordered.shape[2:])


def as_numbers(stored: NDArray[Any]) -> NDArray[Any]:
    """In this processor's byte order, with booleans as black and white."""
    if stored.dtype.kind == "b":
        return np.where(stored, np.uint8(255), np.uint8(0))
    return stored if stored.dtype.isnative else stored.astype(stored.dtype.newbyteorder("="))


def block_of(planes: NDArray[Any], mask: NDArray[Any] | None = None) -> Block:
    """From (rows, channels, height, width). A mask that was stored apart takes the place of a second channel."""
    channels = planes.shape[1]
    gray = luma(np.moveaxis(planes, 1, -1)) if channels > 2 else planes[:, 0]
    if mask is None and channels == 2:
        mask = planes[:, 1]
    return Block(gray, None if mask is None else _at_full_scale(mask))


def _at_full_scale(mask: NDArray[Any]) -> NDArray[Any]:
    """Integer masks run to 1 as often as to 255, and mean the same."""
    if mask.dtype.kind == "f":
        return mask
    if mask.dtype not in (np.uint8, np.uint16):
        mask = mask.astype(np.int64).clip(0, 255).astype(np.uint8)
    binary = mask.max(axis=(1, 2), keepdims=True) == 1
    return mask * np.where(binary, np.iinfo(mask.dtype).max, 1).astype(mask.dtype) if binary.any() else mask

"""Patches as stored: `value = low + step × pixel`."""

from functools import cache, reduce
from operator import or_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.corpus.manifest import Encoding, Precision
from patchmill.ingest.corpus.sample import VALID
from patchmill.ingest.sources.patches import CACHED_PIXELS, LARGEST_VALUE, ROWS_AT_ONCE, Patches

PIXEL_TYPES = ("uint8", "float16", "float32")

Records = NDArray[np.void]


@cache
def record_type(encoding: Encoding) -> np.dtype[np.void]:
    """A quantised row on its way from the source to its shard. The checksum is the spill's."""
    head = [
        ("checksum", "<u8"),
        ("skipped", "?"),
        ("range", "<f4", 2),
        ("low", "<f4"),
        ("high", "<f4"),
        ("error", "<f4"),
    ]
    mask = [("mask", "u1", encoding.shape)] if encoding.channels == 2 else []
    return np.dtype([*head, ("pixels", encoding.pixels, encoding.shape), *mask], align=True)


def largest_value(encoding: Encoding) -> float:
    return float(np.finfo(np.float16).max) if encoding.pixels == "float16" else LARGEST_VALUE


def quantise(patches: Patches, encoding: Encoding) -> Records:
    records = np.empty(len(patches), record_type(encoding))
    records["low"], records["high"], records["error"], records["skipped"] = patches.low, patches.high, 0, False
    records["skipped"][list(patches.bad)] = True
    if encoding.channels == 2:
        records["mask"] = VALID if patches.mask is None else patches.mask

    if encoding.pixels != "uint8":
        values = patches.values
        records["pixels"], records["range"] = values, (0, 1)
        records["error"] = np.abs(records["pixels"] - values).max((1, 2))
    elif patches.pixels.dtype == np.uint8:
        records["pixels"], records["range"] = patches.pixels, (0, 1 / 255)
    else:
        step = ((patches.high.astype(np.float64) - patches.low) / 255).astype(np.float32)
        step[step < np.finfo(np.float32).tiny] = 0
        records["range"][:, 0], records["range"][:, 1], records["error"] = patches.low, step, step / 2
        _round_to_steps(patches.pixels, patches.low, np.where(step > 0, step, 1), records["pixels"])
    return records


def _round_to_steps(values: NDArray[Any], low: NDArray[Any], step: NDArray[Any], out: NDArray[Any]) -> None:
    if values.strides[1] < values.strides[2]:  # follow memory, and transpose bytes rather than floats
        values, out = values.transpose(0, 2, 1), out.transpose(0, 2, 1)
    count, pixels = len(values), values[0].size
    chunk = max(1, CACHED_PIXELS // pixels)
    scratch, rows, scale = np.empty((chunk, pixels), "<f4"), values.reshape(count, pixels), 1 / step
    low_bytes = scratch.view(np.uint8)[:, ::4].reshape(chunk, *values.shape[1:])
    with np.errstate():  # restores the buffer's size
        np.setbufsize(16)  # given room, NumPy would spell out each patch's low and scale for every pixel
        for start in range(0, count, chunk):
            some, length = slice(start, start + chunk), min(chunk, count - start)
            scaled = np.subtract(rows[some], low[some, None], out=scratch[:length])
            scaled *= scale[some, None]
            scaled += 2**23  # floats this large are whole, so this rounds, and leaves the level in the low byte
            out[some] = low_bytes[:length]


def precision_of(records: Records, kept: NDArray[np.intp]) -> Precision | None:
    pieces = [_precision(records, kept[start : start + ROWS_AT_ONCE]) for start in range(0, len(kept), ROWS_AT_ONCE)]
    return reduce(or_, pieces) if pieces else None


def _precision(records: Records, kept: NDArray[np.intp]) -> Precision:
    low, high, error = (records[name][kept].astype(np.float64) for name in ("low", "high", "error"))
    relative = error / np.where(high > low, high - low, np.inf)
    return Precision(
        low=float(low.min()), high=float(high.max()), error=float(error.max()), relative_error=float(relative.max())
    )

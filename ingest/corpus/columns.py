"""Arrow's arrays of bytes and text, which join the pieces of many samples in one call."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from patchmill.ingest.corpus.gather import Indices


def split(data: NDArray[Any], sizes: Indices) -> pa.Array:
    """The bytes of an array, in pieces of these sizes."""
    offsets = np.append(0, sizes.cumsum()).astype(np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(np.ascontiguousarray(data))]
    return pa.Array.from_buffers(pa.binary(), len(sizes), buffers)


def sizes_of(pieces: pa.Array) -> Indices:
    return np.asarray(pc.binary_length(pieces), np.int64)


def as_text(numbers: Any) -> pa.Array:
    return pa.array(numbers, pa.int64()).cast(pa.string())


def joined(*columns: pa.Array | str | bytes, by: str | bytes = "") -> pa.Array:
    """Row by row. A constant stands for a whole column."""
    return pc.binary_join_element_wise(*columns, by)


def grouped(pieces: pa.Array, bounds: Indices, by: str | bytes) -> pa.Array:
    """The pieces from each bound to the next, joined."""
    return pc.binary_join(pa.ListArray.from_arrays(bounds.astype(np.int32), pieces), by)

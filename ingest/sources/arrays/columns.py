"""Arrays of labels, flags and splits as columns with an entry for each patch."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from patchmill.ingest.base.errors import DamagedSourceError, PatchmillError
from patchmill.ingest.base.limits import MAX_DECODED_BYTES
from patchmill.ingest.sources.arrays.tree import Array, ReadError, is_wide, metadata, summary
from patchmill.ingest.sources.labels.columns import Column

MAX_FIELDS = 8
"""Columns of a label matrix."""


@dataclass(frozen=True)
class RowCount:
    """The patches that a column has to label."""

    key: str
    count: int
    runs: NDArray[np.int64] | None = None
    """Where they come grouped, the length of each group. A column may then have one entry a group."""


def label_counts(arrays: Sequence[Array]) -> set[int]:
    """How many patches these arrays could be labelling. Empty where they do not say."""
    shape = next((array.shape for array in arrays if array.shape), ())
    if len(shape) != 2:
        return set(shape[:1])
    of_several_fields = [length for length, fields in (shape, shape[::-1]) if fields <= MAX_FIELDS]
    return {shape[0] * shape[1], *of_several_fields}


def columns_of(array: Array, rows: RowCount) -> Iterator[Column]:
    """An array's columns, each with one entry a row."""
    fields = _as_fields(array, rows)
    try:
        column = _factorised(array)
    except (ReadError, OSError) as error:
        raise DamagedSourceError(f"{array.file}, {array.key} cannot be read: {error}; copy or save it again") from error
    # A field of a vector's elements belongs to their groups of views, also where there are as many groups as rows.
    of_groups = array.gathered and array.runs is None
    for codes in fields(column.codes):
        if rows.runs is not None and len(codes) == len(rows.runs) and (of_groups or len(codes) != rows.count):
            codes = np.repeat(codes, rows.runs)
        yield replace(column, codes=codes)


def cells_of(array: Array) -> Iterator[Hashable]:
    """The entries of an array that is not needed, as far as they can be read."""
    with suppress(ReadError, OSError):
        for values in array.slices():
            if values.ndim == 1 and values.dtype.kind in "buif":
                yield from values.tolist()
            else:
                yield from (cell if isinstance(cell, Hashable) else None for cell in values.tolist())


def _as_fields(array: Array, rows: RowCount) -> Callable[[NDArray[np.int32]], NDArray[np.int32]]:
    """How to lay an array's entries out as (fields, rows or groups). A wrong count is refused before any reading."""
    lengths = {rows.count} if rows.runs is None else {rows.count, len(rows.runs)}
    match array.shape:
        case ():
            return lambda codes: np.repeat(codes, rows.count)[None]
        case (length,) if length in lengths:
            return lambda codes: codes[None]
        case (length, _) if length in lengths and array.size == rows.count:
            return lambda codes: codes[None]
        case (length, fields) if length in lengths and 0 < fields <= MAX_FIELDS:
            return lambda codes: codes.reshape(array.shape).T
        case (fields, length) if length in lengths and 0 < fields <= MAX_FIELDS:
            return lambda codes: codes.reshape(array.shape)
    raise PatchmillError(
        f"{array.file}: {rows.key} holds {rows.count:,} patches, but {array.key} is {summary(array)}. Each patch "
        "needs one entry: save the file again, or correct the reading with --labels-key or --axes"
    )


def _factorised(array: Array) -> Column:
    if not array.size:
        return Column(array.key, [], np.empty(0, np.int32))
    wide = is_wide(array.dtype)
    if not (wide or array.dtype.kind in "buifOSU") or array.dtype.itemsize > MAX_DECODED_BYTES:
        raise ReadError(f"labels are whole numbers or text, and these are {array.dtype}")
    if array.gathered and len(array.shape) == 1:
        column = Column.of(array.key, (entry for values in array.slices() for entry in values))
        distinct, codes = list(column.values), column.codes
    else:
        distinct, codes = _encoded([_arrow(values.ravel()) for values in array.slices()])
    if wide:
        signed = metadata(array.dtype)["signed"]
        distinct = [int.from_bytes(v, "little", signed=signed) if isinstance(v, bytes) else v for v in distinct]
    return Column(array.key, distinct, codes)


def _arrow(values: NDArray[Any]) -> Any:
    if values.dtype.kind == "V":
        return pa.array(values.tolist(), pa.binary())
    if values.dtype.kind == "f":
        return pa.array(values.astype(np.float64) + 0.0)  # adding zero makes -0.0 equal to 0.0 bit for bit
    try:
        native = values.astype(values.dtype.newbyteorder("="), copy=False)
        return pa.array(native, pa.binary() if values.dtype.kind == "O" else None)
    except (pa.ArrowException, UnicodeError) as error:
        raise ReadError(f"labels are whole numbers or text ({error})") from error


def _encoded(chunks: list[Any]) -> tuple[list[Any], NDArray[np.int32]]:
    """The distinct values in order of first appearance, and each entry's position among them."""
    encoded = pa.chunked_array(chunks).dictionary_encode(null_encoding="encode").chunks
    return encoded[-1].dictionary.to_pylist(), np.concatenate([chunk.indices.to_numpy() for chunk in encoded])

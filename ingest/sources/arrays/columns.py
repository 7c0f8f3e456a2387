"""Arrays of labels, flags and splits as columns with an entry for each patch."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np

from patchmill.ingest.base.errors import DamagedSourceError, PatchmillError
from patchmill.ingest.base.limits import MAX_DECODED_BYTES
from patchmill.ingest.sources.arrays.axes import Stack
from patchmill.ingest.sources.arrays.tree import Array, ReadError, is_wide, metadata, summary
from patchmill.ingest.sources.labels.columns import Column

MAX_FIELDS = 8
"""Columns of a label matrix."""

# A cell that is itself an array cannot be hashed, and NumPy raises SystemError for text that is not Unicode.
_UNREADABLE = (ReadError, OSError, TypeError, SystemError)


def label_counts(arrays: Sequence[Array]) -> set[int]:
    """How many patches these arrays could be labelling. Empty where they do not say."""
    shape = next((array.shape for array in arrays if array.shape), ())
    if len(shape) != 2:
        return set(shape[:1])
    of_several_fields = [length for length, fields in (shape, shape[::-1]) if fields <= MAX_FIELDS]
    return {shape[0] * shape[1], *of_several_fields}


def columns_of(array: Array, pixels: Stack) -> Iterator[Column]:
    """An array's columns, each with one entry a row. Where the patches come grouped, it may have one a group."""
    rows, runs = pixels.rows, pixels.runs
    lengths = {rows} if runs is None else {rows, len(runs)}
    match array.shape:
        case ():
            fields = [np.zeros(rows, np.int64)]
        case (length,) if length in lengths:
            fields = [np.arange(length)]
        case (length, _) if length in lengths and array.size == rows:
            fields = [np.arange(rows)]
        case (length, count) if length in lengths and 0 < count <= MAX_FIELDS:
            fields = list(np.arange(array.size).reshape(array.shape).T)
        case (count, length) if length in lengths and 0 < count <= MAX_FIELDS:
            fields = list(np.arange(array.size).reshape(array.shape))
        case _:
            raise PatchmillError(
                f"{array.file}: {pixels.array.key} holds {rows:,} patches, but {array.key} is {summary(array)}. Each "
                "patch needs one entry: save the file again, or correct the reading with --labels-key or --axes"
            )
    column = flat_column(array)
    # A field of a vector's elements belongs to their groups of views, also where there are as many groups as rows.
    of_groups = array.gathered and array.runs is None
    for entries in fields:
        if runs is not None and len(entries) == len(runs) and (of_groups or len(entries) != rows):
            entries = np.repeat(entries, runs)
        yield replace(column, codes=column.codes[entries])


def flat_column(array: Array) -> Column:
    """All of an array's entries, in the order of its rows."""
    wide = is_wide(array.dtype)
    try:
        if not (wide or array.dtype.kind in "buifOSU") or array.dtype.itemsize > MAX_DECODED_BYTES:
            raise ReadError(f"labels are whole numbers or text, and these are {array.dtype}")
        column = Column.of(array.key, chain.from_iterable(values.ravel().tolist() for values in array.slices()))
    except _UNREADABLE as error:
        raise DamagedSourceError(f"{array.file}, {array.key} cannot be read: {error}; copy or save it again") from error
    if not wide:
        return column
    signed = metadata(array.dtype)["signed"]
    numbers = [int.from_bytes(v, "little", signed=signed) if isinstance(v, bytes) else v for v in column.values]
    return replace(column, values=numbers)


def values_in(vector: Array) -> Iterator[Hashable]:
    """The entries of a vector that is not needed, as far as they can be read and compared."""
    with suppress(*_UNREADABLE):
        for values in vector.slices():
            entries = values.tolist()
            hash(tuple(entries))
            yield from entries

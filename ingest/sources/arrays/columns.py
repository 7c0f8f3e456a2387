"""Columns of labels and confuser flags, turned into each row's identity without a Python loop over the rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import MAX_DECODED_BYTES, MAX_LABEL_CHARACTERS
from patchmill.ingest.sources.arrays.tree import Array, ReadError, summary
from patchmill.ingest.sources.source import CONFUSER, Label, Labels

MAX_FIELDS = 8
"""Columns of a label matrix."""

Value = int | str | None
"""One field of a label; None where it is missing."""


@dataclass(frozen=True)
class Rows:
    """The patches that a column has to label."""

    key: str
    count: int
    runs: NDArray[np.int64] | None = None
    """Where they come grouped, the length of each group. A column may then have one entry a group."""


@dataclass(frozen=True)
class Column:
    values: list[Value]
    codes: NDArray[np.int32]


def label_counts(arrays: Sequence[Array]) -> set[int]:
    """How many patches these arrays could be labelling. Empty where they do not say."""
    shape = next((array.shape for array in arrays if array.shape), ())
    if len(shape) != 2:
        return set(shape[:1])
    return {shape[0] * shape[1], *(length for length, fields in (shape, shape[::-1]) if fields <= MAX_FIELDS)}


def read_labels(
    arrays: Sequence[Array], rows: Rows, flagged: NDArray[np.bool_] | None, negatives: bool
) -> tuple[Labels, NDArray[np.intp]]:
    """The labels, and the rows that lack one. With `negatives`, a negative last field marks a confuser."""
    columns = [column for array in arrays for column in _columns(array, rows)]
    codes, firsts = _combined(columns)
    fields = zip(*([column.values[code] for code in column.codes[firsts].tolist()] for column in columns), strict=True)
    labels: list[Any] = list(fields)
    confuser = np.array([negatives and isinstance(label[-1], int) and label[-1] < 0 for label in labels], bool)[codes]
    if flagged is not None:
        confuser |= flagged
    missing = np.array([None in label or label[-1] == "" for label in labels], bool)[codes] & ~confuser
    values: list[Label] = labels if len(columns) > 1 else [label[0] for label in labels]
    unlabelled = np.flatnonzero(missing)
    return replace(without(Labels(values, codes), confuser | missing), missing=len(unlabelled)), unlabelled


def positional_labels(runs: NDArray[np.int64], first: int) -> Labels:
    codes = np.repeat(np.arange(len(runs), dtype=np.int32), runs)
    return without(Labels(range(first, first + len(runs)), codes), np.zeros(len(codes), bool))


def without(labels: Labels, confusers: NDArray[np.bool_]) -> Labels:
    """Makes confusers of some rows, and drops the labels that no row then has."""
    used = np.zeros(len(labels.values), bool)
    used[labels.codes[~confusers]] = True
    codes = (np.cumsum(used, dtype=np.int32) - 1)[labels.codes]
    codes[confusers] = CONFUSER
    return Labels([labels.values[code] for code in np.flatnonzero(used).tolist()], codes)


def read_flags(array: Array, rows: Rows) -> NDArray[np.bool_]:
    column, *others = _columns(array, rows)
    if others or not set(column.values) <= {0, 1}:
        raise PatchmillError(
            f"{array.file}, {array.key} ({summary(array)}) is neither patches nor a true or false for each patch; "
            "name the confusers with --confusers-key, or say --confusers-key none"
        )
    return np.array(column.values, bool)[column.codes]


def _columns(array: Array, rows: Rows) -> Iterator[Column]:
    """An array's columns, each with one entry a row."""
    fields = _as_fields(array, rows)
    try:
        column = _factorised(array)
    except (ReadError, OSError) as error:
        raise PatchmillError(f"{array.file}, {array.key} cannot be read: {error}; copy or save it again") from error
    # A field of a vector's elements belongs to their groups of views, also where there are as many groups as rows.
    of_groups = array.gathered and array.runs is None
    for codes in fields(column.codes):
        if rows.runs is not None and len(codes) == len(rows.runs) and (of_groups or len(codes) != rows.count):
            codes = np.repeat(codes, rows.runs)
        yield Column(column.values, codes)


def _as_fields(array: Array, rows: Rows) -> Callable[[NDArray[np.int32]], NDArray[np.int32]]:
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
        return Column([], np.empty(0, np.int32))
    if array.dtype.kind not in "buifOSU" or array.dtype.itemsize > MAX_DECODED_BYTES:
        raise ReadError(f"labels are whole numbers or text, and these are {array.dtype}")
    if array.gathered and len(array.shape) == 1:
        seen: dict[Any, int] = {}
        entries = (entry for values in array.slices() for entry in values)
        codes = np.fromiter((seen.setdefault(entry, len(seen)) for entry in entries), np.int32)
        distinct = list(seen)
    else:
        distinct, codes = _encoded([_arrow(values.ravel()) for values in array.slices()])
    return Column([_plain(array, value, codes, code) for code, value in enumerate(distinct)], codes)


def _arrow(values: NDArray[Any]) -> Any:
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


def _plain(array: Array, value: Any, codes: NDArray[np.int32], code: int) -> Value:
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if value is None or value != value:
        return None
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    if isinstance(value, str) and len(value) <= MAX_LABEL_CHARACTERS:
        return value
    raise PatchmillError(
        f"{array.file}, {array.key}, row {np.argmax(codes == code)}: {str(value)[:40]!r} is not a label. Labels are "
        f"whole numbers, or text of up to {MAX_LABEL_CHARACTERS} characters; choose others with --labels-key"
    )


def _combined(columns: list[Column]) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """A code for each distinct combination of fields, in order of first appearance, and the row of that appearance."""
    codes = np.zeros(len(columns[0].codes), np.int32)
    if not len(codes):
        return codes, np.empty(0, np.intp)
    for column in columns:
        pairs = codes.astype(np.int64) * len(column.values) + column.codes
        codes = pa.array(pairs).dictionary_encode().indices.to_numpy()
    return codes, np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))

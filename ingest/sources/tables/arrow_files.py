"""Parquet and Arrow IPC files as a sequence of small record batches."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from patchmill.ingest.base.errors import DamagedSourceError, PatchmillError
from patchmill.ingest.base.limits import MAX_DECODED_BYTES
from patchmill.ingest.sources.source import BadRows

Key = tuple[str, ...]
"""A column's name, then those of the struct fields that lead to a leaf."""

PARQUET, ARROW_FILE, ARROW_STREAM = "Parquet", "Arrow IPC file", "Arrow IPC stream"

_SIGNATURES = {b"PAR1": PARQUET, b"ARROW1": ARROW_FILE, b"\xff\xff\xff\xff": ARROW_STREAM}
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_DAMAGE = (pa.ArrowException, OSError, UnicodeDecodeError)


def format_of(path: Path) -> str | None:
    with path.open("rb") as file:
        head = file.read(12)
    found = next((name for signature, name in _SIGNATURES.items() if head.startswith(signature)), None)
    # A stream has no magic, only a marker and its schema's length, which is padded to 8.
    length = int.from_bytes(head[4:8], "little")
    return None if found == ARROW_STREAM and not (0 < length < 2**26 and length % 8 == 0) else found


@contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise DamagedSourceError(
            f"{path} is cut short or damaged ({str(error).strip()}); copy or save it again"
        ) from error


@contextmanager
def _parquet_file(path: Path, **settings: Any) -> Iterator[Any]:
    """pyarrow takes a name that is not UTF-8 only as bytes."""
    with pa.OSFile(os.fsencode(path)) as file:
        yield pq.ParquetFile(file, **settings)


@dataclass(frozen=True)
class ArrowFile:
    """It holds no file open. A group is a Parquet row group, or an IPC record batch."""

    path: Path
    format: str
    schema: Any
    group_rows: Sequence[int]

    @classmethod
    def open(cls, path: Path) -> Self:
        kind = str(format_of(path))
        if kind == ARROW_STREAM:
            _check_stream_ends(path)
        with refusing_damage(path):
            table = cls(path, kind, *(_parquet_layout(path) if kind == PARQUET else _ipc_layout(path, kind)))
            table.leaves()  # a damaged name shows only when it is read
        return table

    @property
    def rows(self) -> int:
        return sum(self.group_rows)

    def leaves(self) -> dict[Key, Any]:
        """The type of every column and struct field. An image with its path, as Hugging Face stores it, is one leaf."""
        return dict(self._leaves(self.schema, ()))

    def _leaves(self, fields: Any, above: Key) -> Iterator[tuple[Key, Any]]:
        if len({field.name for field in fields}) < len(fields):
            raise PatchmillError(f"{self.path} has two columns or fields of one name; rename one")
        for field in fields:
            key = (*above, field.name)
            if not pa.types.is_struct(field.type):
                yield key, field.type
            elif {inner.name for inner in field.type} in ({"bytes"}, {"bytes", "path"}):
                yield key, field.type.field("bytes").type
            else:
                yield from self._leaves(field.type, key)

    def columns(self, keys: Sequence[Key], start: int, step: int) -> Iterator[list[Any] | BadRows]:
        """The keys' arrays from row `start` on, `step` rows at most at a time. Damage costs the rest of its group."""
        ends = list(accumulate(self.group_rows))
        while start < ends[-1]:
            group = next(group for group, end in enumerate(ends) if start < end)
            row = ends[group] - self.group_rows[group]
            try:
                for batch in self._batches(keys, group, step):
                    for first in range(max(0, start - row), len(batch), step):
                        arrays = [_leaf(batch.slice(first, step), key) for key in keys]
                        start += len(arrays[0])
                        yield arrays
                    row += len(batch)
                reason = "rows are missing"
            except _DAMAGE as error:
                reason = str(error).strip()
            if start < ends[-1]:
                end = next(end for end in ends if start < end)
                yield BadRows(f"the file is damaged here ({reason}); copy or save it again", end - start)
                start = end

    def _batches(self, keys: Sequence[Key], group: int, step: int) -> Iterator[Any]:
        if self.format != PARQUET:
            fields = sorted({self.schema.get_field_index(key[0]) for key in keys})
            for batch in _ipc_batches(self.path, self.format, fields, group):
                batch.validate(full=True)  # a damaged offset would otherwise read outside the file
                yield batch
            return
        names = [".".join(key) for key in keys]
        # With a buffer and no prefetching, a row group is read page by page, however large it is.
        with _parquet_file(self.path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True) as file:
            for index in range(group, len(self.group_rows)):
                yield from file.iter_batches(step, row_groups=[index], columns=names, use_threads=False)


def _leaf(batch: Any, key: Key) -> Any:
    array = batch.column(key[0])
    for name in key[1:]:
        array = array.flatten()[array.type.get_field_index(name)]  # flatten carries the struct's nulls down
    if pa.types.is_struct(array.type):
        array = array.flatten()[array.type.get_field_index("bytes")]
    # pyarrow cannot decode a dictionary of string views, as polars writes them; text and bytes are taken one by one.
    encoded = pa.types.is_dictionary(array.type) and pa.types.is_nested(array.type.value_type)
    return array.dictionary_decode() if encoded else array


def _parquet_layout(path: Path) -> tuple[Any, list[int]]:
    with _parquet_file(path) as file:
        schema, groups = file.schema_arrow, [file.metadata.row_group(index) for index in range(file.num_row_groups)]
    # By whole rows: asked for a damaged column's own sizes, pyarrow aborts the process.
    if any(group.num_rows and group.total_byte_size > MAX_DECODED_BYTES * group.num_rows for group in groups):
        raise PatchmillError(f"{path}: a row exceeds {MAX_DECODED_BYTES >> 20} MB; store a patch a row")
    return schema, [group.num_rows for group in groups]


def _ipc_layout(path: Path, kind: str) -> tuple[Any, list[int]]:
    with pa.memory_map(os.fsencode(path)) as mapped:
        schema = (pa.ipc.open_file if kind == ARROW_FILE else pa.ipc.open_stream)(mapped).schema
    # Counting rows decompresses one column, so it had better not be the pixels.
    narrow = [index for index, field in enumerate(schema) if pa.types.is_primitive(field.type) or is_text(field.type)]
    return schema, [len(batch) for batch in _ipc_batches(path, kind, narrow[:1], 0)]


def _ipc_batches(path: Path, kind: str, fields: list[int], first: int) -> Iterator[Any]:
    options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
    with pa.memory_map(os.fsencode(path)) as mapped:
        if kind == ARROW_FILE:
            reader = pa.ipc.open_file(mapped, options=options)
            yield from map(reader.get_batch, range(first, reader.num_record_batches))
        else:
            yield from islice(pa.ipc.open_stream(mapped, options=options), first, None)


def _check_stream_ends(path: Path) -> None:
    """Arrow itself accepts a stream that was cut between two batches."""
    with path.open("rb") as file:
        file.seek(-len(_END_OF_STREAM), os.SEEK_END)
        if file.read() != _END_OF_STREAM:
            raise DamagedSourceError(f"{path} is cut short, or its writer was never closed; copy or save it again")


def is_text(kind: Any) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))

"""Parquet and Arrow IPC files as a sequence of small record batches."""

import os
from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from patchmill.ingest.base.errors import DamagedSourceError, PatchmillError
from patchmill.ingest.base.limits import MAX_DECODED_BYTES
from patchmill.ingest.sources.source import BadRows
from patchmill.ingest.sources.tables.arrow_cells import is_discrete

PARQUET, ARROW_FILE, ARROW_STREAM = "Parquet", "Arrow IPC file", "Arrow IPC stream"

_SIGNATURES = {b"PAR1": PARQUET, b"ARROW1": ARROW_FILE, b"\xff\xff\xff\xff": ARROW_STREAM}
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
DAMAGE = (pa.ArrowException, OSError, UnicodeDecodeError)


def format_of(path: Path) -> str | None:
    with path.open("rb") as file:
        head = file.read(12)
    found = next((name for signature, name in _SIGNATURES.items() if head.startswith(signature)), None)
    # A stream has no magic, only a marker and its schema's length, which is padded to 8.
    length = int.from_bytes(head[4:8], "little")
    return None if found == ARROW_STREAM and not (0 < length < 2**26 and length % 8 == 0) else found


class ArrowFile:
    """It holds no file open. A group is a Parquet row group, or an IPC record batch."""

    def __init__(self, path: Path) -> None:
        self.path, self.format = path, str(format_of(path))
        self.types: dict[str, Any] = {}  # of every column and struct field, by its key
        self._steps: dict[str, tuple[str, ...]] = {}
        try:
            self._schema, group_rows = self._parquet_layout() if self.format == PARQUET else self._ipc_layout()
            self._note(self._schema, ())
        except DAMAGE as error:
            raise DamagedSourceError(f"{path} is cut short or damaged ({error}); copy or save it again") from error
        self._starts = [0, *accumulate(group_rows)]
        self.rows = self._starts[-1]

    def _parquet_layout(self) -> tuple[Any, list[int]]:
        with pa.OSFile(os.fsencode(self.path)) as stream:  # pyarrow takes a name that is not UTF-8 only as bytes
            file = pq.ParquetFile(stream)
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        # By whole rows: asked for a damaged column's own sizes, pyarrow aborts the process.
        if any(group.num_rows and group.total_byte_size > MAX_DECODED_BYTES * group.num_rows for group in groups):
            raise PatchmillError(f"{self.path}: a row exceeds {MAX_DECODED_BYTES >> 20} MB; store a patch a row")
        return file.schema_arrow, [group.num_rows for group in groups]

    def _ipc_layout(self) -> tuple[Any, list[int]]:
        with pa.memory_map(os.fsencode(self.path)) as mapped:
            schema = (pa.ipc.open_file if self.format == ARROW_FILE else pa.ipc.open_stream)(mapped).schema
            mapped.seek(-len(_END_OF_STREAM), os.SEEK_END)
            if self.format == ARROW_STREAM and mapped.read() != _END_OF_STREAM:  # Arrow itself would accept that
                raise pa.ArrowInvalid("its end is missing, as when its writer was never closed")
        # Counting rows decompresses one column, so it had better not be the pixels.
        narrow = [index for index, kind in enumerate(schema.types) if pa.types.is_primitive(kind) or is_discrete(kind)]
        return schema, [len(batch) for batch in self._ipc_batches(narrow[:1], 0)]

    def _note(self, fields: Any, above: tuple[str, ...]) -> None:
        if len({field.name for field in fields}) < len(fields):
            raise PatchmillError(f"{self.path} has two columns or fields of one name; rename one")
        for field in fields:
            steps = (*above, field.name)
            key = "/".join(steps)
            if not pa.types.is_struct(field.type):
                self.types[key], self._steps[key] = field.type, steps
            elif {inner.name for inner in field.type} in ({"bytes"}, {"bytes", "path"}):  # Hugging Face's image
                self.types[key], self._steps[key] = field.type.field("bytes").type, (*steps, "bytes")
            else:
                self._note(field.type, steps)

    def columns(self, keys: Sequence[str], start: int, step: int) -> Iterator[list[Any] | BadRows]:
        """The keys' arrays from row `start` on, `step` rows at most at a time. Damage costs the rest of its group."""
        leaves = [self._steps[key] for key in keys]
        while start < self.rows:
            group = bisect(self._starts, start) - 1
            row, reason = self._starts[group], "rows are missing"
            try:
                for batch in self._batches(leaves, group, step):
                    for first in range(max(0, start - row), len(batch), step):
                        arrays = [_leaf(batch.slice(first, step), steps) for steps in leaves]
                        start += len(arrays[0])
                        yield arrays
                    row += len(batch)
            except DAMAGE as error:
                reason = str(error).strip()
            if start < self.rows:
                end = self._starts[bisect(self._starts, start)]
                yield BadRows(f"the file is damaged here ({reason}); copy or save it again", end - start)
                start = end

    def _batches(self, leaves: Sequence[tuple[str, ...]], group: int, step: int) -> Iterator[Any]:
        if self.format != PARQUET:
            for batch in self._ipc_batches(sorted({self._schema.get_field_index(name) for name, *_ in leaves}), group):
                batch.validate(full=True)  # a damaged offset would otherwise read outside the file
                yield batch
            return
        with pa.OSFile(os.fsencode(self.path)) as stream:
            # With a buffer and no prefetching, a row group is read page by page, however large it is.
            file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
            for index in range(group, file.num_row_groups):
                yield from file.iter_batches(step, [index], list(map(".".join, leaves)), use_threads=False)

    def _ipc_batches(self, fields: list[int], first: int) -> Iterator[Any]:
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        with pa.memory_map(os.fsencode(self.path)) as mapped:
            if self.format == ARROW_FILE:
                reader = pa.ipc.open_file(mapped, options=options)
                yield from map(reader.get_batch, range(first, reader.num_record_batches))
            else:
                yield from islice(pa.ipc.open_stream(mapped, options=options), first, None)


def _leaf(batch: Any, steps: Sequence[str]) -> Any:
    array = batch.column(steps[0])
    for name in steps[1:]:
        array = array.flatten()[array.type.get_field_index(name)]  # flatten carries the struct's nulls down
    # pyarrow cannot decode a dictionary of string views, as polars writes them; text and bytes are taken one by one.
    encoded = pa.types.is_dictionary(array.type) and pa.types.is_nested(array.type.value_type)
    return array.dictionary_decode() if encoded else array

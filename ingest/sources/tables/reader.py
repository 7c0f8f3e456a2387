"""Parquet and Arrow tables with a patch a row."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from patchmill.ingest.base.errors import DamagedSourceError, NoPatchesError, PatchmillError
from patchmill.ingest.base.limits import MAX_SIDE
from patchmill.ingest.base.text import some_of
from patchmill.ingest.sources.images.cells import Cell, Layout, Preview, merged
from patchmill.ingest.sources.images.decoding import UnreadableError
from patchmill.ingest.sources.labels.columns import hashable
from patchmill.ingest.sources.source import BLOCK_BYTES, BadRows, Block, Part, ReadOptions, Source
from patchmill.ingest.sources.tables.arrow_cells import (
    cells_of,
    declared_values,
    holds_arrays,
    holds_bytes,
    is_discrete,
    stacked,
)
from patchmill.ingest.sources.tables.arrow_files import DAMAGE, ArrowFile, format_of
from patchmill.ingest.sources.tables.columns import Roles, choose_mask, choose_patches

_NULL = BadRows("it is null; store the patch itself in the table, or delete the row")
_PREVIEW_STEP = 8
_LABELS_STEP = 2**16


def recognises(path: Path) -> bool:
    return format_of(path) is not None


def outline(path: Path) -> list[str]:
    table = ArrowFile(path)
    shaped = {key: f": {preview}" for key, preview in _previews(table).items() if preview.patch_shaped}
    columns = [f"{key}  {kind}{shaped.get(key, '')}" for key, kind in table.types.items()]
    return [f"{table.format}, {table.rows:,} rows, {len(columns):,} columns", *columns[:40]]


def open_source(path: Path, options: ReadOptions) -> Source:
    table, layout = ArrowFile(path), Layout(options.axes)
    if not table.rows:
        raise NoPatchesError(f"{path} has no rows; save it again, or leave it out")
    previews = _previews(table)
    shaped = [key for key, preview in previews.items() if preview.patch_shaped]
    name = choose_patches(path, previews, shaped, options)
    if name is None:
        faults = "".join(f" In {name}, {preview.fault}." for name, preview in previews.items() if not preview.shapes)
        raise (PatchmillError if faults else NoPatchesError)(
            f"{path}: none of its columns ({some_of(list(table.types), 20)}) holds patches as arrays or encoded images."
            f"{faults} Name one with --patches-key, or if the table holds paths, save it as a CSV"
        )
    preview = Preview(_cells(table, name), layout) if layout.axes else previews[name]
    shape, mask = preview.shape(f"{path}, {name}, row 0"), choose_mask(path, shaped, name)
    roles = Roles(path, [key for key in table.types if key != name and key not in shaped], options)

    def cells(key: str) -> Iterable[Hashable]:
        return _values(table, key) if key in roles.keys or is_discrete(table.types[key]) else [None]

    rows = roles.read(table.rows, cells, lambda row: f"{path}, row {row}")
    step = max(1, min(1024, BLOCK_BYTES // (4 * max(height * width for height, width in preview.shapes))))
    part = Part(
        file=path,
        key=name,
        rows=table.rows,
        shape=shape,
        masked=preview.masked or mask is not None,
        read=partial(_read, table, [name, mask] if mask else [name], layout, step),
    )
    return Source(
        path=path,
        format=table.format,
        parts=[rows.applied_to(part)],
        reading=[f"patches: {name} (--patches-key); mask: {mask or 'none'}", *rows.reading, *preview.reading()],
        left_out=[f"column {other} ({previews[other]})" for other in shaped if other not in (name, mask)],
    )


def _previews(table: ArrowFile) -> dict[str, Preview]:
    """Of the columns that may hold pixels. They are judged without --axes, which speaks of the patches only."""
    keys = [key for key, kind in table.types.items() if holds_bytes(kind) or holds_arrays(kind)]
    return {key: Preview(_cells(table, key), Layout()) for key in keys}


def _cells(table: ArrowFile, key: str) -> Iterator[Cell]:
    if (values := declared_values(table.types[key])) > 4 * MAX_SIDE**2:
        yield BadRows(f"a cell has {values:,} values, and a patch's side is up to {MAX_SIDE}; shrink it")
        return
    for arrays in table.columns([key], 0, _PREVIEW_STEP):
        cells = [arrays] if isinstance(arrays, BadRows) else cells_of(arrays[0])
        yield from (_NULL if cell is None else cell for cell in cells)


def _values(table: ArrowFile, key: str) -> Iterator[Hashable]:
    for arrays in table.columns([key], 0, _LABELS_STEP):
        if isinstance(arrays, BadRows):
            raise DamagedSourceError(f"{table.path}: {key} cannot be read, as {arrays.reason}")
        array = arrays[0].storage if isinstance(arrays[0].type, pa.BaseExtensionType) else arrays[0]
        try:
            yield from map(hashable, array.to_pylist()) if pa.types.is_nested(array.type) else array.to_pylist()
        except DAMAGE as error:
            raise DamagedSourceError(f"{table.path}: {key} is damaged ({error}); copy or save it again") from error


def _read(table: ArrowFile, keys: Sequence[str], layout: Layout, step: int, start: int) -> Iterator[Block | BadRows]:
    """`keys` are the patches' column, and then the mask's if there is one."""
    for arrays in table.columns(keys, start, step):
        yield from [arrays] if isinstance(arrays, BadRows) else _blocks(arrays, layout)


def _blocks(arrays: Sequence[Any], layout: Layout) -> Iterable[Block | BadRows]:
    if all(holds_arrays(array.type) for array in arrays):
        with suppress(UnreadableError):  # row by row, then, to find the ones at fault
            return [layout.block(*map(stacked, arrays))]
    rows = zip(*map(cells_of, arrays), strict=True)
    return merged(layout.row(_NULL if patch is None else patch, *mask) for patch, *mask in rows)

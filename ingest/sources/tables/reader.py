"""Parquet and Arrow tables with a patch a row."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from patchmill.ingest.base.errors import DamagedSourceError, NoPatchesError, PatchmillError
from patchmill.ingest.base.limits import MAX_SIDE
from patchmill.ingest.base.names import some_of
from patchmill.ingest.sources.images.cells import Cell, Layout, Preview, merged
from patchmill.ingest.sources.images.decoding import UnreadableError
from patchmill.ingest.sources.labels.columns import hashable
from patchmill.ingest.sources.source import BLOCK_BYTES, BadRows, Block, Part, ReadOptions, Source
from patchmill.ingest.sources.tables.arrow_cells import cells_of, declared_values, holds_arrays, holds_bytes, stacked
from patchmill.ingest.sources.tables.arrow_files import ArrowFile, Key, format_of, is_text, refusing_damage
from patchmill.ingest.sources.tables.columns import choose_mask, choose_patches, choose_roles

_NULL = BadRows("it is null; store the patch itself in the table, or delete the row")
_PREVIEW_STEP = 8
_LABELS_STEP = 2**16
_OUTLINED = 40


def recognises(path: Path) -> bool:
    return format_of(path) is not None


def outline(path: Path) -> list[str]:
    table = ArrowFile.open(path)
    leaves = table.leaves()
    lines = [f"{table.format}, {table.rows:,} rows"]
    for key, kind in list(leaves.items())[:_OUTLINED]:
        preview = _preview(table, key, Layout()) if _may_hold_pixels(kind) and table.rows else None
        lines.append(f"{'/'.join(key)}  {kind}" + (f": {preview}" if preview and preview.patch_shaped else ""))
    if len(leaves) > _OUTLINED:
        lines.append(f"and {len(leaves) - _OUTLINED:,} more columns")
    return lines


def open_source(path: Path, options: ReadOptions) -> Source:
    table, layout = ArrowFile.open(path), Layout.given(path, options.axes)
    if not table.rows:
        raise NoPatchesError(f"{path} has no rows; save it again, or leave it out")
    leaves = table.leaves()
    keys = {"/".join(key): key for key in leaves}
    # Judged without --axes, which speaks of the patches only.
    previews = {name: _preview(table, key, Layout()) for name, key in keys.items() if _may_hold_pixels(leaves[key])}
    shaped = [name for name, preview in previews.items() if preview.patch_shaped]
    name = choose_patches(path, previews, shaped, options)
    if name is None:
        faults = "".join(f" In {name}, {preview.fault}." for name, preview in previews.items() if not preview.shapes)
        raise (PatchmillError if faults else NoPatchesError)(
            f"{path}: none of its columns ({some_of(list(keys), 20)}) holds patches as arrays or encoded images."
            f"{faults} Name one with --patches-key, or if the table holds paths, save it as a CSV"
        )
    preview = _preview(table, keys[name], layout) if layout.axes else previews[name]
    preview.require_patches(f"{path}, {name}, row 0")
    mask = choose_mask(path, shaped, name)

    roles = choose_roles(path, [key for key in keys if key != name and key not in shaped], options)

    def cells(key: str) -> Iterable[Hashable]:
        kind = leaves[keys[key]]
        needed = key in roles.keys or is_text(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)
        return _values(table, keys[key]) if needed else [None]

    with refusing_damage(path):
        rows = roles.read(table.rows, cells, options, lambda row: f"{path}, row {row}")
    step = max(1, min(1024, BLOCK_BYTES // (4 * max(height * width for height, width in preview.shapes))))
    part = Part(
        file=path,
        key=name,
        rows=table.rows,
        shape=preview.shape,
        masked=preview.masked or mask is not None,
        read=partial(_read, table, [keys[name], keys[mask]] if mask else [keys[name]], layout, step),
    )
    reading = [f"patches: column {name} (--patches-key chooses another)"]
    if mask:
        reading.append(f"validity mask: column {mask}; where it is null, every pixel is valid")
    return Source(
        path=path,
        format=table.format,
        parts=[rows.applied_to(part)],
        reading=[*reading, *rows.reading, *preview.reading()],
        left_out=[f"column {other} ({previews[other]})" for other in shaped if other not in (name, mask)],
    )


def _may_hold_pixels(kind: Any) -> bool:
    return holds_bytes(kind) or holds_arrays(kind)


def _preview(table: ArrowFile, key: Key, layout: Layout) -> Preview:
    if (values := declared_values(table.leaves()[key])) > 4 * MAX_SIDE**2:
        return Preview(layout, fault=f"a cell has {values:,} values, and a patch's side is up to {MAX_SIDE}; shrink it")

    def cells() -> Iterator[Cell]:
        for arrays in table.columns([key], 0, _PREVIEW_STEP):
            if isinstance(arrays, BadRows):
                yield arrays
            else:
                yield from (_NULL if cell is None else cell for cell in cells_of(arrays[0]))

    return Preview.of(cells(), layout)


def _values(table: ArrowFile, key: Key) -> Iterator[Hashable]:
    row = 0
    for arrays in table.columns([key], 0, _LABELS_STEP):
        if isinstance(arrays, BadRows):
            raise DamagedSourceError(f"{table.path}, row {row}: the labels cannot be read, as {arrays.reason}")
        row += len(arrays[0])
        yield from _plain(arrays[0])


def _plain(array: Any) -> list[Hashable]:
    if isinstance(array.type, pa.BaseExtensionType):
        array = array.storage
    values: list[Hashable] = array.to_pylist()
    return list(map(hashable, values)) if pa.types.is_nested(array.type) else values


def _read(table: ArrowFile, keys: Sequence[Key], layout: Layout, step: int, start: int) -> Iterator[Block | BadRows]:
    """`keys` are the patches' column, and then the mask's if there is one."""
    for arrays in table.columns(keys, start, step):
        yield from [arrays] if isinstance(arrays, BadRows) else _blocks(arrays, layout)


def _blocks(arrays: Sequence[Any], layout: Layout) -> Iterable[Block | BadRows]:
    if all(holds_arrays(array.type) for array in arrays):
        with suppress(UnreadableError):  # row by row, then, to find the ones at fault
            return [layout.block(*map(stacked, arrays))]
    rows = zip(*map(cells_of, arrays), strict=True)
    return merged(layout.row(_NULL if patch is None else patch, *mask) for patch, *mask in rows)

"""Patches that are tiles of larger images, as the field's benchmarks store them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from patchmill.ingest.base.limits import MAX_DECODED_BYTES
from patchmill.ingest.base.text import printable
from patchmill.ingest.sources.images.cells import Layout
from patchmill.ingest.sources.images.decoding import UnreadableError, decode
from patchmill.ingest.sources.source import BLOCK_BYTES, BadRows, Block, Labels, Part


def tiles_of(file: Path, shape: tuple[int, int], side: int) -> NDArray[Any]:
    """In row order."""

    def check_size(height: int, width: int) -> None:
        if (height, width) != shape:
            raise UnreadableError(f"it is {height}×{width}, not {shape[0]}×{shape[1]}; copy it again")
        if height * width > MAX_DECODED_BYTES:
            raise UnreadableError(f"its {height}×{width} pixels exceed {MAX_DECODED_BYTES >> 20} MB; cut it up")

    sheet = decode(file, check_size).pixels
    return sheet.reshape(-1, side, shape[1] // side, side).swapaxes(1, 2).reshape(-1, side, side)


def tiled_part(
    folder: Path, files: Sequence[Path], shape: tuple[int, int], side: int, labels: Labels, layout: Layout
) -> Part:
    """From images of one shape. Tiles past the last label are padding."""
    rows, per_sheet, step = len(labels.codes), shape[0] * shape[1] // side**2, BLOCK_BYTES // side**2

    def read(start: int) -> Iterator[Block | BadRows]:
        while start < rows:
            sheet, first = divmod(start, per_sheet)
            count = min(per_sheet - first, rows - start)
            start += count
            try:
                tiles = tiles_of(files[sheet], shape, side)[first : first + count]
            except UnreadableError as error:
                yield BadRows(str(error), count)
            else:
                tiles = tiles.swapaxes(1, 2) if layout.transposed else tiles
                yield from (Block(tiles[row : row + step]) for row in range(0, count, step))

    names = [printable(file.name) for file in files for _ in range(per_sheet)][:rows]
    return Part(
        file=folder, rows=rows, labels=labels, shape=(side, side), read=read, names=names, other_files=lambda: files
    )

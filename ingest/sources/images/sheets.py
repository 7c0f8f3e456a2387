"""A run of patches that are tiles of larger images, as the field's benchmarks store them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from patchmill.ingest.base.names import printable
from patchmill.ingest.sources.images.cells import Layout
from patchmill.ingest.sources.images.decoding import UnreadableError, read_image
from patchmill.ingest.sources.source import BLOCK_BYTES, BadRows, Block


@dataclass(frozen=True)
class Sheets:
    """Images of one shape, each tiled in row order. Tiles past the last row are padding."""

    files: Sequence[Path]
    shape: tuple[int, int]
    side: int
    rows: int
    layout: Layout

    @property
    def tiles_per_sheet(self) -> int:
        return (self.shape[0] // self.side) * (self.shape[1] // self.side)

    def names(self) -> list[str]:
        names = [printable(file.name) for file in self.files]
        return [name for name in names for _ in range(self.tiles_per_sheet)][: self.rows]

    def tiles(self, file: Path) -> NDArray[Any]:
        sheet = read_image(file, sheet=True)
        (height, width), side = self.shape, self.side
        if sheet.shape != self.shape:
            raise UnreadableError(f"it is {sheet.shape[0]}×{sheet.shape[1]}, not {height}×{width}; copy it again")
        tiles = sheet.reshape(height // side, side, width // side, side).swapaxes(1, 2).reshape(-1, side, side)
        return tiles.swapaxes(1, 2) if self.layout.transposed else tiles

    def read(self, start: int) -> Iterator[Block | BadRows]:
        step = BLOCK_BYTES // self.side**2
        while start < self.rows:
            sheet, first = divmod(start, self.tiles_per_sheet)
            count = min(self.tiles_per_sheet - first, self.rows - start)
            start += count
            try:
                tiles = self.tiles(self.files[sheet])[first : first + count]
            except UnreadableError as error:
                yield BadRows(str(error), count)
            else:
                yield from (Block(tiles[row : row + step]) for row in range(0, count, step))

    def reading(self) -> str:
        order = "transposed, as --axes says" if self.layout.transposed else "as stored (--axes nwh transposes)"
        return f"pixels: gray, at the images' own depth, not log-polar, {order}"

"""Strips of patches, drawn as one labelled picture."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from patchmill.ingest.base.durable import atomic_write
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.wording import written
from patchmill.ingest.corpus.reading import Corpus, Rows
from patchmill.ingest.corpus.sample import VALID, dequantise
from patchmill.tools.inspect.captions import font, legible, shortened, text_width
from patchmill.tools.inspect.strips import Strip, tags_of
from patchmill.tools.inspect.unwarp import disc, unwarp

MAX_PATCHES = 16_384
MAX_PIXELS = 50_000_000
"""Tiles shrink to keep a sheet under this, which common viewers still open."""

TILE, UNWARPED_TILE = 64, 128
FEWEST_TILES_A_LINE, MOST_TILES_A_LINE = 4, 16
GAP, MARGIN, CAPTION, TAG = 2, 12, 22, 16
NARROWEST_LINE, WIDEST_CAPTION = 100, 400

BACKGROUND, TEXT, FAINT_TEXT, INVALID = (246, 243, 234), (0, 0, 0), (110, 110, 110), (230, 30, 30)


@dataclass(frozen=True)
class SheetLayout:
    """Lines of tiles, each under its caption, run down one column and then down the next."""

    lines: int
    tiles_a_line: int
    tile: tuple[int, int]
    """Width and height."""
    caption_width: int
    tag_height: int = 0
    """The room under each tile for its tag."""

    @property
    def cell(self) -> tuple[int, int]:
        width = max(self.tiles_a_line * (self.tile[0] + GAP), self.caption_width) + MARGIN
        return width, CAPTION + self.tile[1] + self.tag_height

    @property
    def lines_a_column(self) -> int:
        """As many as make the sheet about square."""
        columns = max(1, round(math.sqrt(self.lines * self.cell[1] / self.cell[0])))
        return math.ceil(self.lines / columns)

    @property
    def size(self) -> tuple[int, int]:
        columns = math.ceil(self.lines / self.lines_a_column)
        return MARGIN + columns * self.cell[0], 2 * MARGIN + CAPTION + self.lines_a_column * self.cell[1]

    def corner(self, line: int, tile: int = 0) -> tuple[int, int]:
        column, row = divmod(line, self.lines_a_column)
        return MARGIN + column * self.cell[0] + tile * (self.tile[0] + GAP), MARGIN + 2 * CAPTION + row * self.cell[1]

    def shrunk_to_fit(self) -> "SheetLayout":
        layout = self
        while math.prod(layout.size) > MAX_PIXELS:
            width, height = (max(1, side * 7 // 8) for side in layout.tile)
            layout = replace(layout, tile=(width, height), caption_width=layout.caption_width * 7 // 8)
        return layout


def write_sheet(out: Path, corpus: Corpus, strips: Sequence[Strip], title: str, octaves: float | None) -> None:
    """Draw `strips` into a PNG, unwarped over `octaves` if that is given. The file's description has the captions."""
    if (patches := sum(map(len, strips))) > MAX_PATCHES:
        raise PatchmillError(
            f"{patches:,} patches are more than the {MAX_PATCHES:,} that fit on a sheet; "
            "lower --identities, --views or --confusers"
        )
    lines = list(_lines(strips))
    captions = [written(f"{line.name}  {line.note}") for line in lines]
    tags = [tags_of(corpus, line) for line in lines]
    layout = SheetLayout(
        lines=len(lines),
        tiles_a_line=max(map(len, lines)),
        tile=_natural_tile(corpus.shape) if octaves is None else (UNWARPED_TILE, UNWARPED_TILE),
        caption_width=min(max(NARROWEST_LINE, *map(text_width, captions)), WIDEST_CAPTION),
        tag_height=TAG if any(map(any, tags)) else 0,
    ).shrunk_to_fit()

    width, height = layout.size
    sheet = Image.new("RGB", (max(width, min(text_width(title), 2 * WIDEST_CAPTION) + 2 * MARGIN), height), BACKGROUND)
    draw = ImageDraw.Draw(sheet)
    draw.text((MARGIN, MARGIN), shortened(title, sheet.width - 2 * MARGIN), TEXT, font())
    for number, line in enumerate(lines):
        _draw_caption(draw, line, layout.corner(number), layout.cell[0] - MARGIN)
        for place, tile in enumerate(tiles_of(corpus.gather(line.samples, line.views), layout.tile, octaves)):
            sheet.paste(tile, layout.corner(number, place))
            _draw_tag(draw, tags[number][place], layout.corner(number, place), layout.tile)
        if any(tags[number]):
            captions[number] += f"  ({', '.join(tag or '-' for tag in tags[number])})"

    info = PngInfo()
    info.add_itxt("Description", "\n".join(captions), zip=True)
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(out) as file:
        sheet.save(file, "PNG", pnginfo=info, compress_level=1)


def _lines(strips: Sequence[Strip]) -> Iterator[Strip]:
    """A long strip continues on further lines. A line is long enough for nine strips in ten, within limits."""
    lengths = sorted(map(len, strips))
    length = min(max(lengths[len(lengths) * 9 // 10], FEWEST_TILES_A_LINE), MOST_TILES_A_LINE)
    for strip in strips:
        for start in range(0, len(strip), length):
            some = slice(start, start + length)
            yield Strip(strip.name, "continued" if start else strip.note, strip.samples[some], strip.views[some])


def _natural_tile(shape: tuple[int, int]) -> tuple[int, int]:
    """Small patches are enlarged by a whole factor, so that their pixels stay square."""
    zoom = max(1, TILE // max(shape))
    return shape[1] * zoom, shape[0] * zoom


def _draw_caption(draw: ImageDraw.ImageDraw, line: Strip, corner: tuple[int, int], width: int) -> None:
    x, y = corner[0], corner[1] - CAPTION + 5
    name = shortened(line.name, width)
    draw.text((x, y), name, TEXT, font())
    if text_width(f"{name}  {line.note}") <= width:
        draw.text((x + text_width(f"{name}  "), y), legible(line.note), FAINT_TEXT, font())


def _draw_tag(draw: ImageDraw.ImageDraw, tag: str, corner: tuple[int, int], tile: tuple[int, int]) -> None:
    if tag and text_width(tag) <= tile[0]:
        draw.text((corner[0], corner[1] + tile[1] + 1), legible(tag), FAINT_TEXT, font())


def tiles_of(rows: Rows, size: tuple[int, int], octaves: float | None) -> Iterator[Image.Image]:
    values = dequantise(rows.pixels, rows.range)
    validity = np.ones_like(values) if rows.mask is None else (rows.mask / VALID).astype(np.float32)
    grays = _stretched(values, validity > 0)
    if octaves is not None:
        grays = unwarp(grays, size[0], octaves)
        validity = np.ones_like(grays) if rows.mask is None else unwarp(validity, size[0], octaves)
    tint = 0.6 * (1 - validity[..., None])
    colours = np.rint(grays[..., None] * (1 - tint) + tint * np.array(INVALID, np.float32)).astype(np.uint8)
    if octaves is not None:
        colours[:, ~disc(size[0])] = BACKGROUND
    enlarging = size[0] >= colours.shape[2]
    for tile in colours:
        yield Image.fromarray(tile).resize(size, Image.Resampling.NEAREST if enlarging else Image.Resampling.LANCZOS)


def _stretched(values: NDArray[np.float32], valid: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Each patch's valid pixels from 0 to 255, since the network too ignores brightness and contrast."""
    valid = valid | ~valid.any((1, 2), keepdims=True)
    low = values.min((1, 2), keepdims=True, where=valid, initial=np.inf)
    span = values.max((1, 2), keepdims=True, where=valid, initial=-np.inf) - low
    fractions = np.divide(values - low, span, out=np.full_like(values, 0.5), where=span > 0)
    grays: NDArray[np.float32] = 255 * fractions.clip(0, 1)
    return grays

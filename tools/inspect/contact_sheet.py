"""Strips of patches, drawn as one labelled picture."""

import math
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.outputs import Output, unless_signed
from patchmill.ingest.base.wording import written
from patchmill.ingest.corpus.reading import Corpus, Rows
from patchmill.ingest.corpus.sample import VALID, dequantise
from patchmill.tools.inspect.strips import Strip
from patchmill.tools.inspect.unwarp import disc, unwarp

MAX_PATCHES = 16_384
MAX_PIXELS = 50_000_000
"""Tiles shrink to keep a sheet under this, which common viewers still open."""

TILE, UNWARPED_TILE, TILES_A_LINE = 64, 128, 10
GAP, MARGIN, TEXT_HEIGHT, WIDEST_CAPTION = 2, 48, 20, 400
BACKGROUND, INVALID = (246, 243, 234), (230, 30, 30)

# Labels are often names, and Pillow's own font has no accented, Greek or Cyrillic letters. So these are tried first.
FONTS = ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "LiberationSans-Regular.ttf", "Arial Unicode.ttf", "Arial.ttf")

SIGNATURE = "Patchmill contact sheet"

Size = tuple[int, int]


def sheet_output(path: Path, overwrite: bool) -> Output:
    if path.suffix.lower() != ".png":
        raise PatchmillError(f"the sheet is a PNG, so --out must end in .png, unlike {path}")
    return Output(path, unless_signed(b"tEXtSoftware\0" + SIGNATURE.encode(), within=128), overwrite)


def write_sheet(out: Output, corpus: Corpus, strips: Sequence[Strip], octaves: float | None) -> None:
    """Draw `strips` into a PNG, unwarped over `octaves` if that is given. The file's description has the captions."""
    if (patches := sum(len(strip.views) for strip in strips)) > MAX_PATCHES:
        raise PatchmillError(
            f"{patches:,} patches are more than the {MAX_PATCHES:,} that fit on a sheet; "
            "lower --identities, --views or --confusers"
        )
    lines = [
        Strip(written(caption), samples[start : start + TILES_A_LINE], views[start : start + TILES_A_LINE])
        for caption, samples, views in strips
        for start in range(0, len(views), TILES_A_LINE)
    ]
    zoom = max(1, TILE // max(corpus.shape))  # a whole factor keeps the pixels square
    tile = (corpus.shape[1] * zoom, corpus.shape[0] * zoom) if octaves is None else (UNWARPED_TILE, UNWARPED_TILE)
    caption_width = min(math.ceil(max(font().getlength(legible(line.caption)) for line in lines)), WIDEST_CAPTION)
    tile, cell, size = layout(len(lines), max(len(line.views) for line in lines), tile, caption_width)

    sheet, description = Image.new("RGB", size, BACKGROUND), []
    draw = ImageDraw.Draw(sheet)
    for number, (caption, samples, views) in enumerate(lines):
        column, row = divmod(number, size[1] // cell[1])
        x, y = MARGIN + column * cell[0], TEXT_HEIGHT + row * cell[1]
        draw.text((x, y - TEXT_HEIGHT + GAP), legible(caption, cell[0] - MARGIN), "black", font())
        tags = ["" if np.isnan(angle) else f"{angle:.0f}°" for angle in np.degrees(corpus.angles_of(samples, views))]
        tags = np.where(corpus.is_reference(samples, views), "ref", tags).tolist()
        for picture, tag in zip(tiles_of(corpus.gather(samples, views), octaves), tags, strict=True):
            sheet.paste(picture.resize(tile, Image.Resampling.BOX), (x, y))
            if tag and font().getlength(tag) <= tile[0]:
                draw.text((x, y + tile[1]), tag, "gray", font())
            x += tile[0] + GAP
        description.append(f"{caption}  ({', '.join(tag or '-' for tag in tags)})" if any(tags) else caption)

    info = PngInfo()
    info.add_text("Software", SIGNATURE)
    info.add_itxt("Description", "\n".join(description), zip=True)
    with out.partial() as partial:
        sheet.save(partial, "PNG", pnginfo=info, compress_level=1)


def layout(lines: int, tiles_a_line: int, tile: Size, caption_width: int) -> tuple[Size, Size, Size]:
    """The sizes of a tile, of a line with its caption and tags, and of a sheet that is about square."""
    while True:
        width, height = max(tiles_a_line * (tile[0] + GAP), caption_width) + MARGIN, tile[1] + 2 * TEXT_HEIGHT
        rows = math.ceil(lines / max(1, round(math.sqrt(lines * height / width))))
        size = MARGIN + math.ceil(lines / rows) * width, rows * height
        if math.prod(size) <= MAX_PIXELS:
            return tile, (width, height), size
        tile, caption_width = (max(1, tile[0] * 7 // 8), max(1, tile[1] * 7 // 8)), caption_width * 7 // 8


@cache
def font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, 13)
    return ImageFont.load_default(13)


def legible(text: str, width: int = WIDEST_CAPTION) -> str:
    """With an escape for each letter that the font would draw as a box, and cut in the middle until it fits."""
    box, letters = bytes(font().getmask("\uffff")), unicodedata.normalize("NFC", text)
    text = short = "".join(c if c.isascii() or bytes(font().getmask(c)) != box else ascii(c)[1:-1] for c in letters)
    kept = min(len(text) // 2, width // 4)
    while kept and font().getlength(short) > width:
        short, kept = f"{text[:kept]}...{text[-kept:]}", kept - 1
    return short


def tiles_of(rows: Rows, octaves: float | None) -> Iterator[Image.Image]:
    values = dequantise(rows.pixels, rows.range)
    validity = np.ones_like(values) if rows.mask is None else (rows.mask / VALID).astype(np.float32)
    grays = _stretched(values, validity > 0)
    if octaves is not None:
        grays = unwarp(grays, UNWARPED_TILE, octaves)
        validity = np.ones_like(grays) if rows.mask is None else unwarp(validity, UNWARPED_TILE, octaves)
    tint = 0.6 * (1 - validity[..., None])
    colours = np.rint(grays[..., None] * (1 - tint) + tint * np.array(INVALID, np.float32)).astype(np.uint8)
    if octaves is not None:
        colours[:, ~disc(UNWARPED_TILE)] = BACKGROUND
    return map(Image.fromarray, colours)


def _stretched(values: NDArray[np.float32], valid: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Each patch's valid pixels from 0 to 255, since the network too ignores brightness and contrast."""
    valid = valid | ~valid.any((1, 2), keepdims=True)
    low = values.min((1, 2), keepdims=True, where=valid, initial=np.inf)
    span = values.max((1, 2), keepdims=True, where=valid, initial=-np.inf) - low
    fractions = np.divide(values - low, span, out=np.full_like(values, 0.5), where=span > 0)
    grays: NDArray[np.float32] = 255 * fractions.clip(0, 1)
    return grays

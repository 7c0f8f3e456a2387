"""A list of images as text, however a spreadsheet, a script or a person saved it, to columns of cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.names import composed
from patchmill.ingest.base.text import read_text
from patchmill.ingest.sources.image_files import has_image_suffix
from patchmill.ingest.sources.tables.columns import PATCHES, has_telling_name, is_named
from patchmill.ingest.sources.tables.listed_paths import Finder

Row = tuple[int, list[str]]
"""A line's number, and its cells."""

HEAD_CHARACTERS = 2**16

_DELIMITERS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*(?=[\r\n])', re.IGNORECASE)
_PADDING = " \t\r\n\xa0\u200b\ufeff\x1a"


@dataclass(frozen=True)
class Listing:
    columns: dict[str, list[str]]
    """By the header's names; a column without one goes by its number, from 1."""
    lines: list[int]
    headed: bool
    form: str
    """How the text was understood."""


def first_rows(text: str, folder: Path) -> tuple[str, list[Row]]:
    """The delimiter that sets the most image names apart, and the rows of the text's start."""
    declared = _SEP_LINE.match(text)
    head = text[:HEAD_CHARACTERS]
    parses = {mark: _lenient_rows(head, mark) for mark in ([declared[1]] if declared else _DELIMITERS)}
    delimiter = max(parses, key=lambda mark: _fit(parses[mark], mark, Finder(folder)))
    return delimiter, parses[delimiter]


def _fit(rows: Sequence[Row], delimiter: str, finder: Finder) -> tuple[int, int, int]:
    if delimiter == " ":  # names hold spaces too, so this counts only where nothing else does
        return 0, sum(len(cells) > 1 and _has_whole_name(cells, finder) for _, cells in rows) or -1, 0
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    apart = sum(len(cells) > 1 and names_image(cells) for _, cells in rows)
    return apart, 0, max(widths.values(), default=0)


def _has_whole_name(cells: Sequence[str], finder: Finder) -> bool:
    """`a.png 7` has. Whether `7 a.png` has, only the folder can tell."""
    names = (cell.replace("\\", "/") for cell in cells if has_image_suffix(cell))
    return has_image_suffix(cells[0]) or any(map(finder.existing, names))


def _lenient_rows(text: str, delimiter: str) -> list[Row]:
    return list(islice(_rows(text, delimiter), 200))


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    """Without blank rows, padding, and empty cells at a row's end."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    if _SEP_LINE.match(text):
        next(reader)
    line = reader.line_num + 1
    try:
        for raw in reader:
            cells = [cell.strip(_PADDING) for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise PatchmillError(f"line {line}: {error}; look there for a quote that is never closed") from error


def names_image(cells: Sequence[str]) -> bool:
    return any(map(has_image_suffix, cells))


def find_header(rows: Sequence[Row]) -> Row | None:
    """The row before the first image that is most like a header. Titles and notes are narrower, or name no column."""
    width = Counter(len(cells) for _, cells in rows if names_image(cells) and not _is_comment(cells)).most_common(1)
    wide = min(2, width[0][0]) if width else 2
    first = next((n for n, (_, cells) in enumerate(rows) if len(cells) >= wide and names_image(cells)), len(rows))
    above = [row for row in rows[:first] if not names_image(row[1])]

    def known_names(row: Row) -> int:
        return sum(is_named(cell, PATCHES) or has_telling_name(cell) for cell in row[1])

    named = [row for row in above if len(row[1]) >= wide and known_names(row)]
    if named:
        return max(reversed(named), key=known_names) if width else named[0]
    if width and above and sum(map(bool, above[-1][1])) >= max(wide, width[0][0] - 1):
        return above[-1]
    return None


def _is_comment(cells: Sequence[str]) -> bool:
    return cells[0].startswith("#") and (not names_image(cells) or cells[0].startswith("# "))


def read_listing(path: Path) -> Listing:
    text = read_text(path)
    try:
        delimiter, head = first_rows(text, path.parent)
        header = find_header(head)
        top = header[0] + 1 if header else next((line for line, cells in head if names_image(cells)), 1)
        names = header[1] if header else None
        rows = (row for row in _rows(text, delimiter) if row[0] >= top and row[1] != names and not _is_comment(row[1]))
        lines, columns = _transposed(rows, names)
    except PatchmillError as error:
        raise PatchmillError(f"{path}, {error}") from error
    if not lines:
        raise PatchmillError(f"{path} lists no images; write a row for each, with its path and its label")
    form = f"cells apart by {_DELIMITERS.get(delimiter, delimiter)}, "
    form += f"header on line {header[0]}" if header else f"no header, so columns go by number; rows from line {top}"
    return Listing(dict(zip(_keys(names or [], len(columns)), columns, strict=True)), lines, header is not None, form)


def _transposed(rows: Iterator[Row], names: Sequence[str] | None) -> tuple[list[int], list[list[str]]]:
    start = list(islice(rows, 200))
    width = len(names) if names else max((len(cells) for _, cells in start), default=0)
    lines: list[int] = []
    columns: list[list[str]] = [[] for _ in range(width)]
    shared: dict[str, str] = {}  # a label is held once, however many rows have it
    for line, cells in chain(start, rows):
        if len(cells) > width:
            raise PatchmillError(
                f"line {line}: {len(cells)} cells where {width} are expected; put quotes around a cell that holds "
                "the delimiter, or name every column in the header"
            )
        if any(
            re.search(r"[\r\n]", cell) and re.search(r"\.(png|jpe?g|tiff?|bmp|pgm)\W", cell, re.I) for cell in cells
        ):
            raise PatchmillError(f"line {line}: a quote opens here and swallows the next rows; close or remove it")
        lines.append(line)
        for column, cell in zip(columns, chain(cells, [""] * width), strict=False):
            column.append(cell if has_image_suffix(cell) else shared.setdefault(cell, cell))
    return lines, columns


def _keys(names: Sequence[str], width: int) -> list[str]:
    keys: list[str] = []
    for number, name in enumerate([*names, *[""] * (width - len(names))], 1):
        key = composed(name).removeprefix("#").strip() or str(number)
        keys.append(f"{key}.{number}" if key in keys else key)
    return keys

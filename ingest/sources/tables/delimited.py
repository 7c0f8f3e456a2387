"""A list of images as text, however a spreadsheet, a script or a person saved it, to columns of cells."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.text import composed, read_text
from patchmill.ingest.sources.image_files import SUFFIXES, has_image_suffix
from patchmill.ingest.sources.tables.columns import PATCHES, has_telling_name, is_named
from patchmill.ingest.sources.tables.listed_paths import Finder

Row = tuple[int, list[str]]
"""A line's number, and its cells."""

HEAD_CHARACTERS = 2**16
HEAD_ROWS = 200

# In order of preference: commas and spaces also occur inside numbers and names.
_DELIMITERS = "\t;|, "
_SUFFIX = rf"""({"|".join(map(re.escape, SUFFIXES))})(?=["\s;|,]|$)"""
_UP_TO_IMAGE = re.compile(rf'(?!# ).*?{_SUFFIX}"?[ \xa0]*[\t;|,]?', re.IGNORECASE)
_PADDING = " \t\r\n\xa0\u200b\ufeff\x1a"


class Listing(NamedTuple):
    columns: dict[str, list[str]]
    """By the header's names; a column without one goes by its number, from 1."""
    lines: list[int]
    headed: bool


def image_lines(text: str) -> list[str]:
    """The first lines that name an image, each as far as the delimiter after that name."""
    matches = (_UP_TO_IMAGE.match(line.strip(" ")) for line in text[:HEAD_CHARACTERS].splitlines()[:HEAD_ROWS])
    return [re.sub(" +", " ", match[0]) for match in matches if match]


def delimiter_of(text: str, folder: Path) -> str:
    lines = image_lines(text)  # titles and free text would mislead the sniffer
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    try:
        delimiter = sniffer.sniff("\n".join(lines), _DELIMITERS).delimiter
    except csv.Error:  # there is only one column
        return ","
    finder = Finder(folder)
    return "," if delimiter == " " and not any(_has_whole_name(line, finder) for line in lines) else delimiter


def _has_whole_name(line: str, finder: Finder) -> bool:
    """`a.png 7` has. Whether `7 a.png` has, or is one name with a space in it, only the folder can tell."""
    cells = next(csv.reader([line.replace("\\", "/")], delimiter=" "))
    return has_image_suffix(cells[0]) or any(finder.existing(cell) for cell in cells if has_image_suffix(cell))


def rows_of(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    """Without blank rows, padding, and empty cells at a row's end."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for raw in reader:
            cells = [cell.strip(_PADDING) for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise PatchmillError(f"{path}, line {line}: {error}; look there for a quote that is never closed") from error


def names_image(cells: Sequence[str]) -> bool:
    return any(map(has_image_suffix, cells)) and not cells[0].startswith("# ")


def read_listing(path: Path) -> Listing:
    text = read_text(path)
    delimiter = delimiter_of(text, path.parent)
    head = list(islice(rows_of(path, text, delimiter), HEAD_ROWS))
    if not any(names_image(cells) for _, cells in head):
        raise PatchmillError(
            f"{path} names images, but their paths cannot be told from the other cells. Put the paths into the first "
            "column, and a comma, a semicolon or a tab after each"
        )
    top, names = _top_and_header(head)
    rows = (row for row in rows_of(path, text, delimiter) if row[0] >= top and _is_data(row[1], names))
    lines, columns = _transposed(path, rows, len(names))
    keyed: dict[str, list[str]] = {}
    for number, (name, column) in enumerate(zip(names or [""] * len(columns), columns, strict=True), 1):
        key = composed(name).removeprefix("#").strip() or str(number)
        keyed[f"{key}.{number}" if key in keyed else key] = column
    return Listing(keyed, lines, bool(names))


def _top_and_header(head: Sequence[Row]) -> tuple[int, list[str]]:
    """The first line that may list an image, and the columns' names if there are any.

    The header is the row above the images that has the most known names. Without any, it is the last one, if that
    is as wide as they are. `csv.Sniffer.has_header` cannot serve, as it judges only the first line of a file.
    """
    images = [row for row in head if names_image(row[1])]
    width = len(images[len(images) // 2][1])
    narrowest = min(2, width)  # a title has one cell
    first = next(line for line, cells in images if len(cells) >= narrowest)
    above = [row for row in head if row[0] < first and len(row[1]) >= narrowest and not names_image(row[1])]

    def known_names(row: Row) -> int:
        return sum(is_named(cell, PATCHES) or has_telling_name(cell) for cell in row[1])

    header = max(reversed(above), key=known_names, default=None)
    if header and (known_names(header) or sum(map(bool, header[1])) >= max(narrowest, width - 1)):
        return header[0] + 1, header[1]
    return images[0][0], []


def _is_data(cells: list[str], header: list[str]) -> bool:
    return cells != header and (not cells[0].startswith("#") or names_image(cells))


def _transposed(path: Path, rows: Iterator[Row], width: int) -> tuple[list[int], list[list[str]]]:
    start = list(islice(rows, HEAD_ROWS))
    width = width or max(len(cells) for _, cells in start)
    lines: list[int] = []
    columns: list[list[str]] = [[] for _ in range(width)]
    shared: dict[str, str] = {}  # a label is held once, however many rows have it
    for line, cells in chain(start, rows):
        if len(cells) > width:
            raise PatchmillError(
                f"{path}, line {line}: {len(cells)} cells where {width} are expected; put quotes around a cell that "
                "holds the delimiter, or name every column in the header"
            )
        if any(("\n" in cell or "\r" in cell) and re.search(_SUFFIX, cell, re.IGNORECASE) for cell in cells):
            raise PatchmillError(f"{path}, line {line}: a quote opens here and swallows the next rows; close it")
        lines.append(line)
        for column, cell in zip(columns, chain(cells, [""] * width), strict=False):
            column.append(cell if has_image_suffix(cell) else shared.setdefault(cell, cell))
    return lines, columns

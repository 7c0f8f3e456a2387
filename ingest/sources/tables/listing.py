"""Images listed in a CSV or TSV."""

import json
import posixpath
import re
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.text import some_of
from patchmill.ingest.sources.image_files import has_image_suffix
from patchmill.ingest.sources.images.cells import Layout, Preview, merged, spread
from patchmill.ingest.sources.labels.names import unclear_labels
from patchmill.ingest.sources.labels.values import CONFUSER_NAMES
from patchmill.ingest.sources.source import Part, ReadOptions, Source
from patchmill.ingest.sources.splits import split_named
from patchmill.ingest.sources.tables.columns import Roles, choose_patches
from patchmill.ingest.sources.tables.delimited import (
    HEAD_CHARACTERS,
    delimiter_of,
    image_lines,
    names_image,
    read_listing,
    rows_of,
)
from patchmill.ingest.sources.tables.listed_paths import Finder, localised

FORMAT = "image list"

_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,19})(\.0)?")
_EMPTY = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None"}
_SPOILT = re.compile(r"#(REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|SPILL!|CALC!)|Err:5\d\d|[0-9]([.,][0-9]+)?E\+[0-9]{2}")


def recognises(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(HEAD_CHARACTERS)
    text = head.decode(json.detect_encoding(head), errors="replace")
    if "\0" in text or re.match(r'\s*(\{\s*"|\[\s*["{\[]|<[?!\w])', text):  # binary, JSON or markup
        return False
    if path.suffix.lower() in (".csv", ".tsv"):
        return bool(image_lines(text))
    # A log or a note may mention an image; a list names one in most rows below its header.
    listed = [names_image(cells) for _, cells in rows_of(path, text, delimiter_of(text, path.parent))]
    below_the_header = listed[1:] or listed
    return 2 * sum(below_the_header) > len(below_the_header)


def outline(path: Path) -> list[str]:
    columns, lines, _ = read_listing(path)
    return [f"{len(lines):,} rows", *(f"{key}  {cells[:3]}" for key, cells in columns.items())]


def open_source(path: Path, options: ReadOptions) -> Source:
    columns, lines, headed = read_listing(path)

    def locate(row: int) -> str:
        return f"{path}, line {lines[row]}"

    shaped = [key for key, cells in columns.items() if any(map(has_image_suffix, cells))]
    key = choose_patches(path, shaped, shaped, options)
    if key is None:
        raise PatchmillError(f"{path}: {some_of(shaped)} can only be masks; choose the patches with --patches-key")
    find, layout, folder = Finder(path.parent), Layout(options.axes), str(path.parent.absolute())
    names = localised(path, columns[key], find)
    preview = Preview(map(find, spread(names)), layout)
    part = Part(
        file=path,
        rows=len(names),
        shape=preview.shape(f"{locate(0)} ({names[0]})"),
        read=lambda start: merged(layout.row(find(name)) for name in names[start:]),
        # Relative, so that a corpus does not depend on where its source lay.
        names=[posixpath.relpath(name, folder) if posixpath.isabs(name) else name for name in names],
        other_files=lambda: (file for file in map(find, names) if isinstance(file, Path)),
    )

    # Where names do not tell, the split shows by its cells, and the label is the one column that is left.
    roles = Roles(path, [other for other in columns if other != key], options)
    unused = [other for other in columns if other != key and other not in roles.keys]
    splits = [other for other in unused if all(map(split_named, set(columns[other])))]
    if roles.split is None and len(splits) == 1:
        roles.split = splits[0]
    # Under a header, a column that has no name is the index that pandas or R wrote.
    left = [other for other in unused if other not in (*shaped, roles.split) and not (headed and other.isdigit())]
    if not roles.labels and len(left) > 1:
        raise unclear_labels(path, "the patches", left)
    roles.labels = roles.labels or left

    def cells(key: str) -> Sequence[Hashable]:
        return _labels(columns[key], locate) if key in roles.labels else columns[key]

    rows = roles.read(len(names), cells, locate)
    return Source(
        path=path,
        format=FORMAT,
        parts=[rows.applied_to(part)],
        reading=[
            f"patches: the files in column {key} (--patches-key), from {path.parent / names[0]} on line {lines[0]}",
            *rows.reading,
            *preview.reading(),
        ],
        left_out=[f"the images in column {other}" for other in shaped if other != key and other not in roles.keys],
    )


def _labels(cells: Sequence[str], locate: Callable[[int], str]) -> list[Hashable]:
    """Integers where every cell is one and no two spellings would merge; otherwise the text."""
    texts = set(cells) - _EMPTY
    if spoilt := next(filter(_SPOILT.fullmatch, dict.fromkeys(cells)), None):
        raise PatchmillError(
            f"{locate(cells.index(spoilt))}: the label {spoilt} was rounded by a spreadsheet, or is one of its errors; "
            "export that column as text, or mend its formula"
        )
    confusers = {text for text in texts if text.lower().removesuffix(".0") in CONFUSER_NAMES}
    texts -= confusers
    numbers = {text: int(text.removesuffix(".0")) for text in texts if _INTEGER.fullmatch(text)}
    labels: dict[str, Hashable] = {text: -1 if text.startswith("-") else text for text in confusers}
    labels.update(numbers if len(set(numbers.values())) == len(texts) else {text: text for text in texts})
    return [labels.get(cell) for cell in cells]

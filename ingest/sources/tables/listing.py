"""Images listed in a CSV or TSV."""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.names import some_of
from patchmill.ingest.base.text import decode
from patchmill.ingest.sources.image_files import has_image_suffix
from patchmill.ingest.sources.images.cells import Layout
from patchmill.ingest.sources.images.files import ImageFiles, spread
from patchmill.ingest.sources.labels.names import unclear_labels
from patchmill.ingest.sources.labels.values import CONFUSER_NAMES, RowLabels
from patchmill.ingest.sources.source import BadRows, Block, Part, ReadOptions, Source
from patchmill.ingest.sources.splits import split_named
from patchmill.ingest.sources.tables.columns import (
    PATCHES,
    Roles,
    choose_patches,
    choose_roles,
    is_named,
)
from patchmill.ingest.sources.tables.delimited import (
    HEAD_CHARACTERS,
    Listing,
    find_header,
    first_rows,
    names_image,
    read_listing,
)
from patchmill.ingest.sources.tables.listed_paths import Finder, localised, portable

_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,19})(\.0)?")
_ROUNDED = re.compile(r"[0-9]([.,][0-9]+)?E\+[0-9]{2}")
_EMPTY = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None"}
_FORMULA_ERROR = re.compile(r"#(REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|SPILL!|CALC!)|Err:5\d\d")


def recognises(path: Path) -> bool:
    with path.open("rb") as file:
        text, _ = decode(file.read(HEAD_CHARACTERS))
    if "\0" in text or re.match(r'\s*(\{\s*"|\[\s*["{\[]|<[?!\w])', text):  # binary, JSON or markup
        return False
    _, rows = first_rows(text, path.parent)
    top, names = find_header(rows) or (0, [])
    body = [cells for line, cells in rows if line > top]
    listed = sum(map(names_image, body))
    if path.suffix.lower() not in (".csv", ".tsv"):
        return 2 * listed > len(body)  # a log or a note may mention an image; a list names one in most rows
    if listed or not any(is_named(name, PATCHES) for name in names):
        return listed > 0
    # Either there is only a header, or the files have no suffixes, or this table is about something else.
    return not body or bool(ImageFiles(body[0], Finder(path.parent), Layout()).preview().shapes)


def outline(path: Path) -> list[str]:
    listing = read_listing(path)
    samples = {key: some_of([repr(cell) for cell in cells[:3]]) for key, cells in listing.columns.items()}
    return [f"{len(listing.lines):,} rows; {listing.form}", *(f"{key}  {cells}" for key, cells in samples.items())]


def open_source(path: Path, options: ReadOptions) -> Source:
    listing = read_listing(path)
    columns = listing.columns

    def locate(row: int) -> str:
        return f"{path}, line {listing.lines[row]}"

    shaped = [key for key, cells in columns.items() if any(has_image_suffix(cells[row]) for row in spread(len(cells)))]
    key = choose_patches(path, columns, shaped or [key for key in columns if is_named(key, PATCHES)], options)
    if key is None:
        raise PatchmillError(f"{path}: none of {some_of(list(columns), 20)} holds paths; choose with --patches-key")
    finder = Finder(path.parent)
    names, roots = localised(path, columns[key], finder)
    images = ImageFiles(names, finder, Layout.given(path, options.axes))
    preview = images.preview()
    preview.require_patches(f"{locate(0)} ({names[0]})")

    roles = _roles(path, listing, key, shaped, options)

    def cells(key: str) -> Sequence[Hashable]:
        return _labels(path, listing, key) if key in roles.labels else columns[key]

    rows = roles.read(len(names), cells, options, locate)
    read = partial(_read, images, rows, listing.lines)
    return Source(
        path=path,
        format="image list",
        parts=[
            Part(
                file=path,
                rows=len(names),
                labels=rows.labels,
                shape=preview.shape,
                read=read,
                split=rows.split,
                names=portable(names, path.parent),
                other_files=images.files,
                warnings=rows.warnings,
                held_back=rows.held_back,
                boards=rows.boards,
            )
        ],
        reading=[
            listing.form,
            f"patches: the files in column {key}, relative to the list's folder (--patches-key chooses another)",
            *roots,
            *rows.reading,
            *preview.reading(),
        ],
        left_out=[f"the images in column {other}" for other in shaped if other != key and other not in roles.keys],
    )


def _roles(path: Path, listing: Listing, patches: str, shaped: Sequence[str], options: ReadOptions) -> Roles:
    """Where names do not tell, the split shows by its cells, and the label is the one column that is left."""
    roles = choose_roles(path, [key for key in listing.columns if key != patches], options)
    own = [key for key in roles.unused if key in listing.columns]
    if roles.split is None:
        splits = [key for key in own if all(map(split_named, set(listing.columns[key])))]
        if len(splits) == 1:
            roles = replace(roles, split=splits[0], unused=tuple(key for key in roles.unused if key not in splits))
    # Under a header, a column that has no name is the index that pandas or R wrote.
    left = [key for key in own if key not in (*shaped, roles.split) and not (listing.headed and key.isdigit())]
    if roles.labels or not left:
        return roles
    if len(left) > 1:
        raise unclear_labels(path, "the patches", left)
    return replace(roles, labels=(left[0],), unused=tuple(key for key in roles.unused if key not in left))


def _labels(path: Path, listing: Listing, key: str) -> list[Hashable]:
    """Integers where every cell is one and no two spellings would merge; otherwise the text."""
    cells = listing.columns[key]
    texts = set(cells) - _EMPTY
    if failed := set(filter(_FORMULA_ERROR.fullmatch, texts)):
        line, cell = next((line, cell) for line, cell in zip(listing.lines, cells, strict=True) if cell in failed)
        raise PatchmillError(f"{path}, line {line}: {key} is {cell}, a spreadsheet's error; mend its formula")
    if rounded := set(filter(_ROUNDED.fullmatch, texts)):
        line, cell = next((line, cell) for line, cell in zip(listing.lines, cells, strict=True) if cell in rounded)
        raise PatchmillError(
            f"{path}, line {line}: the label {cell} was rounded by a spreadsheet, which can merge identities; "
            "export the list again with that column as text"
        )
    confusers = {text for text in texts if text.lower().removesuffix(".0") in CONFUSER_NAMES}
    texts -= confusers
    numbers = {text: int(match[1]) for text in texts if (match := _INTEGER.fullmatch(text))}
    labels: dict[str, Hashable] = {text: -1 if text.startswith("-") else text for text in confusers}
    labels.update(numbers if len(set(numbers.values())) == len(texts) else {text: text for text in texts})
    return [labels.get(cell) for cell in cells]


def _read(images: ImageFiles, rows: RowLabels, lines: Sequence[int], start: int) -> Iterator[Block | BadRows]:
    for block in rows.checked(images.read(start), start):
        yield BadRows(f"line {lines[start]}: {block.reason}") if isinstance(block, BadRows) else block
        start += len(block)

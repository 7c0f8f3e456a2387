"""Images listed in a CSV or TSV."""

import json
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.names import some_of
from patchmill.ingest.sources.image_files import has_image_suffix
from patchmill.ingest.sources.images.cells import Layout
from patchmill.ingest.sources.images.files import ImageFiles
from patchmill.ingest.sources.labels.names import unclear_labels
from patchmill.ingest.sources.labels.values import CONFUSER_NAMES
from patchmill.ingest.sources.source import BadRows, Block, Part, ReadOptions, Source
from patchmill.ingest.sources.splits import split_named
from patchmill.ingest.sources.tables.columns import Roles, choose_patches, choose_roles
from patchmill.ingest.sources.tables.delimited import (
    HEAD_CHARACTERS,
    Listing,
    delimiter_of,
    image_lines,
    names_image,
    read_listing,
    rows_of,
)
from patchmill.ingest.sources.tables.listed_paths import Finder, localised, portable

FORMAT = "image list"

_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,19})(\.0)?")
_EMPTY = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None"}
_DAMAGED_LABELS = {
    re.compile(r"#(REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|SPILL!|CALC!)|Err:5\d\d"): (
        "a spreadsheet's error; mend its formula"
    ),
    re.compile(r"[0-9]([.,][0-9]+)?E\+[0-9]{2}"): (
        "which was rounded by a spreadsheet and may join other identities; export that column as text"
    ),
}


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
    listing = read_listing(path)
    samples = {key: some_of([repr(cell) for cell in cells[:3]]) for key, cells in listing.columns.items()}
    return [f"{len(listing.lines):,} rows; {listing.form}", *(f"{key}  {cells}" for key, cells in samples.items())]


def open_source(path: Path, options: ReadOptions) -> Source:
    listing = read_listing(path)
    columns = listing.columns

    def locate(row: int) -> str:
        return f"{path}, line {listing.lines[row]}"

    shaped = [key for key, cells in columns.items() if any(map(has_image_suffix, cells))]
    key = choose_patches(path, shaped, shaped, options)
    if key is None:
        raise PatchmillError(f"{path}: {some_of(shaped)} can only be masks; choose the patches with --patches-key")
    finder = Finder(path.parent)
    names, roots = localised(path, columns[key], finder)
    images = ImageFiles(names, finder, Layout.given(path, options.axes))
    preview = images.preview()
    preview.require_patches(f"{locate(0)} ({names[0]})")

    roles = _roles(path, listing, key, shaped, options)

    def cells(key: str) -> Sequence[Hashable]:
        return _labels(path, listing, key) if key in roles.labels else columns[key]

    rows = roles.read(len(names), cells, options, locate)
    part = rows.applied_to(
        Part(
            file=path,
            rows=len(names),
            shape=preview.shape,
            read=images.read,
            names=portable(names, path.parent),
            other_files=images.files,
        )
    )

    def read(start: int) -> Iterator[Block | BadRows]:
        for block in part.read(start):
            yield BadRows(f"line {listing.lines[start]}: {block.reason}") if isinstance(block, BadRows) else block
            start += len(block)

    return Source(
        path=path,
        format=FORMAT,
        parts=[replace(part, read=read)],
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
    for damage, cause in _DAMAGED_LABELS.items():
        if damaged := set(filter(damage.fullmatch, texts)):
            row = next(row for row, cell in enumerate(cells) if cell in damaged)
            raise PatchmillError(f"{path}, line {listing.lines[row]}: {key} is {cells[row]}, {cause}")
    confusers = {text for text in texts if text.lower().removesuffix(".0") in CONFUSER_NAMES}
    texts -= confusers
    numbers = {text: int(text.removesuffix(".0")) for text in texts if _INTEGER.fullmatch(text)}
    labels: dict[str, Hashable] = {text: -1 if text.startswith("-") else text for text in confusers}
    labels.update(numbers if len(set(numbers.values())) == len(texts) else {text: text for text in texts})
    return [labels.get(cell) for cell in cells]

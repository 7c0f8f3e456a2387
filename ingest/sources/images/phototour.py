"""UBC PhotoTour (Liberty, Notre Dame, Yosemite): sheets of 16×16 tiles, their identities, and pairs to score."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import DamagedSourceError, PatchmillError
from patchmill.ingest.base.names import some_of
from patchmill.ingest.base.text import read_text
from patchmill.ingest.sources.folders import entries, is_folder
from patchmill.ingest.sources.image_files import has_image_suffix
from patchmill.ingest.sources.images.cells import Layout
from patchmill.ingest.sources.images.decoding import UnreadableError, read_header
from patchmill.ingest.sources.images.sheets import Sheets
from patchmill.ingest.sources.source import Labels, Part, ReadOptions, Source

SHEET = (1024, 1024)
SIDE = 64
TILES = 256

_SHEET_NAME = re.compile(r"patches([0-9]{1,9})\.bmp", re.IGNORECASE)
_PAIRS_NAME = re.compile(r"m50_.*\.txt", re.IGNORECASE)
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_SCENES_TRIED = 8


def recognises(path: Path) -> bool:
    # A folder of scenes is claimed too, or its sheets would pass for huge patches of three identities.
    return _is_scene(path) or bool(_scenes_in(path))


def outline(path: Path) -> list[str]:
    if not _is_scene(path):
        return [f"{scene.name}/  {len(_sheet_files(scene)):,} sheets" for scene in _scenes_in(path)]
    texts = [file for name, file in _files(path).items() if name == "info.txt" or _PAIRS_NAME.fullmatch(name)]
    return [
        f"patches*.bmp  {len(_sheet_files(path)):,} sheets of 16×16 tiles, each {SIDE}×{SIDE}",
        *(f"{file.name}  {sum(1 for _ in _lines(file)):,} lines" for file in texts),
    ]


def open_source(path: Path, options: ReadOptions) -> Source:
    if not _is_scene(path):
        scenes = some_of([str(scene) for scene in _scenes_in(path)])
        raise PatchmillError(f"{path} holds PhotoTour scenes; give each that you want as a source: {scenes}")
    files = _files(path)
    if "info.txt" not in files:
        raise PatchmillError(f"{path} has PhotoTour's sheets but not the info.txt that labels them; copy it there")
    points = _table(files["info.txt"], columns=1)[:, 1]
    sheets = Sheets(_sheets_for(path, len(points)), SHEET, SIDE, len(points), Layout.given(path, options.axes))
    pairs = {file.stem: _pairs(file, points) for name, file in files.items() if _PAIRS_NAME.fullmatch(name)}
    images = [file.name for name, file in files.items() if has_image_suffix(name) and not _SHEET_NAME.fullmatch(name)]
    left_out = [f"{some_of(images)} (not named like a sheet)"] if images else []
    part = Part(
        file=path,
        rows=len(points),
        labels=Labels.of(points.tolist()),
        shape=(SIDE, SIDE),
        read=sheets.read,
        names=sheets.names(),
        other_files=lambda: sheets.files,
    )
    return Source(
        path=path,
        format="UBC PhotoTour",
        parts=[part],
        reading=[
            f"patches: the tiles of {len(sheets.files):,} sheets in row order, "
            f"without the last {-len(points) % TILES}, which are padding",
            "labels: the first field of each line of info.txt; they mean nothing outside this scene",
            f"pairs kept for evaluation: {some_of(list(pairs), 10) or 'none, as there is no m50_*.txt'}",
            sheets.reading(),
        ],
        left_out=[*left_out, *_pictures_in_padding(sheets)],
        log_polar=False,
        local_labels=True,
        pairs=pairs,
    )


def _files(path: Path) -> dict[str, Path]:
    return {entry.name.lower(): Path(entry.path) for entry in entries(path) if not is_folder(entry)}


def _sheet_files(path: Path) -> dict[int, Path]:
    sheets = entries(path, lambda entry: _SHEET_NAME.fullmatch(entry.name))
    return {int(_SHEET_NAME.sub(r"\1", entry.name)): Path(entry.path) for entry in sheets}


def _is_scene(path: Path) -> bool:
    sheets = _sheet_files(path)
    if sheets and "info.txt" not in _files(path):
        with suppress(UnreadableError):
            return read_header(sheets[min(sheets)]).shape == SHEET
        return False
    return bool(sheets)


def _scenes_in(path: Path) -> list[Path]:
    folders = [Path(entry.path) for entry in entries(path, is_folder)]
    return [folder for folder in folders[:_SCENES_TRIED] if _is_scene(folder)]


def _lines(file: Path) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if fields := line.split():
            yield number, fields


def _table(file: Path, columns: int) -> NDArray[np.int64]:
    """A row for each line: its number, then its first `columns` integers."""

    def numbers() -> Iterator[int]:
        for number, fields in _lines(file):
            if len(fields) < columns or not all(map(_INTEGER.fullmatch, fields[:columns])):
                expected = "a point's number" if columns == 1 else f"{columns} whole numbers"
                raise PatchmillError(
                    f"{file}, line {number}: {' '.join(fields)!r:.60} does not start with {expected}; copy it again"
                )
            yield number
            yield from map(int, fields[:columns])

    table = np.fromiter(numbers(), np.int64).reshape(-1, columns + 1)
    if not len(table):
        raise DamagedSourceError(f"{file} is empty; copy it again")
    return table


def _sheets_for(path: Path, patches: int) -> list[Path]:
    """A sheet that is missing keeps its place, so that no later tile gets another's label."""
    found, needed = _sheet_files(path), -(-patches // TILES)
    if max(found) != needed - 1:
        raise PatchmillError(
            f"{path}: info.txt has {patches:,} lines, which call for sheets up to patches{needed - 1:04}.bmp, "
            f"but the last sheet is {found[max(found)].name}; copy the scene again"
        )
    return [found.get(number, path / f"patches{number:04}.bmp") for number in range(needed)]


def _pairs(file: Path, points: NDArray[np.int64]) -> NDArray[np.int64]:
    table = _table(file, columns=7)
    lines, patches, claimed = table[:, 0], table[:, [1, 4]], table[:, [2, 5]]
    known = (patches >= 0) & (patches < len(points))
    wrong = ~known | (points[np.where(known, patches, 0)] != claimed)
    if wrong.any():
        row, side = np.argwhere(wrong)[0]
        patch = patches[row, side]
        truth = f"gives it point {points[patch]}" if known[row, side] else f"has only {len(points):,} patches"
        raise PatchmillError(
            f"{file}, line {lines[row]}: patch {patch} is said to show point {claimed[row, side]}, but info.txt "
            f"{truth}; use the pairs that came with this scene, or move the file away"
        )
    return np.ascontiguousarray(patches)


def _pictures_in_padding(sheets: Sheets) -> list[str]:
    """Padding is flat, so a picture there suggests that info.txt was cut short."""
    with suppress(UnreadableError):
        padding = sheets.tiles(sheets.files[-1])[(sheets.rows - 1) % TILES + 1 :]
        if pictures := np.count_nonzero(np.ptp(padding, axis=(1, 2))):
            return [f"{pictures} tiles of {sheets.files[-1].name} (not blank, but info.txt has no line for them)"]
    return []

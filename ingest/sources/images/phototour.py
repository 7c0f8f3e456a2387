"""UBC PhotoTour (Liberty, Notre Dame, Yosemite): sheets of 16×16 tiles, their identities, and pairs to score."""

import re
from array import array
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import DamagedSourceError, PatchmillError
from patchmill.ingest.base.text import read_text, some_of
from patchmill.ingest.sources.folders import entries, is_folder
from patchmill.ingest.sources.image_files import has_image_suffix
from patchmill.ingest.sources.images.cells import Layout
from patchmill.ingest.sources.images.decoding import UnreadableError, read_header
from patchmill.ingest.sources.images.sheets import tiled_part, tiles_of
from patchmill.ingest.sources.source import Labels, ReadOptions, Source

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
    others = [entry.name for entry in entries(path) if not _SHEET_NAME.fullmatch(entry.name)]
    return [f"{len(_sheet_files(path)):,} sheets of 16×16 tiles, each {SIDE}×{SIDE}", some_of(others, 20)]


def open_source(path: Path, options: ReadOptions) -> Source:
    if not _is_scene(path):
        raise PatchmillError(f"{path} holds PhotoTour scenes; give each as a source: {some_of(_scenes_in(path))}")
    files = _files(path)
    if "info.txt" not in files:
        raise PatchmillError(f"{path} has PhotoTour's sheets but not the info.txt that labels them; copy it there")
    points = _table(files["info.txt"], columns=1)[:, 0]
    sheets = _sheets_for(path, len(points))
    pairs = {file.stem: _pairs(file, points) for name, file in files.items() if _PAIRS_NAME.fullmatch(name)}
    images = [file.name for name, file in files.items() if has_image_suffix(name) and not _SHEET_NAME.fullmatch(name)]
    left_out = [f"{some_of(images)} (not named like a sheet)"] if images else []
    with suppress(UnreadableError):  # padding is flat, so a picture there suggests that info.txt was cut short
        padding = tiles_of(sheets[-1], SHEET, SIDE)[(len(points) - 1) % TILES + 1 :]
        if pictures := np.count_nonzero(np.ptp(padding, axis=(1, 2))):
            left_out.append(f"{pictures} tiles of {sheets[-1].name} (not blank, but info.txt has no line for them)")
    return Source(
        path=path,
        format="UBC PhotoTour",
        parts=[tiled_part(path, sheets, SHEET, SIDE, Labels.of(points.tolist()), Layout(options.axes))],
        reading=[
            "patches: the sheets' tiles in row order, one for each line of info.txt",
            "labels: the first field of each line of info.txt; they mean nothing outside this scene",
            f"pairs kept for evaluation: {some_of(list(pairs), 10) or 'none, as there is no m50_*.txt'}",
        ],
        left_out=left_out,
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


def _scenes_in(path: Path) -> list[str]:
    return [entry.path for entry in entries(path, is_folder)[:_SCENES_TRIED] if _is_scene(Path(entry.path))]


def _table(file: Path, columns: int) -> NDArray[np.int64]:
    """The first `columns` integers of each line that is not blank."""
    numbers = array("q")
    for number, line in enumerate(read_text(file).splitlines(), 1):
        fields = line.split()[:columns]
        if fields and (len(fields) < columns or not all(map(_INTEGER.fullmatch, fields))):
            raise PatchmillError(f"{file}, line {number}: {line!r:.60} has too few whole numbers; copy it again")
        numbers.extend(map(int, fields))
    if not numbers:
        raise DamagedSourceError(f"{file} is empty; copy it again")
    return np.array(numbers).reshape(-1, columns)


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
    patches, claimed = table[:, [0, 3]], table[:, [1, 4]]
    wrong = (patches < 0) | (patches >= len(points)) | (points.take(patches, mode="clip") != claimed)
    if wrong.any():
        raise PatchmillError(
            f"{file}: patch {patches[wrong][0]} is said to show point {claimed[wrong][0]}, which info.txt does not "
            "say; use the pairs that came with this scene, or move the file away"
        )
    return np.ascontiguousarray(patches)

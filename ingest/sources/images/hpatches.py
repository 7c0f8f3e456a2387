"""HPatches: for each sequence, strips of 65×65 patches in which the position is the identity."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from patchmill.ingest.base.errors import DamagedSourceError, PatchmillError
from patchmill.ingest.base.text import composed, printable, some_of
from patchmill.ingest.sources.folders import entries, is_folder
from patchmill.ingest.sources.image_files import has_image_suffix
from patchmill.ingest.sources.images.cells import Layout
from patchmill.ingest.sources.images.decoding import UnreadableError, read_header
from patchmill.ingest.sources.images.sheets import tiled_part
from patchmill.ingest.sources.source import Labels, Part, ReadOptions, Source

SIDE = 65
STRIPS = ("ref.png", *(f"{noise}{image}.png" for noise in "eht" for image in range(1, 6)))

_FOLDERS_TRIED = 8


def recognises(path: Path) -> bool:
    return _is_sequence(path) or any(map(_is_sequence, _folders(path)[:_FOLDERS_TRIED]))


def outline(path: Path) -> list[str]:
    return [f"sequences of {SIDE}×{SIDE} patches: {some_of(list(map(_name, _sequences(path))), 12)}"]


def open_source(path: Path, options: ReadOptions) -> Source:
    sequences = _sequences(path)
    reading = [
        "patches: the strips ref, e1–e5, h1–h5 and t1–t5 in that order",
        "labels: the sequence's name, and the position in the strip, from 0",
    ]
    if partial := [_name(folder) for folder, strips in sequences.items() if len(strips) < len(STRIPS)]:
        reading.append(f"sequences that have only some strips: {some_of(partial)}")
    taken = {*sequences, *(file for strips in sequences.values() for file in strips)}
    others = [
        str((folder / entry.name).relative_to(path))
        for folder in dict.fromkeys((path, *sequences))
        for entry in entries(folder)
        if (is_folder(entry) or has_image_suffix(entry.name)) and folder / entry.name not in taken
    ]
    return Source(
        path=path,
        format="HPatches",
        parts=[_part(folder, strips, Layout(options.axes)) for folder, strips in sequences.items()],
        reading=reading,
        left_out=[f"{some_of(others)} (neither a sequence nor a strip)"] if others else [],
        log_polar=False,
    )


def _name(folder: Path) -> str:
    return composed(printable(folder.name if folder.name not in ("", "..") else folder.resolve().name))


def _folders(path: Path) -> list[Path]:
    return [path / entry.name for entry in entries(path, is_folder)]


def _strips(folder: Path) -> list[Path]:
    files = {entry.name.lower(): entry.name for entry in entries(folder, lambda entry: entry.name.lower() in STRIPS)}
    return [folder / files[strip] for strip in STRIPS if strip in files]


def _shapes(strips: list[Path]) -> dict[Path, tuple[int, int]]:
    """Of the strips whose headers can be read. The others become bad rows."""
    shapes = {}
    for file in strips:
        with suppress(UnreadableError):
            shapes[file] = read_header(file).shape
    return shapes


def _is_sequence(folder: Path) -> bool:
    strips = _strips(folder)
    # A lone 65×65 t1.png may well be one view in a folder for each identity.
    return any(w == SIDE and (h > SIDE or strips[0].stem.lower() == "ref") for h, w in _shapes(strips).values())


def _sequences(path: Path) -> dict[Path, list[Path]]:
    found = {folder: _strips(folder) for folder in ([path] if _is_sequence(path) else _folders(path))}
    return {folder: strips for folder, strips in found.items() if strips}


def _part(folder: Path, strips: list[Path], layout: Layout) -> Part:
    if not (shapes := _shapes(strips)):
        raise DamagedSourceError(f"{strips[0]} cannot be read, nor any strip beside it; copy them again")
    length = next(iter(shapes.values()))[0] // SIDE
    for file, (height, width) in shapes.items():
        if (height, width) != (length * SIDE, SIDE):
            raise PatchmillError(
                f"{file} is {height}×{width}, but a sequence's strips are columns of equally many {SIDE}×{SIDE} "
                f"patches, here {length}; copy the sequence again"
            )
    name, codes = _name(folder), np.tile(np.arange(length, dtype=np.int32), len(strips))
    labels = Labels([(name, position) for position in range(length)], codes)
    return tiled_part(folder, strips, (length * SIDE, SIDE), SIDE, labels, layout)

"""HPatches: for each sequence, strips of 65×65 patches in which the position is the identity."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from patchmill.ingest.base.errors import DamagedSourceError, PatchmillError
from patchmill.ingest.base.names import composed, printable, some_of
from patchmill.ingest.sources.folders import entries, is_folder
from patchmill.ingest.sources.image_files import has_image_suffix
from patchmill.ingest.sources.images.cells import Layout
from patchmill.ingest.sources.images.decoding import UnreadableError, read_header
from patchmill.ingest.sources.images.sheets import Sheets
from patchmill.ingest.sources.source import Labels, Part, ReadOptions, Source

SIDE = 65
STRIPS = ("ref", *(f"{noise}{image}" for noise in "eht" for image in range(1, 6)))

_FOLDERS_TRIED = 8
_OUTLINED = 12


def recognises(path: Path) -> bool:
    return _is_sequence(path) or any(map(_is_sequence, _folders(path)[:_FOLDERS_TRIED]))


def outline(path: Path) -> list[str]:
    sequences = _sequences(path)
    lines = []
    for folder, strips in list(sequences.items())[:_OUTLINED]:
        shapes = ", ".join(dict.fromkeys(f"{height}×{width}" for height, width in _shapes(strips).values()))
        lines.append(f"{_name(folder)}/  {' '.join(strips)}: {shapes or 'unreadable'}")
    if len(sequences) > _OUTLINED:
        lines.append(f"and {len(sequences) - _OUTLINED:,} more sequences")
    return lines


def open_source(path: Path, options: ReadOptions) -> Source:
    layout = Layout.given(path, options.axes)
    sequences = _sequences(path)
    sheets = {folder: _sheets(strips, layout) for folder, strips in sequences.items()}
    partial = [f"{_name(f)} ({' '.join(strips)})" for f, strips in sequences.items() if len(strips) < len(STRIPS)]
    reading = [f"patches: the strips ref, e1–e5, h1–h5 and t1–t5 in that order; sequences: {len(sequences):,}"]
    if partial:
        reading.append(f"sequences that have only some strips: {some_of(partial)}")
    reading.append("labels: the sequence's name, and the position in the strip, from 0")
    return Source(
        path=path,
        format="HPatches",
        parts=[_part(folder, strips) for folder, strips in sheets.items()],
        reading=[*reading, next(iter(sheets.values())).reading()],
        left_out=_left_out(path, sequences),
        log_polar=False,
    )


def _name(folder: Path) -> str:
    return composed(printable(folder.name if folder.name not in ("", "..") else folder.resolve().name))


def _folders(path: Path) -> list[Path]:
    return [path / entry.name for entry in entries(path, is_folder)]


def _strips(folder: Path) -> dict[str, Path]:
    found = entries(folder, lambda entry: entry.name.lower().removesuffix(".png") in STRIPS)
    files = {entry.name.lower(): folder / entry.name for entry in found}
    return {strip: files[f"{strip}.png"] for strip in STRIPS if f"{strip}.png" in files}


def _shapes(strips: dict[str, Path]) -> dict[Path, tuple[int, int]]:
    """Of the strips whose headers can be read. The others become bad rows."""
    shapes = {}
    for file in strips.values():
        with suppress(UnreadableError):
            shapes[file] = read_header(file).shape
    return shapes


def _is_sequence(folder: Path) -> bool:
    strips = _strips(folder)
    # A lone 65×65 t1.png may well be one view in a folder for each identity.
    return any(w == SIDE and (h > SIDE or "ref" in strips) for h, w in _shapes(strips).values())


def _sequences(path: Path) -> dict[Path, dict[str, Path]]:
    folders = [path] if _is_sequence(path) else _folders(path)
    found = {folder: _strips(folder) for folder in folders}
    return {folder: strips for folder, strips in found.items() if strips}


def _sheets(strips: dict[str, Path], layout: Layout) -> Sheets:
    shapes = _shapes(strips)
    if not shapes:
        raise DamagedSourceError(
            f"{next(iter(strips.values()))} cannot be read, nor any strip beside it; copy them again"
        )
    first, (length, _) = next(iter(shapes.items()))
    for file, (height, width) in shapes.items():
        if width != SIDE or height % SIDE:
            raise PatchmillError(f"{file} is {height}×{width}, not a column of {SIDE}×{SIDE} patches; copy it again")
        if height != length:
            raise PatchmillError(
                f"{file} holds {height // SIDE} patches and {first.name} holds {length // SIDE}, but a sequence's "
                "strips are of one length; copy the sequence again"
            )
    return Sheets(list(strips.values()), (length, SIDE), SIDE, len(strips) * length // SIDE, layout)


def _part(folder: Path, strips: Sheets) -> Part:
    name, positions = _name(folder), np.arange(strips.tiles_per_sheet, dtype=np.int32)
    labels = Labels([(name, position) for position in positions.tolist()], np.tile(positions, len(strips.files)))
    return Part(
        file=folder,
        rows=strips.rows,
        labels=labels,
        shape=(SIDE, SIDE),
        read=strips.read,
        names=strips.names(),
        other_files=lambda: strips.files,
    )


def _left_out(path: Path, sequences: dict[Path, dict[str, Path]]) -> list[str]:
    taken = {*sequences, *(file for strips in sequences.values() for file in strips.values())}
    names = [
        str((folder / entry.name).relative_to(path))
        for folder in dict.fromkeys((path, *sequences))
        for entry in entries(folder)
        if (is_folder(entry) or has_image_suffix(entry.name)) and folder / entry.name not in taken
    ]
    return [f"{some_of(names)} (neither a sequence nor a strip)"] if names else []

"""JLD2 and plain HDF5 in the users' split layout."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import h5py

from patchmill.ingest.errors import PatchmillError
from patchmill.ingest.source import Block, Labels, Part, ReadOptions, Source


def recognises(path: Path) -> bool:
    return bool(h5py.is_hdf5(path))


def outline(path: Path) -> list[str]:
    with h5py.File(path, locking=False) as file:
        return [f"{key}  {file[key].shape} {file[key].dtype}" for key in file if key != "_types"]


def open_source(path: Path, options: ReadOptions) -> Source:
    with h5py.File(path, locking=False) as file:
        if not {"patches", "board_uid", "blob_id"} <= set(file):
            raise PatchmillError(f"{path} lacks one of the keys patches, board_uid and blob_id")
        labels = {"patches": Labels.of(zip(file["board_uid"].asstr()[:], file["blob_id"][:].tolist(), strict=True))}
        if "confusers" in file:
            labels["confusers"] = Labels.confusers(len(file["confusers"]))
        parts = [
            Part(
                file=path,
                key=key,
                rows=len(file[key]),
                labels=labels[key],
                shape=file[key].shape[:-3:-1],
                masked=file[key].shape[1:-2] == (2,),
                read=partial(_read, path, key),
            )
            for key in labels
            if len(file[key])
        ]
    return Source(path=path, format="HDF5", parts=parts, reading=["axes: Julia's order"], log_polar=True)


def _read(path: Path, key: str, start: int) -> Iterator[Block]:
    with h5py.File(path, locking=False) as file:
        for row in range(start, len(file[key]), 256):
            rows = file[key][row : row + 256].swapaxes(-1, -2)
            yield Block(rows) if rows.ndim == 3 else Block(*rows.swapaxes(0, 1))

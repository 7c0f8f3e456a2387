"""Opening an HDF5 file, to be read as the language that wrote it shows it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py

from patchmill.ingest.sources.arrays.tree import CutOffError
from patchmill.ingest.sources.hdf5 import julia, matlab
from patchmill.ingest.sources.hdf5.headers import raw_file
from patchmill.ingest.sources.hdf5.objects import H5PY_ERRORS, OpenFile


def format_of(path: Path) -> str:
    with path.open("rb") as file:
        header = file.read(64)
    if header.startswith((b"HDF5-based Julia Data Format", b"Julia data file (HDF5)")):
        return "JLD2"
    return "MATLAB" if header.startswith(b"MATLAB") else "HDF5"


@contextmanager
def opened(path: Path) -> Iterator[OpenFile]:
    with ExitStack() as stack:
        try:
            stored = stack.enter_context(_open_unlocked(path))
            raw = stack.enter_context(raw_file(path, stored.userblock_size))
            file = OpenFile(stored, raw, matlab.shown if format_of(path) == "MATLAB" else julia.shown)
        except H5PY_ERRORS as error:
            raise CutOffError(f"it is truncated or damaged (HDF5 reports: {error})") from error
        yield file


def _open_unlocked(path: Path) -> Any:
    try:
        return h5py.File(path, "r", locking=False)
    except OSError:
        # The caller's own program may have the file open already, and HDF5 wants the two openings to agree.
        with suppress(OSError):
            return h5py.File(path, "r")
        raise

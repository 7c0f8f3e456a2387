"""The formats of single files, and how a reader is found."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import cast

from patchmill.ingest.sources.source import Reader

FILE_READERS = ("arrays.numpy_files", "hdf5.reader", "tables.reader", "tables.tars", "tables.listing")

_REMEDIES = {
    (".mat",): "MATLAB's files are read from version 7.3 on; save it again with -v7.3",
    (".pt", ".pth", ".pkl", ".pickle", ".joblib"): "pickles are never loaded; save its arrays with np.savez",
    (".zip", ".7z", ".rar", ".gz", ".bz2", ".xz", ".zst"): "it is packed; unpack it first",
    (".xlsx", ".xls", ".ods"): "it is a spreadsheet; save it as a CSV",
    (".csv", ".tsv"): "it lists no images, or is not plain text; write a row for each, with a path such as a.png",
}


def find_reader(path: Path, readers: Sequence[str] = FILE_READERS) -> Reader | None:
    """The first reader that recognises the path. Each is imported, with its libraries, only when its turn comes."""
    for name in readers:
        reader = cast(Reader, import_module(f"{__package__}.{name}"))
        if reader.recognises(path):
            return reader
    return None


def remedy_for(file: Path) -> str | None:
    """For a file that no reader recognises, where its format is a familiar one."""
    return next((remedy for suffixes, remedy in _REMEDIES.items() if file.suffix.lower() in suffixes), None)

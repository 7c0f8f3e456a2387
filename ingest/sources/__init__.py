"""Opening a file or a folder as a source, whatever its format."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from patchmill.ingest.base.errors import DamagedSourceError, PatchmillError
from patchmill.ingest.base.url import Url, place_of
from patchmill.ingest.sources.formats import FILE_READERS, find_reader, remedy_for
from patchmill.ingest.sources.source import Reader, ReadOptions, Source

FOLDER_READERS = ("images.phototour", "images.hpatches", "collection", "images.folder")

FORMATS = (
    "JLD2, MATLAB 7.3, HDF5, .npy, .npz, Parquet, Arrow, WebDataset tars, a CSV or TSV of images, folders of these, "
    "a folder of images for each identity, UBC PhotoTour and HPatches"
)


def open_source(path: str | os.PathLike[str], options: ReadOptions | None = None) -> Source:
    if isinstance(url := place_of(path), Url):
        raise PatchmillError(f"{url} is a URL, which only a corpus may be; download the source first")
    with _reader_of(Path(path)) as reader:
        return reader.open_source(Path(path), options or ReadOptions())


def outline(path: str | os.PathLike[str]) -> list[str]:
    with _reader_of(Path(path)) as reader:
        return reader.outline(Path(path))


@contextmanager
def _reader_of(path: Path) -> Iterator[Reader]:
    try:
        if not path.exists():
            raise PatchmillError(f"{path} does not exist; check the path")
        if not (path.is_file() or path.is_dir()):
            raise PatchmillError(f"{path} is a pipe or a device; save the data to a file first")
        if path.is_file() and path.stat().st_size == 0:
            raise DamagedSourceError(f"{path} is empty (0 bytes); copy or save it again")
        reader = find_reader(path, FOLDER_READERS if path.is_dir() else FILE_READERS)
        if reader is None:
            raise PatchmillError(
                f"{path} holds no patches in a format that Patchmill reads: {remedy_for(path) or FORMATS}"
            )
        yield reader
    except OSError as error:
        raise DamagedSourceError(f"{path} cannot be read: {error}") from error

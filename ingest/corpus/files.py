"""A corpus's files, which are read in the same way from a folder and from a URL."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import pyarrow as pa

from patchmill.ingest.base.checksums import Bytes, FileEntry, map_file
from patchmill.ingest.base.errors import DamagedCorpusError
from patchmill.ingest.base.url import Place, Url

if TYPE_CHECKING:
    from patchmill.ingest.remote.folder import RemoteFolder


@dataclass(frozen=True)
class LocalFolder:
    path: Path
    files: Mapping[str, FileEntry]

    def read(self, name: str) -> Bytes:
        """A small file, once its checksum has been found right. It is copied, since a mapped file could change."""
        path = self.path / name
        data = np.fromfile(path, np.uint8) if path.is_file() else None
        if data is not None and FileEntry.of(data) == self.files[name]:
            return data
        remedy = "restore it from a copy, or ingest again"
        if name.endswith((".samples.arrow", ".patches.arrow")):
            remedy = f"an index can be made again with `patchmill verify {self.path} --rebuild-index`"
        raise DamagedCorpusError(f"{path} is {'missing' if data is None else 'damaged'}; {remedy}")

    def read_unchecked(self, name: str) -> Bytes | None:
        """What is there, right or wrong, or None if the file is missing."""
        return map_file(self.path / name) if (self.path / name).is_file() else None

    def open(self, name: str) -> BinaryIO:
        return (self.path / name).open("rb")

    def on_disk(self, name: str) -> Path:
        return self.path / name


def folder_at(place: Place, files: Mapping[str, FileEntry]) -> "LocalFolder | RemoteFolder":
    return remote_folder(place, files) if isinstance(place, Url) else LocalFolder(place, files)


def remote_folder(url: Url, files: Mapping[str, FileEntry]) -> "RemoteFolder":
    """The only way into `remote/`, so that a local corpus loads none of it."""
    from patchmill.ingest.remote.folder import RemoteFolder

    return RemoteFolder(url, files)


def table_from(data: Bytes) -> pa.Table:
    return pa.ipc.open_file(pa.py_buffer(data)).read_all()

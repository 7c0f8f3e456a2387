"""Reading a corpus's files in the same way from a folder and from a URL."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from patchmill.ingest.base.errors import DamagedCorpusError
from patchmill.ingest.base.url import Place, Url
from patchmill.ingest.corpus.index import map_file
from patchmill.ingest.corpus.manifest import FileEntry
from patchmill.ingest.corpus.sample import Bytes
from patchmill.ingest.remote.fetching import open_cached, read_afresh

READ_BYTES = 16 * 2**20


def read_unchecked(path: Place, entry: FileEntry) -> Bytes | None:
    """What is there, right or wrong. None if nothing is."""
    if isinstance(path, Url):
        return read_afresh(path, entry)
    return map_file(path) if path.is_file() else None


def read_file(path: Place, entry: FileEntry, remedy: str = "restore it from a copy, or ingest again") -> Bytes:
    """A small file, once its checksum has been found right."""
    if isinstance(path, Url):
        with open_cached(path, entry) as file:  # copied, so that the cache is free to evict it
            return np.frombuffer(file.read(), np.uint8)
    data = np.fromfile(path, np.uint8) if path.is_file() else None  # a mapped file could change while it is in use
    if data is None or FileEntry.of(data) != entry:
        raise DamagedCorpusError(f"{path} is {'missing' if data is None else 'damaged'}; {remedy}")
    return data


def read_table(path: Place, entry: FileEntry) -> pa.Table:
    remedy = f"an index can be made again with `patchmill verify {path.parent} --rebuild-index`"
    return table_from(read_file(path, entry, remedy))


def table_from(data: Bytes) -> pa.Table:
    return pa.ipc.open_file(pa.py_buffer(data)).read_all()


def read_into(path: Place, entry: FileEntry, into: Bytes) -> int:
    """Read a file in sequence, up to its size in the manifest. Returns how many bytes there were."""
    at = 0
    with path.open("rb") if isinstance(path, Path) else open_cached(path, entry) as file:
        while count := file.readinto(into[at : min(at + READ_BYTES, entry.size)].data):  # type: ignore[attr-defined]
            at += count
    return at

"""A remote corpus's files: whole through the cache, in part, or as the server has them."""

import functools
import io
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import BinaryIO

import numpy as np

from patchmill.ingest.base.environment import cache_folder
from patchmill.ingest.base.errors import DamagedCorpusError, PatchmillError
from patchmill.ingest.base.progress import Progress, format_bytes, log
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.base.url import Url
from patchmill.ingest.corpus.manifest import FileEntry, Manifest
from patchmill.ingest.corpus.sample import Bytes
from patchmill.ingest.remote.cache import Cache
from patchmill.ingest.remote.failures import MissingFileError
from patchmill.ingest.remote.transfer import download

SMALL_FILES_AT_ONCE = 16
SHARDS_AT_ONCE = 4


@contextmanager
def open_cached(url: Url, entry: FileEntry) -> Iterator[BinaryIO]:
    def fetch(into: BinaryIO) -> None:
        if not _download_whole(url, entry, into):
            raise _damaged(url)

    with _using_the_cache(), Cache().open(entry, fetch) as file:
        yield file


def map_cached(url: Url, entry: FileEntry) -> Bytes:
    """The file cannot be evicted while these bytes are referred to, so let go of them soon."""
    with ExitStack() as holding:
        data = _mapped(holding.enter_context(open_cached(url, entry)))
        weakref.finalize(data, holding.pop_all().close)
    return data


def fetch_together(folder: Url, manifest: Manifest, shards: list[int]) -> None:
    """Bring in shards that are about to be read one after another, if the cache can hold them all."""
    cache, tars = Cache(), {name: manifest.files[name] for name in (manifest.shards[shard].tar for shard in shards)}
    if sum(entry.size for entry in tars.values()) > cache.cap:
        _warn_of_thrashing(folder, cache.cap)
    elif len(missing := [name for name, entry in tars.items() if not cache.path(entry).exists()]) > 1:
        with Progress("fetching", len(missing), "shards") as progress:
            for _ in ordered_map(lambda name: map_cached(folder / name, tars[name]), missing, SHARDS_AT_ONCE):
                progress.advance()


@functools.cache
def _warn_of_thrashing(folder: Url, cap: int) -> None:
    log.warning(
        f"patches are drawn from more of {folder} than the cache's {format_bytes(cap)} can hold, so shards are "
        "fetched again and again; raise PATCHMILL_CACHE_SIZE, or train with --store streamed"
    )


def read_range(url: Url, start: int, entry: FileEntry) -> Bytes:
    """Some bytes with a checksum of their own. Raises NoRangesError where the server sends only whole files."""
    into = io.BytesIO()
    if not download(url, into, entry.size, lambda file: FileEntry.of_file(file) == entry, start):
        raise _damaged(url)
    return np.frombuffer(into.getvalue(), np.uint8)


def read_afresh(url: Url, entry: FileEntry) -> Bytes | None:
    """The server's own copy, right or wrong, whatever the cache holds. None if it has none."""
    with _using_the_cache():
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_folder()) as file:
            try:
                _download_whole(url, entry, file)
            except MissingFileError:
                return None
            return _mapped(file)


def _download_whole(url: Url, entry: FileEntry, into: BinaryIO) -> bool:
    return download(url, into, entry.size, lambda file: FileEntry.of_file(file) == entry)


def _mapped(file: BinaryIO) -> Bytes:
    if os.fstat(file.fileno()).st_size == 0:
        return np.empty(0, np.uint8)
    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


@contextmanager
def _using_the_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:  # the network's failures have other types by now
        raise PatchmillError(
            f"the cache in {cache_folder()} cannot be used ({error.strerror}); "
            "set PATCHMILL_CACHE to a writable folder with room for PATCHMILL_CACHE_SIZE"
        ) from error


def _damaged(url: Url) -> DamagedCorpusError:
    return DamagedCorpusError(
        f"{url} fails its checksum each time it is fetched. `patchmill verify {url.parent}` lists the damage; "
        "upload those files again"
    )

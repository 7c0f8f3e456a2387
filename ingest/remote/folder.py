"""The files of a corpus at a URL: whole through the cache, in part, or as the server has them."""

import functools
import io
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from patchmill.ingest.base.checksums import Bytes, FileEntry
from patchmill.ingest.base.environment import cache_folder
from patchmill.ingest.base.errors import DamagedCorpusError, PatchmillError
from patchmill.ingest.base.progress import Progress, format_bytes, log
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.base.url import Url
from patchmill.ingest.remote.cache import Cache
from patchmill.ingest.remote.failures import MissingFileError, NoRangesError
from patchmill.ingest.remote.transfer import download

SAMPLES_AT_ONCE, SHARDS_AT_ONCE = 16, 4
MAX_MANIFEST_BYTES = 2**28

LARGEST_SHARE = 1 / 8
"""Where more of a shard than this is wanted, it is fetched whole."""

Span = tuple[int, FileEntry]
"""Some bytes of a file: where they start, and their own size and checksum."""


@dataclass(frozen=True)
class RemoteFolder:
    """It has the methods of `LocalFolder`, and a few for shards that are not here yet."""

    url: Url
    files: Mapping[str, FileEntry]

    def read_manifest(self, name: str, is_right: Callable[[bytes], bool]) -> bytes:
        """It never comes from the cache, since an append replaces it."""
        into = io.BytesIO()
        try:
            download(self.url / name, into, MAX_MANIFEST_BYTES, lambda file: is_right(file.read()))
        except MissingFileError:
            raise PatchmillError(f"{self.url} has no {name}; give the URL of a corpus's folder") from None
        return into.getvalue()

    def read(self, name: str) -> Bytes:
        with self.open(name) as file:  # copied, so that the cache is free to evict it
            return np.frombuffer(file.read(), np.uint8)

    def read_unchecked(self, name: str) -> Bytes | None:
        """The server's own copy, whatever the cache holds."""
        with _using_the_cache():
            cache_folder().mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=cache_folder()) as file:
                try:
                    self._download(name, file)
                except MissingFileError:
                    return None
                return _mapped(file)

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """The cached file, which cannot be evicted while it is open."""

        def fetch(into: BinaryIO) -> None:
            if not self._download(name, into):
                raise self._damaged(name)

        with _using_the_cache(), Cache().open(self.files[name], fetch) as file:
            yield file

    def on_disk(self, name: str) -> Path:
        return Cache().path(self.files[name])

    def map(self, name: str) -> Bytes:
        """The file cannot be evicted while these bytes are referred to, so let go of them soon."""
        with ExitStack() as holding:
            data = _mapped(holding.enter_context(self.open(name)))
            weakref.finalize(data, holding.pop_all().close)
        return data

    def fetch_together(self, names: Sequence[str]) -> None:
        """Bring in shards that are about to be read one after another, if the cache can hold them all."""
        cap = Cache().cap
        if sum(self.files[name].size for name in names) > cap:
            _warn_of_thrashing(self.url, cap)
            return
        missing = [name for name in names if not self.on_disk(name).exists()]
        if len(missing) > 1:
            with Progress("fetching", len(missing), "shards") as progress:
                for _ in ordered_map(self.map, missing, SHARDS_AT_ONCE):
                    progress.advance()

    def sparse_copies(self, wanted: Mapping[str, Sequence[Span]]) -> dict[str, Bytes]:
        """Copies that hold only these spans, of the files where that saves a download and the server allows it."""
        copies: dict[str, Bytes] = {}
        for name, spans in wanted.items():
            size = self.files[name].size
            if sum(entry.size for _, entry in spans) <= LARGEST_SHARE * size and not self.on_disk(name).exists():
                copies[name] = np.frombuffer(mmap.mmap(-1, size), np.uint8)  # only written pages take memory

        def fetch(job: tuple[str, Span]) -> None:
            name, (start, entry) = job
            into = io.BytesIO()
            if not download(self.url / name, into, entry.size, entry.matches, start):
                raise self._damaged(name)
            copies[name][start : start + entry.size] = np.frombuffer(into.getvalue(), np.uint8)

        try:
            list(ordered_map(fetch, [(name, span) for name in copies for span in wanted[name]], SAMPLES_AT_ONCE))
        except NoRangesError:
            return {}
        return copies

    def _download(self, name: str, into: BinaryIO) -> bool:
        entry = self.files[name]
        return download(self.url / name, into, entry.size, entry.matches)

    def _damaged(self, name: str) -> DamagedCorpusError:
        return DamagedCorpusError(
            f"{self.url / name} fails its checksum each time it is fetched. `patchmill verify {self.url}` lists the "
            "damage; upload those files again"
        )


@functools.cache
def _warn_of_thrashing(folder: Url, cap: int) -> None:
    log.warning(
        f"patches are drawn from more of {folder} than the cache's {format_bytes(cap)} can hold, so shards are "
        "fetched again and again; raise PATCHMILL_CACHE_SIZE, or train with --store streamed"
    )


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

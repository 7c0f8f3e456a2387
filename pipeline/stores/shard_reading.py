"""Reading whole shards into a window's buffers, without leaving a corpus's worth of them in the page cache."""

import io
import mmap
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from patchmill.ingest.base.page_cache import evict_file
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.corpus.sample import Bytes

BLOCK_BYTES = 4096
"""Direct reads start and end at multiples of this."""
REQUEST_BYTES = 16 * 2**20


def buffer_bytes(shard_bytes: int) -> int:
    return shard_bytes + -shard_bytes % BLOCK_BYTES


def new_buffer(shard_bytes: int) -> Bytes:
    """Aligned for direct reads. It takes no memory until it is filled, and gives all back when it is dropped."""
    pages = mmap.mmap(-1, buffer_bytes(shard_bytes), flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)  # fewer faults, and longer requests to the disk
    return np.frombuffer(pages, np.uint8)


class ShardReader:
    """Alone, it reads past the page cache, which spares the processor a copy.

    If `shared`, other ranks on this node read the same shards at about the same time, so they go through the cache:
    the disk then gives each shard once. They leave it when they leave the window.
    """

    def __init__(self, corpus: Corpus, shared: bool = False) -> None:
        self.corpus, self._shared = corpus, shared

    def read(self, shard: int, into: Bytes) -> None:
        if self._shared or self.corpus.remote or not self._read_directly(shard, into):
            self.corpus.read_shard(shard, into)
            if not self._shared:
                self._evict(shard)

    def forget(self, shard: int) -> None:
        if self._shared or self.corpus.remote:  # a download's pages cannot go until they have been written
            self._evict(shard)

    def _read_directly(self, shard: int, into: Bytes) -> bool:
        """False where the system has no direct reads, and on any fault, which the ordinary read then reports."""
        at, size = 0, self.corpus.shard_size(shard)
        with suppress(AttributeError, OSError), io.FileIO(os.open(self._path(shard), os.O_RDONLY | os.O_DIRECT)) as tar:
            while at < size and (count := tar.readinto(into[at : at + REQUEST_BYTES].data)):
                at += count
        return at == size

    def _evict(self, shard: int) -> None:
        with suppress(OSError):
            evict_file(self._path(shard))

    def _path(self, shard: int) -> Path:
        return self.corpus.folder.on_disk(self.corpus.manifest.shards[shard].tar)

"""Advice to the kernel about its page cache. On a system that takes none, nothing happens."""

import os
from io import IOBase
from pathlib import Path
from typing import IO

CAN_EVICT = hasattr(os, "posix_fadvise")

CACHED_BYTES = 256 * 2**20
"""A source up to this size is left in the page cache."""

File = IO[bytes] | IOBase


def evict(file: File, start: int = 0, size: int = 0) -> None:
    """Drop a span's pages, or the whole file's. Dirty pages stay, but the disk sets to work on them."""
    if CAN_EVICT:
        os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)


def done_reading(file: File, start: int, size: int) -> None:
    """A large source would push ingest's spills out of the page cache, so what has been read is let go."""
    if size and os.fstat(file.fileno()).st_size > CACHED_BYTES:
        evict(file, start, size)


def evict_file(path: Path, *, dirty_too: bool = False) -> None:
    with path.open("rb") as file:
        if dirty_too:
            os.fsync(file.fileno())
        evict(file)


def read_ahead(file: File) -> None:
    if CAN_EVICT:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)

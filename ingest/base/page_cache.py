"""Moving many bytes with few copies, and without crowding the kernel's page cache."""

import errno
import fcntl
import os
from collections.abc import Iterable, Iterator, Sequence
from io import IOBase
from pathlib import Path
from typing import IO, Any

import numpy as np

from patchmill.ingest.base.checksums import Bytes
from patchmill.ingest.base.threads import ordered_map

CAN_EVICT = hasattr(os, "posix_fadvise")

CACHED_BYTES = 256 * 2**20
"""A source up to this size is left in the page cache."""

RUN_BYTES, DISK_BLOCK_BYTES = 4 * 2**20, 4096
"""What is written directly at once, and the alignment that such a write needs."""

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


def write_buffers(descriptor: int, offset: int, buffers: Sequence[Any]) -> None:
    """Write buffers of bytes one after another. The kernel gathers them, which saves copying them together first."""
    most = os.sysconf("SC_IOV_MAX")
    for start in range(0, len(buffers), most):
        some = buffers[start : start + most]
        stop = offset + sum(map(len, some))
        while (reached := offset + os.pwritev(descriptor, some, offset)) < stop:  # as on a disk that is nearly full
            some, offset = [b"".join(some)[reached - offset :]], reached
        offset = stop


def write_directly(file: File, pieces: Iterable[Bytes | bytes]) -> None:
    """Fill a file past the page cache, on a second thread, while this one makes the next pieces.

    Writing 384 MB so took 0.02 s of the processor, against 0.15 s to 1 s through the cache.
    """
    descriptor = file.fileno()
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)

    def write(numbered: tuple[int, Bytes]) -> None:
        number, run = numbered
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | getattr(os, "O_DIRECT", 0))
            write_buffers(descriptor, number * RUN_BYTES, [run])
        except OSError as error:
            if error.errno != errno.EINVAL:  # the file system has no direct writes, or the run ends within a block
                raise
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
            write_buffers(descriptor, number * RUN_BYTES, [run])

    list(ordered_map(write, enumerate(_aligned_runs(pieces)), workers=1, ahead=1))


def _aligned_runs(pieces: Iterable[Bytes | bytes]) -> Iterator[Bytes]:
    """The same bytes, in arrays of RUN_BYTES and a shorter last one."""
    run, filled = _new_run(), 0
    for piece in pieces:
        rest = np.frombuffer(piece, np.uint8)  # NumPy lets other threads run while it copies
        while len(rest):
            count = min(len(rest), RUN_BYTES - filled)
            run[filled : filled + count] = rest[:count]
            rest, filled = rest[count:], filled + count
            if filled == RUN_BYTES:
                yield run
                run, filled = _new_run(), 0
    yield run[:filled]


def _new_run() -> Bytes:
    room = np.empty(RUN_BYTES + DISK_BLOCK_BYTES, np.uint8)
    start = -room.ctypes.data % DISK_BLOCK_BYTES
    return room[start : start + RUN_BYTES]

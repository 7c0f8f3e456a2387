"""Writing HDF5 so that a full disk is an OSError. HDF5 cannot close a file after a failed write, and crashes."""

import io
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

Apply = Callable[..., None]
"""`apply(change, *arguments)` calls `change(file, *arguments)`, and raises OSError if a write has failed."""


@contextmanager
def writing_hdf5(path: Path, **options: Any) -> Iterator[Apply]:
    """Make a file, with `h5py.File`'s options. Every change to it goes through the function that this gives."""

    def apply(change: Callable[..., object], *arguments: object) -> None:
        thread.submit(change, file, *arguments).result()
        if disk.error:
            raise disk.error

    # Ctrl-C would fail a write as well, but it reaches only the main thread.
    with _Disk(path) as disk, ThreadPoolExecutor(1) as thread:
        file = thread.submit(h5py.File, disk, "w", **options).result()
        try:
            yield apply
        finally:
            thread.submit(file.close).result()
    if disk.error:
        raise disk.error


class _Disk(io.FileIO):
    """A file on which no write seems to fail. After one has, the rest stay in memory, where HDF5 can read them back."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self.error: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def write(self, data: Any) -> int:
        start, rest = self.tell(), memoryview(data).cast("B")
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error.with_traceback(None)  # its frames would keep HDF5's buffer
        if self.error:
            self._unwritten.append((start, bytes(data)))
        return len(data)

    def readinto(self, buffer: Any) -> int:
        start, view = self.tell(), memoryview(buffer).cast("B")
        view[:] = os.pread(self.fileno(), len(view), start).ljust(len(view), b"\0")
        for place, data in self._unwritten:
            low, high = max(start, place), min(start + len(view), place + len(data))
            if low < high:
                view[low - start : high - start] = data[low - place : high - place]
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return 0

"""Arrays stored as one run of bytes, plain or compressed, read in bounded memory."""

import math
import os
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from io import BufferedIOBase, RawIOBase
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.page_cache import done_reading, read_ahead
from patchmill.ingest.sources.arrays.tree import CutOffError, ReadError, Slicer, StreamError, entries_within
from patchmill.ingest.sources.source import BLOCK_BYTES

# Where patches run along an inner axis, a slice takes one read for each pixel, so slices are made long.
GATHER_BYTES = 128 * 2**20

Fill = Callable[[int, NDArray[np.uint8]], None]
"""Fills a buffer with the bytes from an offset on."""

Stream = RawIOBase | BufferedIOBase


@dataclass(frozen=True)
class FileBytes:
    path: Path
    offset: int

    @contextmanager
    def open(self) -> Iterator[Fill]:
        with self.path.open("rb", buffering=0) as file:
            read_ahead(file)
            yield partial(_fill_at, file, self.offset)


@dataclass(frozen=True)
class ChunkBytes:
    """One compressed HDF5 chunk, inflated as a stream however large it is."""

    path: Path
    offset: int
    stored: int
    codec: str
    """As pyarrow names it; its `gzip` also reads the zlib streams of HDF5's deflate filter."""
    size: int
    planes: int = 1
    """HDF5's shuffle filter stores every value's first byte, then every second byte, and so on."""

    @contextmanager
    def open(self) -> Iterator[Fill]:
        with ExitStack() as stack:
            file = stack.enter_context(pa.OSFile(os.fsencode(self.path)))
            streams = [file.get_stream(self.offset, self.stored) for _ in range(self.planes)]
            if self.codec:
                streams = [stack.enter_context(pa.CompressedInputStream(stream, self.codec)) for stream in streams]
            planes = [_Forwards(stream, self.size) for stream in streams]
            yield planes[0].fill if self.planes == 1 else partial(self._unshuffle, planes)

    def _unshuffle(self, planes: list["_Forwards"], offset: int, buffer: NDArray[np.uint8]) -> None:
        plane = np.empty(len(buffer) // self.planes, np.uint8)
        for byte, stream in enumerate(planes):
            stream.fill((byte * self.size + offset) // self.planes, plane)
            buffer[byte :: self.planes] = plane


@dataclass(frozen=True)
class MemberBytes:
    """A member of a zip archive, from an offset on."""

    path: Path
    member: zipfile.ZipInfo
    offset: int

    @contextmanager
    def open(self) -> Iterator[Fill]:
        with ExitStack() as stack:
            try:
                archive = stack.enter_context(zipfile.ZipFile(self.path))
                stream = stack.enter_context(archive.open(self.member))
            except zipfile.BadZipFile as error:
                raise CutOffError(f"the archive is damaged ({error})") from error
            member = _Forwards(cast(Stream, stream), self.member.file_size)
            yield lambda offset, buffer: member.fill(self.offset + offset, buffer)


ByteSource = FileBytes | ChunkBytes | MemberBytes


@dataclass(frozen=True)
class Flat:
    """Storage for an array whose values follow one another."""

    source: ByteSource
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran: bool = False

    @contextmanager
    def open(self, axis: int) -> Iterator[Slicer]:
        with ExitStack() as stack:
            fill = stack.enter_context(self.source.open())
            if self._stretches(axis) > 1 and not isinstance(self.source, FileBytes):
                fill = partial(_fill_at, stack.enter_context(_unpacked(fill, self.shape, self.dtype.itemsize)), 0)
            yield partial(self._slice, fill, axis)

    def mapped(self) -> NDArray[Any]:
        """For reading in any order."""
        whole = partial(np.memmap, dtype=self.dtype, mode="r", shape=self.shape, order="F" if self.fortran else "C")
        if isinstance(self.source, FileBytes):
            return whole(self.source.path, offset=self.source.offset)
        with self.source.open() as fill, _unpacked(fill, self.shape, self.dtype.itemsize) as copy:
            return whole(copy)

    def entries_at_once(self, axis: int) -> int:
        return entries_within(self.shape, self.dtype, axis, GATHER_BYTES if self._stretches(axis) > 1 else BLOCK_BYTES)

    def _stretches(self, axis: int) -> int:
        """In how many separate stretches of bytes a slice along this axis lies."""
        return math.prod(self.shape[axis + 1 :] if self.fortran else self.shape[:axis])

    def _slice(self, fill: Fill, axis: int, start: int, stop: int) -> NDArray[Any]:
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        raw = np.empty(math.prod(shape) * self.dtype.itemsize, np.uint8)
        for index, stretch in enumerate(raw.reshape(self._stretches(axis), -1)):
            entry_bytes = len(stretch) // (stop - start)
            fill((index * self.shape[axis] + start) * entry_bytes, stretch)
        return raw.view(self.dtype).reshape(shape, order="F" if self.fortran else "C")


class _Forwards:
    """A compressed stream, which can be read only from front to back."""

    def __init__(self, stream: Stream, size: int) -> None:
        self.stream, self.size, self.position = stream, size, 0

    def fill(self, offset: int, buffer: NDArray[np.uint8]) -> None:
        if offset < self.position:
            raise StreamError("the compressed array cannot be read again after damage beside it")
        try:
            while self.position < offset:
                self._take(np.empty(min(BLOCK_BYTES, offset - self.position), np.uint8))
            self._take(buffer)
            # Reading past the end makes the codec test its checksum.
            if self.position == self.size and self.stream.read(1):
                raise CutOffError("it is longer than its array")
        except (CutOffError, OSError, EOFError, zlib.error, zipfile.BadZipFile, pa.ArrowException) as error:
            raise StreamError(f"the data is damaged, here or in earlier rows ({error})") from error

    def _take(self, buffer: NDArray[np.uint8]) -> None:
        _read_fully(self.stream, buffer)
        self.position += len(buffer)


def _read_fully(stream: Stream, buffer: NDArray[np.uint8]) -> None:
    rest = buffer.data
    while rest:
        count = stream.readinto(rest)
        if not count:
            raise CutOffError("the data ends early; the file is truncated")
        rest = rest[count:]


def _fill_at(file: Stream, base: int, offset: int, buffer: NDArray[np.uint8]) -> None:
    try:
        file.seek(base + offset)
        _read_fully(file, buffer)
    except OSError as error:
        raise ReadError(str(error)) from error
    if len(buffer) >= BLOCK_BYTES // 2:
        # The previous read is included, since only whole runs of pages are dropped.
        done_reading(file, base + max(0, offset - len(buffer)), 2 * len(buffer))


@contextmanager
def _unpacked(fill: Fill, shape: tuple[int, ...], item_bytes: int) -> Iterator[Stream]:
    """A copy that can be read in any order. Without it, every slice would inflate the whole stream."""
    size, step = math.prod(shape) * item_bytes, max(1, BLOCK_BYTES // item_bytes) * item_bytes
    with tempfile.TemporaryFile() as copy:
        for offset in range(0, size, step):
            buffer = np.empty(min(step, size - offset), np.uint8)
            fill(offset, buffer)
            try:
                copy.write(buffer.data)
            except OSError as error:
                raise PatchmillError(
                    f"unpacking an array needs {size / 1e9:.1f} GB ({error}); set TMPDIR to a folder with more room"
                ) from error
        yield copy

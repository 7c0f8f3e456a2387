"""The bytes of a file, and the size and checksum by which they are known."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


def map_file(path: Path) -> Bytes:
    """A file's bytes, mapped read-only. Unlike `mmap`, Arrow keeps no descriptor open, so shards may be many."""
    with pa.memory_map(os.fsencode(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8)


def checksum(data: Any) -> int:
    hasher = xxhash.xxh3_64()
    hasher.update(data)  # `update` lets other threads run
    return hasher.intdigest()


@dataclass(frozen=True)
class FileEntry:
    size: int
    xxh3: str

    @classmethod
    def of(cls, data: Bytes | bytes) -> Self:
        return cls(len(data), f"{checksum(data):016x}")

    def matches(self, file: BinaryIO) -> bool:
        """Whether an open file, which stands at its start, has this size and checksum."""
        hasher = xxhash.xxh3_64()
        while piece := file.read(2**20):
            hasher.update(piece)
        return (file.tell(), hasher.hexdigest()) == (self.size, self.xxh3)

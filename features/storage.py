"""What feature files and match files share: HDF5 that notices damage, and a record of what made it."""

import json
import os
import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import psutil
import xxhash
from numpy.typing import ArrayLike

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.hdf5_writing import Apply, writing_hdf5
from patchmill.ingest.base.outputs import Output

Record = dict[str, Any]

VERSION = 2
"""Version 1 has no record and no checksums, like other programs' files."""
RECORD = "patchmill"
INDEX_BYTES = 2**29
"""The memory that listing a file may take: enough for millions of arrays."""

_limiting = threading.Lock()


@contextmanager
def writing(output: Output, record: Record) -> Iterator[Apply]:
    """The format of HDF5 1.10 has a checksum on every header and index, but none on strings of variable length."""
    text = np.bytes_(json.dumps({"version": VERSION, **record}))
    with output.partial() as partial, writing_hdf5(partial, libver=("v110", "v110")) as apply:
        apply(lambda file: file.attrs.create(RECORD, text))
        yield apply


def store(group: h5py.Group, level: int, **arrays: ArrayLike) -> None:
    """Deflate has a checksum even at level 0, where it only copies. HDF5's own, Fletcher's, passes a block of zeros.

    Any program that reads the file checks it, and any that edits the file renews it.
    """
    for key, values in arrays.items():
        packing = {"compression": "gzip", "compression_opts": level, "chunks": np.shape(values)}
        group.create_dataset(key, data=values, **(packing if np.size(values) else {}))


@contextmanager
def noticing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError, MemoryError) as error:
        raise PatchmillError(
            f"{path} is damaged, or is not a whole HDF5 file ({str(error)[:150]}); copy it again, or make it again"
        ) from error


def record_of(file: h5py.File) -> Record:
    record: Record = json.loads(file.attrs.get(RECORD, '{"version": 1}'))
    return record


def keys_of(file: h5py.File) -> list[str]:
    """The path of each array, and of each group that holds nothing."""
    links: list[bytes] = []
    with _memory_limited():
        file.id.links.visit(links.append)
    keys = [link.decode() for link in links]
    groups = {key.rpartition("/")[0] for key in keys}
    return [key for key in keys if key not in groups]


@contextmanager
def _memory_limited() -> Iterator[None]:
    """Without checksums, one wrong byte can close a list in HDF5's index into a ring, which it then copies for ever."""
    with _limiting:
        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        limit = psutil.Process().memory_info().vms + INDEX_BYTES
        with suppress(ValueError, OSError):  # macOS has no such limit
            resource.setrlimit(
                resource.RLIMIT_AS, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard)
            )
        try:
            yield
        finally:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def source_mark(source: Path, out: Path) -> str:
    """Tells one input from another, but not where it lies. It stays the same if both files move together."""
    return xxhash.xxh3_64_hexdigest(os.fsencode(os.path.relpath(source.resolve(), out.resolve().parent)))

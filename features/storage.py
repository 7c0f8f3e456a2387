"""What feature files and match files share: HDF5 that notices damage, and a record of what made it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash
from numpy.typing import ArrayLike

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.hdf5_writing import Apply, writing_hdf5
from patchmill.ingest.base.outputs import Output

Record = dict[str, Any]

VERSION = 2
"""Version 1 has no record and no checksums, like other programs' files."""
RECORD = "patchmill"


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
    except (OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError) as error:
        raise PatchmillError(
            f"{path} is damaged, or is not a whole HDF5 file ({str(error)[:150]}); copy it again, or make it again"
        ) from error


def record_of(file: h5py.File) -> Record:
    record: Record = json.loads(file.attrs.get(RECORD, '{"version": 1}'))
    return record


def keys_of(file: h5py.File) -> list[str]:
    """The path of each array, and of each group that holds nothing."""
    links: list[bytes] = []
    file.id.links.visit(links.append)
    keys = [link.decode() for link in links]
    groups = {key.rpartition("/")[0] for key in keys}
    return [key for key in keys if key not in groups]


def source_mark(source: Path, out: Path) -> str:
    """Tells one input from another, but not where it lies. It stays the same if both files move together."""
    return xxhash.xxh3_64_hexdigest(os.fsencode(os.path.relpath(source.resolve(), out.resolve().parent)))

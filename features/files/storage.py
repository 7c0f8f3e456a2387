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
Item = dict[str, Any]
"""A group's arrays by their names. An array's attribute is called `array@name`, and one of the group `@name`.
Text is bytes, and anything comes back as an array or one of NumPy's scalars.
"""

VERSION = 2
"""Version 1 has no record and no checksums, like other programs' files."""
RECORD = "patchmill"
INDEX_BYTES = 2**29
"""The memory that listing a file may take: enough for millions of arrays."""
CACHE_BYTES = 2**18
"""For a file's headers and indexes, as they are stored. In memory, they take ten times as much or more."""
DAMAGE = OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError, MemoryError
"""What h5py raises on a damaged file."""

_limiting = threading.Lock()


@contextmanager
def writing(output: Output, record: Record) -> Iterator[Apply]:
    """The format of HDF5 1.10 has a checksum on every header and index, but none on strings of variable length."""
    text = np.bytes_(json.dumps({"version": VERSION, **record}))
    with output.partial() as partial, writing_hdf5(partial, libver=("v110", "v110")) as apply:
        apply(_limit_cache)
        apply(lambda file: file.attrs.create(RECORD, text))
        yield apply


def open_hdf5(path: Path) -> h5py.File:
    file = h5py.File(path, locking=False)
    if RECORD in file.attrs:  # in the older format of other files, one entry lists all of a group's names
        _limit_cache(file)
    return file


def open_input(path: Path, holding: str, command: str) -> tuple[h5py.File, Record, list[str]]:
    """With its record and its keys. It should be `holding` what `command` writes."""
    if path.is_dir():
        raise PatchmillError(f"{path} is a folder, not a file of {holding}; `patchmill {command}` makes one")
    path.open("rb").close()  # names a missing or forbidden file more plainly than HDF5 would
    with noticing_damage(path):
        file = open_hdf5(path)
        record = record_of(file)
        if record["version"] > VERSION:
            raise PatchmillError(f"{path} was written by a newer Patchmill; upgrade this one")
        return file, record, keys_of(file)


def _limit_cache(file: h5py.File) -> None:
    """By itself it grows with the number of groups, to hundreds of megabytes."""
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = CACHE_BYTES
    file.id.set_mdc_config(config)


def digest(*parts: object) -> str:
    """Of anything that JSON can hold, and of any arrays in it."""

    def described(values: Any) -> object:
        values = np.asarray(values)
        return values.dtype.str, values.shape, xxhash.xxh3_128_hexdigest(values.tobytes())

    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=described).encode())


def write_item(file: h5py.File, name: str, item: Item, level: int) -> None:
    group, entries = file.create_group(name), sorted(item.items())
    store(group, level, **{key: values for key, values in entries if "@" not in key})
    for key, value in entries:
        array, is_attribute, attribute = key.partition("@")
        if is_attribute:
            (group[array] if array else group).attrs[attribute] = value


def read_item(group: h5py.Group) -> Item:
    item = {f"@{key}": value for key, value in group.attrs.items()}
    for name in group:
        array = group[name]
        item[name] = array[()]
        item |= {f"{name}@{key}": value for key, value in array.attrs.items()}
    return item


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
    except DAMAGE as error:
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

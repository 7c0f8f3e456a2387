"""Work that outlives its process, so that a command that is run again does only what is missing.

An item is a photo's features or a pair's matches, and its key is a digest of everything that decides it. HDF5 cannot be
added to safely, so finished items go to a journal beside the output, and the output is written whole at the end.
"""

import io
import os
import struct
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import h5py
import numpy as np
import xxhash

from patchmill.features.files.storage import (
    DAMAGE,
    VERSION,
    Item,
    Record,
    digest,
    open_hdf5,
    read_item,
    record_of,
    write_item,
    writing,
)
from patchmill.ingest.base.durable import remove_abandoned, sole_writer
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.outputs import Output
from patchmill.ingest.base.progress import log

KEY, SEAL = "@patchmill_key", "@patchmill_seal"
"""The attributes of an item's group. The seal is a digest of all else in it, so it shows any edit."""
HEADER = struct.Struct("<16sQQ")
"""Before each item in the journal: its key, its length and its checksum."""
JOURNAL = "journal-1"
"""With the version of its format. One of another version is not read, and its work is done again."""


@contextmanager
def keeping(output: Output, command: str, level: int) -> Iterator["Work"]:
    """The journal goes if the block ends well. `level` is how hard to compress the arrays, from 0 to 9."""
    target = output.path.resolve() if output.path.is_symlink() else output.path
    name = target.name if len(target.name) < 60 else digest(target.name)  # a name has at most 255 bytes
    folder = target.with_name(f".{name}.work")
    with ExitStack() as stack:
        stack.callback(_remove_if_empty, folder)
        stack.enter_context(sole_writer(folder, f"`{command}`"))
        remove_abandoned(target.parent)
        journal = _Journal(stack.enter_context((folder / JOURNAL).open("a+b", buffering=0)), level)
        work = Work(output, journal, level)
        with suppress(*DAMAGE):  # what cannot be read is made again
            work.adopt(stack.enter_context(open_hdf5(target)))
        try:
            yield work
        except BaseException:
            if journal.places:
                log.info(f"the work so far is kept in {folder}, for when this is run again")
            else:
                (folder / JOURNAL).unlink()
            raise
        for path in folder.glob("journal-*"):
            path.unlink()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def sealed_item(group: h5py.Group) -> Item | None:
    """None if anyone has changed it, or it was written without a seal."""
    item = read_item(group)
    if KEY not in item or SEAL not in item:
        return None
    seal = item.pop(SEAL)
    return item if seal == _seal(item) else None


def _seal(item: Item) -> np.bytes_:
    return np.bytes_(digest({name: np.asarray(values) for name, values in item.items()}))


class Work:
    """The items in the journal and in the old output. Any thread may find and add them."""

    def __init__(self, output: Output, journal: "_Journal", level: int) -> None:
        self.old_keys: dict[str, str] = {}
        """The key of each group of the old output."""
        self._output, self._journal, self._level = output, journal, level
        self._old: h5py.File | None = None
        self._old_record: Record | None = None
        self._old_groups: dict[str, str] = {}

    def adopt(self, old: h5py.File) -> None:
        if (record := record_of(old))["version"] == VERSION:
            self.old_keys = dict(_keyed_groups(old))
            self._old, self._old_record = old, record
            self._old_groups = {key: group for group, key in self.old_keys.items()}

    def find(self, key: str) -> Item | None:
        """None if it is missing, damaged or edited."""
        item = self._journal.find(key)
        return self._old_item(self._old_groups.get(key), key) if item is None else item

    def finished(self, group: str, key: str) -> Item:
        """An item that was found or added before."""
        if (item := self.find(key)) is None:
            raise PatchmillError(f"the work on {group} was damaged while it was kept; run this again")
        return item

    def add(self, key: str, item: Item) -> None:
        """`key` comes from `digest`. An item that `write` is not given is only for a later `find`."""
        try:
            self._journal.append(key, item)
        except OSError as error:
            error.filename = str(self._output.path)
            raise

    def write(self, record: Record, keys: Mapping[str, str]) -> None:
        """Write the output, with a group for each of `keys`, in their order. Each was found or added."""
        if self._is_written(record, keys):
            return
        with writing(self._output, record) as apply:
            for group, key in keys.items():
                item = {**self.finished(group, key), KEY: np.bytes_(key)}
                apply(write_item, group, {**item, SEAL: _seal(item)}, self._level)

    def _is_written(self, record: Record, keys: Mapping[str, str]) -> bool:
        if self._old is None or self._journal.places or self.old_keys != keys:
            return False
        twins = (group for group, key in keys.items() if self._old_groups[key] != group)  # `find` has read the others
        is_whole = all(self._old_item(group, keys[group]) is not None for group in twins)
        return is_whole and digest(self._old_record) == digest({"version": VERSION, **record})

    def _old_item(self, group: str | None, key: str) -> Item | None:
        if self._old is not None and group is not None:
            with suppress(*DAMAGE):
                item = sealed_item(self._old[group])
                if item is not None and item.pop(KEY) == key.encode():
                    return item
        return None


def _keyed_groups(parent: h5py.Group) -> Iterator[tuple[str, str]]:
    """What another program has added has the empty key."""
    for child in map(parent.__getitem__, parent):
        if KEY[1:] in child.attrs or not isinstance(child, h5py.Group) or not len(child):
            yield child.name[1:], bytes(child.attrs.get(KEY[1:], b"")).decode()
        else:
            yield from _keyed_groups(child)


class _Journal:
    """Items one after another, each as an .npz file. A kill can cost only the one that was being written."""

    def __init__(self, file: io.FileIO, level: int) -> None:
        self.places: dict[str, int] = {}
        self._file, self._appending = file, threading.Lock()
        self._save: Callable[..., None] = np.savez_compressed if level else np.savez
        place, end = 0, file.seek(0, os.SEEK_END)
        while place + HEADER.size <= end:
            key, length, _ = self._header(place)
            if not 0 < length <= end - place - HEADER.size:
                break
            self.places[key.hex()] = place
            place += HEADER.size + length
        file.truncate(place)

    def append(self, key: str, item: Item) -> None:
        self._save(packed := io.BytesIO(), **item)
        data = packed.getvalue()
        rest = memoryview(HEADER.pack(bytes.fromhex(key), len(data), xxhash.xxh3_64_intdigest(data)) + data)
        with self._appending:
            place = self._file.seek(0, os.SEEK_END)
            while rest:
                rest = rest[self._file.write(rest) :]
            self.places[key] = place

    def find(self, key: str) -> Item | None:
        if (place := self.places.get(key)) is None:
            return None
        _, length, checksum = self._header(place)
        data = os.pread(self._file.fileno(), length, place + HEADER.size)
        return dict(np.load(io.BytesIO(data))) if xxhash.xxh3_64_intdigest(data) == checksum else None

    def _header(self, place: int) -> tuple[bytes, int, int]:
        return HEADER.unpack(os.pread(self._file.fileno(), HEADER.size, place))

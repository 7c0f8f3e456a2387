"""One pass over a WebDataset tar: its samples, where their members lie, and the values that may label them."""

import gzip
import json
import re
import tarfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

from patchmill.ingest.base.errors import DamagedSourceError, PatchmillError
from patchmill.ingest.base.text import printable
from patchmill.ingest.sources.folders import is_litter
from patchmill.ingest.sources.image_files import SIGNATURE_BYTES, has_image_suffix, image_format
from patchmill.ingest.sources.images.cells import NPY_SIGNATURE, load_npy
from patchmill.ingest.sources.images.decoding import UnreadableError
from patchmill.ingest.sources.labels.columns import hashable
from patchmill.ingest.sources.labels.unused import looks_held_back

PICKLES = ("pyd", "pkl", "pickle", "pth", "pt")
DAMAGE = (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile)

_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")
_MAX_KINDS = 1000
_MAX_VALUE_BYTES = 2**20

Members = dict[int, tuple[int, int, str]]
"""By sample: a member's offset, its size (-1 for a link), and its kind."""


@contextmanager
def unpacked(path: Path) -> Iterator[BufferedIOBase]:
    """The tar's own bytes. A compressed one can be sought forward cheaply, but not back."""
    with path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file


class TarIndex:
    """A member's kind is its name after the first dot, as in WebDataset: `png`, `mask.npy`, `json`."""

    def __init__(self, path: Path, wanted: Callable[[str], bool]) -> None:
        self.path, self._wanted = path, wanted
        self.samples: list[str] = []
        self.kinds: Counter[str] = Counter()
        self.pixels: defaultdict[str, Members] = defaultdict(dict)
        # Every key that a value could be asked for by, such as `cls` or `json/board`. Wanted ones have their values.
        self.fields: dict[str, dict[int, Hashable]] = {}
        self.unnamed: list[str] = []  # members with no dot in their names
        self._kinds_of_last: set[str] = set()
        name = "its start"
        try:
            with unpacked(path) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
                while (member := tar.next()) is not None:
                    vars(tar)["members"].clear()  # tarfile would keep every header
                    name = printable(member.name).removeprefix("./")
                    if not member.isdir() and not any(is_litter(step) and step != ".." for step in name.split("/")):
                        self._add(name, member, stream)
                _check_end(stream)
        except (*DAMAGE, ValueError, RecursionError, UnreadableError) as error:
            raise DamagedSourceError(
                f"{path} is cut short or damaged at or after {name} ({error}); copy or write it again"
            ) from error

    def _add(self, name: str, member: tarfile.TarInfo, stream: BufferedIOBase) -> None:
        if not (match := _NAME.fullmatch(name)):
            self.unnamed.append(name)
            return
        kind = match[2].lower()
        if self.samples[-1:] != [match[1]] or kind in self._kinds_of_last:
            self.samples.append(match[1])
            self._kinds_of_last.clear()
        self._kinds_of_last.add(kind)
        self.kinds[kind] += 1
        if len(self.kinds) > _MAX_KINDS:
            raise PatchmillError(
                f"{self.path} has over {_MAX_KINDS} kinds of member; write it with no dots in its keys"
            )
        sample, suffix = len(self.samples) - 1, kind.rpartition(".")[2]
        if suffix in PICKLES:
            return
        size = member.size if member.isreg() and not member.issparse() else -1
        named_as_pixels = kind in self.pixels or suffix == "npy" or has_image_suffix(f".{suffix}")
        is_value = suffix == "json" or (self._wanted(kind) and (suffix == "npy" or not named_as_pixels))
        data = stream.read(max(0, min(size, _MAX_VALUE_BYTES if is_value else SIGNATURE_BYTES)))
        if not is_value and (named_as_pixels or image_format(data) or data.startswith(NPY_SIGNATURE)):
            self.pixels[kind][sample] = member.offset_data, size, kind
        elif not is_value:
            self.fields.setdefault(kind, {})
        elif size > _MAX_VALUE_BYTES:
            raise ValueError(f"it exceeds {_MAX_VALUE_BYTES >> 20} MB, too much for a label")
        elif size >= 0:
            for key, value in _flattened(kind, _parsed(suffix, data)):
                if self._wanted(key) or len(self.fields) < _MAX_KINDS:
                    self.fields.setdefault(key, {})
                if key in self.fields and (self._wanted(key) or looks_held_back(value)):
                    self.fields[key][sample] = hashable(value)


def _parsed(suffix: str, data: bytes) -> object:
    if suffix == "json":
        return json.loads(data)
    if suffix == "npy":
        return load_npy(data).tolist()
    text = data.decode("utf-8-sig", "backslashreplace").strip()
    return int(text) if suffix != "txt" and _INTEGER.fullmatch(text) else text


def _flattened(key: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flattened(f"{key}/{name}", inner)
    else:
        yield key, value


def _check_end(stream: BufferedIOBase) -> None:
    """tarfile stops silently at a missing or damaged header. A whole tar goes on with zeros, and nothing else."""
    zeros = 0
    while chunk := stream.read(2**20):
        if chunk.count(0) < len(chunk):
            raise tarfile.ReadError("a header is damaged, or another tar is joined on")
        zeros += len(chunk)
    if zeros < tarfile.BLOCKSIZE:
        raise EOFError("its end-of-archive mark is missing")

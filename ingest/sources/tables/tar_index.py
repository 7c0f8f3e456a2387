"""One pass over a WebDataset tar: its samples, where their members lie, and the values that may label them."""

import gzip
import json
import re
import tarfile
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BufferedIOBase
from pathlib import Path

from patchmill.ingest.base.errors import DamagedSourceError, PatchmillError
from patchmill.ingest.base.limits import MAX_DECODED_BYTES
from patchmill.ingest.base.names import printable
from patchmill.ingest.sources.folders import is_litter
from patchmill.ingest.sources.image_files import SIGNATURE_BYTES, has_image_suffix, image_format
from patchmill.ingest.sources.images.cells import NPY_SIGNATURE, load_npy
from patchmill.ingest.sources.labels.columns import hashable
from patchmill.ingest.sources.labels.unused import looks_held_back

PICKLES = ("pyd", "pkl", "pickle", "pth", "pt")
DAMAGE = (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile)

_GZIP = b"\x1f\x8b"
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")
_MAX_KINDS = 1000
_MAX_VALUE_BYTES = 2**20

Values = tuple[tuple[str, Hashable], ...]


def is_tar(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(2**12)
    if head.startswith(_GZIP):
        try:
            head = zlib.decompressobj(wbits=31).decompress(head, tarfile.BLOCKSIZE)
        except zlib.error:
            return False
    return head[257:262] == b"ustar"


@contextmanager
def unpacked(path: Path) -> Iterator[BufferedIOBase]:
    """The tar's own bytes. A compressed one can be sought forward cheaply, but not back."""
    with path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file


@dataclass
class TarIndex:
    """A member's kind is its name after the first dot, as in WebDataset: `png`, `mask.npy`, `json`."""

    keys: list[str] = field(default_factory=list)
    values: list[Values] = field(default_factory=list)
    """For each sample, those of its values that were asked for."""
    kinds: Counter[str] = field(default_factory=Counter)
    pixels: defaultdict[str, "array[int]"] = field(default_factory=lambda: defaultdict(lambda: array("q")))
    """For each kind that holds images or arrays: sample, offset and size of every member. A link's size is -1."""
    fields: dict[str, None] = field(default_factory=dict)
    """Every key that a value could be asked for by: `cls`, `json/board`."""
    unnamed: list[str] = field(default_factory=list)
    """Members that belong to no sample, having no dot in their names."""


def index_tar(path: Path, wanted: Callable[[str], bool]) -> TarIndex:
    index = TarIndex()
    seen: set[str] = set()
    shared: dict[Values, Values] = {}  # the views of an identity have the same values, which are held once
    for stream, member in _members(path):
        name = printable(member.name).removeprefix("./")
        if member.isdir() or any(is_litter(step) and step != ".." for step in name.split("/")):
            continue
        if not (match := _NAME.fullmatch(name)):
            index.unnamed.append(name)
            continue
        key, kind = match[1], match[2].lower()
        if not index.keys or key != index.keys[-1] or kind in seen:
            index.keys.append(key)
            index.values.append(())
            seen.clear()
        seen.add(kind)
        index.kinds[kind] += 1
        if len(index.kinds) > _MAX_KINDS:
            raise PatchmillError(
                f"{path} has over {_MAX_KINDS} kinds of member, such as {name}. "
                "A sample's key ends at the first dot of a name; write the tar with no dots in its keys"
            )
        try:
            values = index.values[-1] + tuple(_take(index, stream, member, kind, wanted))
        except DAMAGE as error:
            raise _damaged(path, member.name, error) from error
        except (ValueError, RecursionError, PatchmillError) as error:
            raise DamagedSourceError(f"{path}: {name} cannot be read ({error}); write that sample again") from error
        index.values[-1] = shared.setdefault(values, values)
    return index


def _take(
    index: TarIndex, stream: BufferedIOBase, member: tarfile.TarInfo, kind: str, wanted: Callable[[str], bool]
) -> Iterator[tuple[str, Hashable]]:
    """Note a member in the index, and yield the wanted values in it."""
    suffix = kind.rpartition(".")[2]
    if suffix in PICKLES:
        return
    size = member.size if member.isreg() and not member.issparse() else -1
    named_as_pixels = kind in index.pixels or suffix == "npy" or has_image_suffix(f".{suffix}")
    is_value = suffix == "json" or (wanted(kind) and (suffix == "npy" or not named_as_pixels))
    data = _exactly(stream, max(0, min(size, _MAX_VALUE_BYTES if is_value else SIGNATURE_BYTES)))
    if not is_value and (named_as_pixels or image_format(data) or data.startswith(NPY_SIGNATURE)):
        index.pixels[kind].extend((len(index.keys) - 1, member.offset_data, size))
    elif not is_value:
        index.fields[kind] = None
    elif size > _MAX_VALUE_BYTES:
        raise ValueError(f"it exceeds {_MAX_VALUE_BYTES >> 20} MB, too much for a label")
    elif size >= 0:
        for key, value in _flattened(kind, _parsed(suffix, data)):
            asked = wanted(key)
            if asked or len(index.fields) < _MAX_KINDS:
                index.fields[key] = None
            if asked or looks_held_back(value):
                yield key, hashable(value)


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


def _exactly(stream: BufferedIOBase, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError("it ends inside a member")
    return data


def read_member(stream: BufferedIOBase, offset: int, size: int) -> bytes:
    """Raises ValueError for a member that is not to be read, and one of DAMAGE where the tar has changed."""
    if size < 0:
        raise ValueError("it is a link, not a file; write the tar with --dereference --hard-dereference")
    if size > MAX_DECODED_BYTES:
        raise ValueError(f"it exceeds {MAX_DECODED_BYTES >> 20} MB; store a patch a sample")
    stream.seek(offset)
    return _exactly(stream, size)


def _members(path: Path) -> Iterator[tuple[BufferedIOBase, tarfile.TarInfo]]:
    """Each member, with the stream standing at its first byte."""
    last = None
    with unpacked(path) as stream:
        try:
            with tarfile.open(fileobj=stream, mode="r:") as tar:
                while (member := tar.next()) is not None:
                    vars(tar)["members"].clear()  # tarfile would keep every header
                    last = member.name
                    yield stream, member
            _check_end(stream)
        except (*DAMAGE, ValueError) as error:
            raise _damaged(path, last, error) from error


def _check_end(stream: BufferedIOBase) -> None:
    """tarfile stops silently at a missing or damaged header. A whole tar goes on with zeros, and nothing else."""
    zeros = 0
    while chunk := stream.read(2**20):
        if chunk.count(0) < len(chunk):
            raise tarfile.ReadError("a header is damaged, or another tar is joined on")
        zeros += len(chunk)
    if zeros < tarfile.BLOCKSIZE:
        raise EOFError("its end-of-archive mark is missing")


def _damaged(path: Path, member: str | None, error: Exception) -> DamagedSourceError:
    where = "at its start" if member is None else f"at or after {printable(member)}"
    return DamagedSourceError(f"{path} is cut short or damaged {where} ({error}); copy or write it again")

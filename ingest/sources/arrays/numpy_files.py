"""NumPy's .npz archives, and .npy files with their labels, masks and confusers in files beside them."""

import io
import math
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, cast
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from numpy.lib import format as npy

from patchmill.ingest.base.errors import AmbiguousSourceError, DamagedSourceError, PatchmillError
from patchmill.ingest.base.limits import MAX_DECODED_BYTES, MAX_NESTING
from patchmill.ingest.base.text import some_of
from patchmill.ingest.sources.arrays.candidates import is_stack
from patchmill.ingest.sources.arrays.container import source_of
from patchmill.ingest.sources.arrays.flat import ByteSource, FileBytes, Flat, MemberBytes
from patchmill.ingest.sources.arrays.keys import Keys
from patchmill.ingest.sources.arrays.tree import Array, Group, Node, Unreadable, outline_of, split_fields
from patchmill.ingest.sources.folders import is_litter
from patchmill.ingest.sources.labels.values import NO_CONFUSERS
from patchmill.ingest.sources.source import ReadOptions, Source

_DEFLATE_RATIO = 1_100
_MAX_HEADER_BYTES = 2**16
_DAMAGE = (ValueError, TypeError, SyntaxError, EOFError, OSError, RuntimeError, BadZipFile, zlib.error, TokenError)

# What stands for "patches" in the name of a file, and what stands for each companion in the names beside it.
_PATCH_WORD = re.compile(r"(?<![a-z])(patches|patch|images|imgs|data|x)(?![a-z])", re.IGNORECASE)
_COMPANIONS = {
    "labels": ("labels", "label", "ids", "y", "Y"),
    "masks": ("masks", "mask"),
    "confusers": ("confusers", "confuser"),
    "confuser_masks": ("confuser_masks", "confusers_masks"),
}


def recognises(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(1024)
    if head.startswith(b"PK\x03\x04"):
        # The first member's name, since the directory at the end is the first thing that a truncated archive loses.
        return head[30 : 30 + int.from_bytes(head[26:28], "little")].endswith(b".npy")
    return head.startswith(npy.MAGIC_PREFIX)


def outline(path: Path) -> list[str]:
    return outline_of(_archive(path) if _is_archive(path) else _with_companions(path, ReadOptions()))


def open_source(path: Path, options: ReadOptions) -> Source:
    archive = _is_archive(path)
    keys = Keys(path, _archive(path) if archive else _with_companions(path, options), options)
    return source_of(keys, keys.picks(), "NumPy .npz" if archive else "NumPy .npy")


def _is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def _archive(path: Path) -> Group:
    root = Group(names=(), kind="archive")
    try:
        with ZipFile(path) as archive:
            for member in archive.infolist():
                names = tuple(member.filename.removesuffix(".npy").split("/"))
                if member.filename.endswith(".npy") and not any(map(is_litter, names)):
                    _insert(root, _member(path, archive, member, names))
    except _DAMAGE as error:
        raise DamagedSourceError(f"{path} is truncated or damaged ({error}); copy or save it again") from error
    return root


def _insert(root: Group, node: Node) -> None:
    """A member called `train/patches` lies in the group `train`."""
    group = root
    for depth, name in enumerate(node.names[:-1], 1):
        inner = group.members.setdefault(name, Group(names=node.names[:depth]))
        if not isinstance(inner, Group) or depth > MAX_NESTING:
            raise ValueError(f"{node.key} lies inside an array, or more than {MAX_NESTING} levels deep")
        group = inner
    if group.members.setdefault(node.name, node) is not node:
        raise ValueError(f"it has two members called {node.key}")


def _member(path: Path, archive: ZipFile, member: ZipInfo, names: tuple[str, ...]) -> Node:
    ratio = {ZIP_STORED: 1, ZIP_DEFLATED: _DEFLATE_RATIO}.get(member.compress_type)
    if ratio is None:
        return Unreadable(names=names, reason="it is not compressed with deflate, as np.savez_compressed does it")
    held = min(member.file_size, ratio * min(member.compress_size, path.stat().st_size))
    return _array(path, names, partial(archive.open, member), held, partial(MemberBytes, path, member))


def _file(path: Path, names: tuple[str, ...], alias: str) -> Node:
    node = _array(path, names, lambda: path.open("rb"), path.stat().st_size, partial(FileBytes, path))
    return replace(node, alias=alias)


def _array(
    path: Path, names: tuple[str, ...], opener: Callable[[], IO[bytes]], held: int, source: Callable[[int], ByteSource]
) -> Node:
    """The array in a stream of `held` bytes."""
    try:
        with opener() as stream:
            header = io.BytesIO(stream.read(_MAX_HEADER_BYTES))
        read_header = npy.read_array_header_1_0 if npy.read_magic(header) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(header)
    except _DAMAGE as error:
        return Unreadable(names=names, reason=f"it is damaged, or is not a NumPy array ({error})")
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject:
        reason = "it holds pickled Python objects, which are never loaded; convert it with np.stack or .astype(str)"
    elif min(shape, default=0) < 0 or not 0 < dtype.itemsize <= MAX_DECODED_BYTES:
        reason = f"it declares the shape {shape} and items of {dtype.itemsize:,} bytes"
    elif header.tell() + size > held:
        reason = f"it is truncated: its shape {shape} needs {size:,} bytes, and {held - header.tell():,} are there"
    else:
        storage = Flat(source(header.tell()), shape or (1,), dtype, fortran)
        return split_fields(Array(names=names, file=path, shape=shape, dtype=dtype, storage=storage))
    return Unreadable(names=names, reason=reason)


def _with_companions(path: Path, options: ReadOptions) -> Group:
    """A .npy file and those that go with it, each under the name of its role."""
    role = _role_of_file(path)
    own = _file(path, (role,), path.name)
    if isinstance(own, Unreadable):
        raise DamagedSourceError(f"{path} cannot be read: {own.reason}. Save it again")
    if isinstance(own, Group):  # an array of records, whose fields are the root's members
        return cast(Group, _file(path, (), ""))
    if isinstance(own, Array) and len(own.shape) < 3:
        return Group(names=(), members={"array": replace(own, names=("array",))})
    members: dict[str, Node] = {role: own}
    keyed = {"labels": options.labels_key, "confusers": [options.confusers_key] if options.confusers_key else []}
    for companion in _COMPANIONS if role == "patches" else ():
        if not keyed.get(companion) and (file := _companion(path, companion)):
            members[companion] = _file(file, (companion,), file.name)
    for index, key in enumerate(key for keys in keyed.values() for key in keys if key != NO_CONFUSERS):
        members[f"file {index}"] = _file(_keyed_file(path, key), (f"file {index}",), key)
    return Group(names=(), members=members)


def _role_of_file(path: Path) -> str:
    words = set(re.findall("[a-z]+", path.stem.lower()))
    if words & {"with", "without", "no", "and"}:  # as in patches_with_masks
        return "patches"
    return next((role for role in ("masks", "confusers") if words.intersection(_COMPANIONS[role])), "patches")


def _companion(path: Path, role: str) -> Path | None:
    files = [path.with_name(name + path.suffix) for name in _companion_names(path.stem, role)]
    # One file under two spellings, where the file system ignores case, is one candidate.
    named = list({file.stat().st_ino: file for file in reversed(files) if file.is_file()}.values())
    if len(named) > 1:
        raise AmbiguousSourceError(f"{path}: {some_of([f.name for f in named])} could each be its {role}; keep one")
    if named:
        return named[0]
    plain = path.with_name(role + path.suffix)
    return plain if plain.is_file() and _is_only_stack(path) else None


def _companion_names(stem: str, role: str) -> Iterator[str]:
    """`train_labels` for `train_patches` or `train`, `y_val` for `X_val`, `a_labels` and `labels_a` for `a`."""
    for word in _COMPANIONS[role]:
        if _PATCH_WORD.search(stem):
            yield _PATCH_WORD.sub(word, stem, count=1)
        yield from (f"{stem}_{word}", f"{stem}-{word}", f"{stem}.{word}", f"{word}_{stem}")


def _is_only_stack(path: Path) -> bool:
    """Whether a plain `labels.npy` in the folder can belong to no other file."""
    others = (file for file in path.parent.glob(f"*{path.suffix}") if file != path and not is_litter(file.name))
    return not any(_role_of_file(f) == "patches" and f.is_file() and is_stack(_file(f, (), "")) for f in others)


def _keyed_file(path: Path, key: str) -> Path:
    for file in (path.parent / key, path.parent / f"{key}.npy", Path(key)):
        if file.is_file():
            return file
    raise PatchmillError(f"{path} holds one array, so the key {key!r} must name a .npy file beside it")

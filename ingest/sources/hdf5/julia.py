"""Julia's wrappers as the arrays and strings that Julia shows. JLD2 stores their fields, which are something else."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.limits import MAX_DECODED_BYTES
from patchmill.ingest.sources.arrays.candidates import Pixels, array_role, is_stack, parsed
from patchmill.ingest.sources.arrays.tree import (
    Array,
    Group,
    Held,
    Node,
    ReadError,
    Slicer,
    Storage,
    entries_within,
    is_pixel_type,
    leaves,
)
from patchmill.ingest.sources.hdf5.headers import LAYOUT
from patchmill.ingest.sources.hdf5.objects import OpenFile
from patchmill.ingest.sources.hdf5.types import julia_name
from patchmill.ingest.sources.hdf5.values import Dataset, Index, Scalar, Value, View, fields_of, held, is_nothing
from patchmill.ingest.sources.tables.columns import PATCHES, is_named

_PLAIN = {"Core.NamedTuple", "Core.Tuple", "Tuple", "NTuple", "Core.Pair", "Base.Pair", "Base.UUID"}


def shown(file: OpenFile, value: Value) -> Value:
    """What a wrapper that we know stands for. Any other value is itself."""
    fields = fields_of(value)
    if not isinstance(value, Scalar) or not fields:
        return value
    name = "Base.BitArray" if fields == ("chunks", "len", "dims") else julia_name(value.value.dtype)
    if name not in _WRAPPERS:
        return value
    if "parent" in fields and is_nothing(file.member(value, "parent")):  # JLD2 gives an empty array no shape
        return Scalar(None)
    try:
        return _WRAPPERS[name](file, value)
    except _UnusualError as error:
        raise ReadError(_refusal(f"{name} {error}")) from None


def refusal(struct: Scalar, group: Group, in_vector: bool) -> str:
    """Why a struct's fields are not to be taken for patches or labels; empty where they may be.

    JLD2 does not record that a type is an array, so a struct has to show by its names that it is a record.
    """
    name = julia_name(struct.value.dtype)
    if name in _PLAIN or any(is_named(field, PATCHES) for field in group.members):
        return ""

    def single(node: Node) -> bool:
        return all(isinstance(leaf, Array) and len(leaf.shape) <= in_vector for leaf in leaves(node))

    wraps = not all(single(node) for field, node in group.members.items() if field in ("parent", "indices"))
    is_record = (
        not name
        or any(array_role(field) or parsed(field)[1] for field in group.members)
        or any(is_stack(leaf) and array_role(leaf.name) is Pixels.PATCHES for leaf in leaves(group))
        or (single(group) and (in_vector or name.startswith("Main.")))
    )
    remedy = "or if it is a plain struct, name its fields as the keys"
    return "" if is_record and not wraps else f"{_refusal(name or 'wrapper')}, {remedy}"


def _refusal(what: str) -> str:
    return f"it is a Julia {what}, whose values only Julia can work out; save collect(x) instead"


class _UnusualError(Exception):
    """A known wrapper in a form that is not read."""


def _parent(file: OpenFile, struct: Scalar) -> View:
    parent = file.member(struct, "parent")
    if not isinstance(parent, Dataset):
        raise _UnusualError(f"of a {julia_name(parent.value.dtype)}" if isinstance(parent, Scalar) else "of a group")
    return View.of(parent)


def _sub_array(file: OpenFile, struct: Scalar) -> Value:
    parent, given = _parent(file, struct), file.member(struct, "indices")
    indices = [_index(file, file.member(given, name)) for name in reversed(fields_of(given))]
    if len(indices) != (1 if parent.gathered else len(parent.kept)) or all(isinstance(i, int) for i in indices):
        raise _UnusualError("with other axes than its parent's")
    return parent.indexed(indices).dataset()


def _index(file: OpenFile, index: Value) -> Index:
    if is_nothing(index):
        return range(0)
    if isinstance(index, Scalar) and isinstance(index.value, np.integer):
        return int(index.value) - 1
    if isinstance(index, Dataset) and len(index.shape) == 1 and index.dtype.kind in "iu":
        return file.datasets.whole(index).astype(np.int64) - 1
    raise _UnusualError("with an index that is not a number, a range or a vector of integers")


def _permuted(file: OpenFile, struct: Scalar) -> Value:
    """The order is nowhere but in the type: PermutedDimsArray{T, N, order, inverse, Parent}."""
    parent, parameters = _parent(file, struct), file.types.parameters(struct.value.dtype)
    layout = file.raw.message(parameters[2], LAYOUT) if len(parameters) > 2 else b""
    order = np.frombuffer(layout[4:], "<i8")  # so small a value lies in the message itself
    return parent.transposed((len(parent.kept) - order[::-1]).tolist()).dataset()


def _transpose(file: OpenFile, struct: Scalar) -> Value:
    parent = _parent(file, struct)
    if not is_pixel_type(parent.base.dtype) or parent.gathered:  # Julia would transpose each element too
        raise _UnusualError("of something other than numbers")
    return parent.transposed(range(len(parent.kept))[::-1]).dataset()


def _slices(file: OpenFile, struct: Scalar) -> Value:
    """What `eachslice` returns. A colon takes no room, so `slicemap` has a field for each sliced axis only."""
    parent, sliced = _parent(file, struct), fields_of(file.member(struct, "slicemap"))
    if len(sliced) != 1:
        raise _UnusualError("along several axes")
    first = len(parent.kept) - int(sliced[0])
    order = sorted(range(len(parent.kept)), key=lambda axis: axis != first)
    return parent.transposed(order)._replace(gathered=True).dataset()


def _range(file: OpenFile, struct: Scalar) -> Value:
    """The ranges' fields differ, but a name means the same in each."""
    field = {name: _number(struct.value[name]) for name in fields_of(struct)}
    step = field.get("step", (field["stop"] - field["start"]) / field["lendiv"] if "lendiv" in field else 1)
    start = field["ref"] + (1 - field["offset"]) * step if "ref" in field else field.get("start", 1)
    length = field["len"] if "len" in field else (field["stop"] - start) // (step or 1) + 1
    if length > MAX_DECODED_BYTES // 8:
        raise _UnusualError(f"of {length:,} values")
    return held(start + step * np.arange(length))


def _number(value: Any) -> Any:
    if value.dtype.names == ("hi", "lo"):
        return sum(value.item())
    if value.dtype.kind not in "iuf":
        raise _UnusualError("of something other than numbers")
    return value.item()


def _substring(file: OpenFile, struct: Scalar) -> Value:
    string, offset, length = file.member(struct, "string")[0], struct.value["offset"], struct.value["ncodeunits"]
    if not isinstance(string, bytes):
        raise _UnusualError("of something other than a String")
    return struct._replace(value=string[offset : offset + length])


def _bits(file: OpenFile, struct: Scalar) -> Value:
    words, dims = file.member(struct, "chunks"), struct.value["dims"].item()
    if is_nothing(words):
        return words
    # A BitVector leaves `dims` uninitialised.
    shape = tuple(reversed(dims)) if len(dims) > 1 else (int(struct.value["len"]),)
    if not isinstance(words, Dataset) or min(shape) < 0 or math.prod(shape) > 64 * words.shape[0]:
        raise ReadError("its bits are damaged")
    storage = file.datasets.storage(words) or Held(file.datasets.whole(words))
    return Dataset(None, shape, np.dtype(bool), Bits(storage, shape))


_WRAPPERS: dict[str, Callable[[OpenFile, Scalar], Value]] = {
    "Base.SubArray": _sub_array,
    "Base.PermutedDimsArrays.PermutedDimsArray": _permuted,
    "LinearAlgebra.Transpose": _transpose,
    "LinearAlgebra.Adjoint": _transpose,
    "Base.Slices": _slices,
    "Base.Slice": lambda file, struct: file.member(struct, "indices"),
    **{f"Base.{name}": _range for name in ("OneTo", "UnitRange", "StepRange", "StepRangeLen", "LinRange")},
    "Base.SubString": _substring,
    "Base.BitArray": _bits,
}


@dataclass(frozen=True)
class Bits:
    """Storage for Julia's BitArray, which packs 64 flags into a word."""

    words: Storage
    shape: tuple[int, ...]

    @contextmanager
    def open(self, axis: int) -> Iterator[Slicer]:
        if axis:
            raise ReadError("a BitArray is read along its last Julia axis only; save it as an Array{Bool}")
        with self.words.open(0) as words:
            yield partial(self._unpack, words, {})

    def entries_at_once(self, axis: int) -> int:
        return entries_within(self.shape, np.dtype(bool), 0)

    def _unpack(self, words: Slicer, last: dict[int, NDArray[Any]], start: int, stop: int) -> NDArray[Any]:
        per_entry = int(np.prod(self.shape[1:]))
        low, high = start * per_entry, stop * per_entry
        first, end = low // 64, -(-high // 64)
        # Two slices may share a word, and a compressed stream cannot go back for it.
        pieces = [last[first]] if first in last else []
        if first + len(pieces) < end:
            pieces.append(words(first + len(pieces), end))
        packed = np.concatenate(pieces).astype("<u8")
        last.clear()
        last[end - 1] = packed[-1:]
        bits = np.unpackbits(packed.view(np.uint8), bitorder="little")[low - 64 * first : high - 64 * first]
        return bits.view(bool).reshape(stop - start, *self.shape[1:])

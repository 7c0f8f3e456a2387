"""HDF5's types as NumPy's, with what h5py leaves out: 128-bit integers, and the names that JLD2 gives to structs."""

import ctypes
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5o, h5t

from patchmill.ingest.sources.arrays.tree import is_wide, metadata, wide_integer
from patchmill.ingest.sources.hdf5.headers import ATTRIBUTE
from patchmill.ingest.sources.hdf5.heaps import Heaps


def dtype_of(kind: Any, fields: dict[str, np.dtype[Any]] | None = None) -> np.dtype[Any]:
    """A field that h5py cannot read becomes padding, so that the others can be read."""
    if kind.get_class() == h5t.INTEGER and kind.get_size() == 16 and kind.get_order() == h5t.ORDER_LE:
        return wide_integer(signed=kind.get_sign() == h5t.SGN_2)
    if kind.get_class() != h5t.COMPOUND:
        dtype: np.dtype[Any] = kind.dtype
        return dtype
    names = _members(kind)
    formats = [(fields or {}).get(name) or _field(kind.get_member_type(n)) for n, name in enumerate(names)]
    offsets = [kind.get_member_offset(n) for n in range(len(names))]
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": kind.get_size()})


def _members(compound: Any) -> list[str]:
    return [compound.get_member_name(n).decode() for n in range(compound.get_nmembers())]


def _field(kind: Any) -> np.dtype[Any]:
    try:
        return dtype_of(kind)
    except (TypeError, ValueError):
        return np.dtype((np.void, kind.get_size()))


def memory_type(dtype: np.dtype[Any]) -> Any:
    """What HDF5 is to convert values into, so that they fill an array of this dtype."""
    if is_wide(dtype):
        kind = (h5t.STD_I64LE if metadata(dtype)["signed"] else h5t.STD_U64LE).copy()
        kind.set_size(16)
        kind.set_precision(128)
        return kind
    if not dtype.fields:
        return h5t.py_create(dtype)
    kind = h5t.create(h5t.COMPOUND, dtype.itemsize)
    for name, (field, offset, *_) in dtype.fields.items():
        if not _is_padding(field):
            kind.insert(name.encode(), offset, memory_type(field))
    return kind


def _is_padding(dtype: np.dtype[Any]) -> bool:
    if dtype.names:
        return all(_is_padding(dtype[name]) for name in dtype.names)
    return dtype.kind == "V" and not dtype.shape and not is_wide(dtype)


def holds(dtype: np.dtype[Any], test: Callable[[np.dtype[Any]], object]) -> bool:
    """Whether a type, or any field inside it, passes the test."""
    return any(holds(dtype[name], test) for name in dtype.names) if dtype.names else bool(test(dtype))


def julia_name(dtype: np.dtype[Any]) -> str:
    """Such as `Base.SubArray`, or empty where the file does not say."""
    return str(metadata(dtype).get("julia", ""))


class Types:
    """JLD2 commits each struct's type to the group `_types`, and names it in an attribute."""

    def __init__(self, root: Any, heaps: Heaps) -> None:
        self.root, self.heaps = root, heaps
        self._known: dict[int, np.dtype[Any]] = {}

    def dtype(self, kind: Any) -> np.dtype[Any]:
        if kind.get_class() != h5t.COMPOUND or not kind.committed() or not h5a.exists(kind, b"julia_type"):
            return dtype_of(kind)
        address = h5o.get_info(kind).addr
        if address not in self._known:
            self.heaps.check_header(address, ATTRIBUTE)
            name = _attribute(kind, b"julia_type", np.dtype([("name", h5py.string_dtype())]))["name"].item()
            inline = {field: self.dtype(self._at(at)) for field, at in _field_types(kind) if at in self._links}
            self._known[address] = np.dtype(dtype_of(kind, inline), metadata={"julia": name.decode(), "at": address})
        return self._known[address]

    def parameters(self, dtype: np.dtype[Any]) -> list[int]:
        """The addresses of a type's parameters. h5py cannot read a list of references, but HDF5 can."""
        kind, listed = h5t.create(h5t.COMPOUND, 16), np.zeros((), [("length", np.uintp), ("pointer", np.uintp)])
        kind.insert(b"parameters", 0, h5t.vlen_create(h5t.STD_REF_OBJ))
        h5a.open(self._at(metadata(dtype)["at"]), b"julia_type").read(listed, kind)
        length, pointer = listed.item()
        return list((ctypes.c_uint64 * length).from_address(pointer))

    @cached_property
    def _links(self) -> dict[int, bytes]:
        types = h5o.open(self.root, b"_types")
        return {types.links.get_info(name).u: name for name in types}

    def _at(self, address: int) -> Any:
        return h5o.open(self.root, b"_types/" + self._links[address])


def _field_types(kind: Any) -> Iterable[tuple[str, int]]:
    """Where the types of a struct's fields lie. HDF5 itself forgets that a field's type has a name."""
    address = np.dtype(np.uint64)
    if h5a.exists(kind, b"field_types"):
        names = [name.decode() for name in _attribute(kind, b"field_names", h5py.string_dtype())]
        return zip(names, _attribute(kind, b"field_types", address, h5t.STD_REF_OBJ).tolist(), strict=True)
    if h5a.exists(kind, b"field_datatypes"):  # as JLD2 0.4 wrote them
        return zip(_members(kind), _attribute(kind, b"field_datatypes", address, h5t.STD_REF_OBJ).tolist(), strict=True)
    return ()


def _attribute(owner: Any, name: bytes, dtype: np.dtype[Any], memory: Any = None) -> Any:
    attribute = h5a.open(owner, name)
    values = np.zeros(attribute.shape, dtype)
    attribute.read(values, memory)
    return values

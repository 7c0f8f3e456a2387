"""Moving about an open HDF5 file, through links, references and fields, with h5py's low-level API."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5g, h5l, h5o, h5p, h5r, h5s, h5t

from patchmill.ingest.base.limits import MAX_NESTING
from patchmill.ingest.sources.arrays.tree import ReadError
from patchmill.ingest.sources.hdf5.chunks import single_chunk_at
from patchmill.ingest.sources.hdf5.datasets import Datasets
from patchmill.ingest.sources.hdf5.headers import RawFile, header_of
from patchmill.ingest.sources.hdf5.heaps import Heaps
from patchmill.ingest.sources.hdf5.types import Types
from patchmill.ingest.sources.hdf5.values import Dataset, OpenGroup, Scalar, Value, fields_of, is_nothing

# h5py maps HDF5's error codes onto all of these.
H5PY_ERRORS = (OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError)

_CELLS_AT_ONCE = 256


@contextmanager
def hdf5_errors() -> Iterator[None]:
    try:
        yield
    except H5PY_ERRORS as error:
        raise ReadError(f"HDF5 reports: {error}") from error


class OpenFile:
    def __init__(self, file: Any, raw: RawFile, shown: Callable[["OpenFile", Value], Value]) -> None:
        """`shown` turns a stored value into what the language that wrote it would show."""
        self.id, self.raw, self._shown = file.id, raw, shown
        self.heaps = Heaps(raw)
        self.root = self._group(h5g.open(file.id, b"/"))
        self.types = Types(self.root.id, self.heaps)
        self.datasets = Datasets(raw, self.heaps)
        # One hop lets a soft link work, but not one that goes on through an external link.
        self._one_hop = h5p.create(h5p.LINK_ACCESS)
        self._one_hop.set_nlinks(1)

    def member(self, parent: Value, name: str) -> Value:
        """A group's link, a struct's field, or a Dict's entry."""
        if isinstance(parent, OpenGroup):
            return self._linked(parent, name.encode(errors="surrogateescape"))
        fields = fields_of(parent)
        if isinstance(parent, Scalar) and name in fields:
            return self._resolved(Scalar(parent.value[name], parent.holder, parent.position, (*parent.fields, name)))
        if fields == ("kvvec",):
            for pair in self.elements(self.member(parent, "kvvec")):
                if self.member(pair, "first")[0] == name.encode(errors="surrogateescape"):
                    return self.member(pair, "second")
        if is_nothing(parent):
            return parent
        raise ReadError(f"an element has no field {name!r}")

    def elements(self, vector: Value, start: int = 0) -> Iterator[Value]:
        if is_nothing(vector):
            return
        if not isinstance(vector, Dataset) or len(vector.shape) != 1:
            raise ReadError("an element is not a vector like the others")
        for first in range(start, vector.shape[0], _CELLS_AT_ONCE):
            cells = self.datasets.read(vector, first, min(first + _CELLS_AT_ONCE, vector.shape[0]))
            positions = range(vector.shape[0]) if vector.view is None else vector.view.kept[0][1]
            for position, value in zip(map(int, positions[first:]), cells, strict=False):
                yield self._resolved(Scalar(value, vector.id, position))

    def _linked(self, group: OpenGroup, name: bytes) -> Value:
        link = group.id.links.get_info(name)
        if link.type not in (h5l.TYPE_HARD, h5l.TYPE_SOFT):
            raise ReadError("it is a link to another file, which is not followed; ingest that file")
        try:
            return self._resolved(self._value_of(h5o.open(group.id, name, lapl=self._one_hop)))
        except H5PY_ERRORS:
            if link.type == h5l.TYPE_HARD and (dataset := self._compressed(link.u)):
                return dataset
            raise

    def _resolved(self, value: Value) -> Value:
        """The value as it is shown, or what it refers to if it is a reference."""
        for _ in range(MAX_NESTING):
            value = self._shown(self, value)
            if not isinstance(value, Scalar) or not isinstance(value.value, h5py.Reference):
                return value
            if not value.value:
                return Scalar(None)
            scalar = value
            try:
                value = self._value_of(h5r.dereference(scalar.value, self.id))
            except H5PY_ERRORS:
                if dataset := self._compressed(_address_in(scalar)):
                    return dataset
                raise
        raise ReadError("its references run in a cycle")

    def _value_of(self, found: Any) -> Value:
        if isinstance(found, h5g.GroupID):
            return self._group(found)
        shape = found.shape if isinstance(found, h5d.DatasetID) else None
        if shape is None:
            return Scalar(None)
        dtype = self.types.dtype(found.get_type())
        return Dataset(found, shape, dtype) if shape else Scalar(self.datasets.scalar(found, dtype), found)

    def _group(self, found: Any) -> OpenGroup:
        self.heaps.check_names(header_of(found))
        return OpenGroup(found)

    def _compressed(self, address: int) -> Dataset | None:
        """An array that HDF5 refuses to open."""
        flat = single_chunk_at(self.raw, address)
        return None if flat is None else Dataset(None, flat.shape, flat.dtype, flat)


def _address_in(scalar: Scalar) -> int:
    """h5py hides where a reference points, so read the scalar again as a bare address."""
    kind = h5t.STD_REF_OBJ
    for name in reversed(scalar.fields):
        outer = h5t.create(h5t.COMPOUND, 8)
        outer.insert(name.encode(), 0, kind)
        kind = outer
    stored, address = scalar.holder.get_space(), np.zeros((), np.uint64)
    if stored.shape:
        stored.select_hyperslab((scalar.position,), (1,))
    scalar.holder.read(h5s.create(h5s.SCALAR), stored, address, kind)
    return int(address)

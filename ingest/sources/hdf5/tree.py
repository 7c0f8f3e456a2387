"""An HDF5 file as a tree, with Julia's structures unfolded.

Structs, NamedTuples, tuples and Dicts of a few names become groups. A vector of references becomes what its elements
are, with one more axis in front: a vector of matrices is an array of patches, and a vector of structs is a group of
columns. Any other Dict is the two columns `keys` and `values`.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import MAX_NESTING
from patchmill.ingest.base.text import natural_order
from patchmill.ingest.sources.arrays.axes import MAX_CHANNELS
from patchmill.ingest.sources.arrays.tree import (
    Array,
    Derived,
    Group,
    Held,
    Node,
    ReadError,
    Storage,
    Unreadable,
    split_fields,
)
from patchmill.ingest.sources.hdf5.deflated import sliced
from patchmill.ingest.sources.hdf5.julia import refusal
from patchmill.ingest.sources.hdf5.objects import OpenFile, hdf5_errors
from patchmill.ingest.sources.hdf5.routes import EACH, Gathered, Route, Starts, follow, length_of
from patchmill.ingest.sources.hdf5.types import holds, julia_name
from patchmill.ingest.sources.hdf5.values import Dataset, OpenGroup, Scalar, Value, fields_of, is_nothing

# A Dict with more text keys than this is taken for a map from labels, and not for named parts.
_MAX_NAMED_ENTRIES = 256
_SAMPLE = 16
# Where JLD2 keeps its types, and MATLAB what its cells and objects refer to.
_INTERNAL = ("_types", "#refs#", "#subsystem#")
# Containers that share their members unfold into a tree that is exponentially larger than the file.
_MAX_REVISITS = 2_000


def read_tree(file: OpenFile) -> Group:
    with hdf5_errors():
        return _Unfolding(file).group(file.root, _Place())


def _nullable(records: NDArray[Any]) -> NDArray[Any]:
    """A Julia union of a number with Missing or Nothing: a `mask` of 0 selects `t1`, and any other `t2`."""
    _, field = records.dtype.names or ()
    return np.ma.MaskedArray(records[field], (records["mask"] == 0) != (field == "t1"))


@dataclass(frozen=True)
class _Place:
    names: tuple[str, ...] = ()
    route: Route = ()
    ancestors: tuple[Hashable, ...] = ()

    @property
    def in_vector(self) -> bool:
        return EACH in self.route

    def down(self, name: str | None, *steps: str | int | None) -> "_Place":
        return _Place(self.names if name is None else (*self.names, name), (*self.route, *steps), self.ancestors)


class _Unfolding:
    def __init__(self, file: OpenFile) -> None:
        self.file, self.path = file, file.raw.path
        self.starts: Starts = {}
        self.seen: set[Hashable] = set()
        self.revisits = 0

    def group(self, group: OpenGroup, place: _Place) -> Group:
        names = [name.decode(errors="surrogateescape") for name in group.id]
        names = sorted((name for name in names if place.route or name not in _INTERNAL), key=natural_order)
        return self._named("group", group, names, self._enter(place, hash(group.id)))

    def _named(self, kind: str, parent: Value, names: list[str], place: _Place) -> Group:
        members = {name: self._node(place.down(name, name), partial(self.file.member, parent, name)) for name in names}
        return Group(names=place.names, kind=f"{kind} in each element" if place.in_vector else kind, members=members)

    def _node(self, place: _Place, find: Callable[[], Value] | None = None) -> Node:
        try:
            with hdf5_errors():
                value = find() if find and not place.in_vector else self._example(place.route)
                return self._unfold(value, place)
        except ReadError as error:
            return Unreadable(names=place.names, reason=str(error))

    def _example(self, route: Route) -> Value:
        """The first value along a route that shows what the others are like."""
        values = follow(self.file, route, self.starts)
        return next((value for value in values if not is_nothing(value)), Scalar(None))

    def _unfold(self, value: Value, place: _Place) -> Node:
        if isinstance(value, OpenGroup):
            return self.group(value, place)
        if isinstance(value, Dataset):
            if holds(value.dtype, lambda field: h5py.check_ref_dtype(field) is h5py.Reference):
                return self._vector(value, self._enter(place, hash(value.id)))
            return split_fields(self._elements(value, place) if place.in_vector else self._dataset(value, place))
        fields = fields_of(value)
        if not fields:
            return self._scalar(value, place)
        place = self._enter(place, (hash(value.holder), value.position, value.fields))
        if fields == ("kvvec",):
            return self._dict(value, place)
        group = self._named("struct", value, list(fields), place)
        if reason := refusal(value, group, place.in_vector):
            return replace(group, kind=julia_name(value.value.dtype) or group.kind, refusal=reason)
        return group

    def _enter(self, place: _Place, container: Hashable) -> _Place:
        if container in place.ancestors:
            raise ReadError("it contains itself (a cycle of references or links)")
        if len(place.ancestors) > MAX_NESTING:
            raise ReadError(f"it is nested more than {MAX_NESTING} levels deep, past the limit")
        if container in self.seen:
            self.revisits += 1
        self.seen.add(container)
        if self.revisits > _MAX_REVISITS:
            raise PatchmillError(
                f"{self.path}: its groups or structs refer to each other over and over, at "
                f"{'/'.join(place.names)}; save the patches and labels as plain arrays"
            )
        return replace(place, ancestors=(*place.ancestors, container))

    def _vector(self, vector: Dataset, place: _Place) -> Node:
        if len(vector.shape) > 1:
            raise ReadError("it is a matrix of references; save it as a vector")
        self.file.datasets.storage(vector)  # refuses a vector that was never written
        if not place.in_vector and vector.shape[0] <= _SAMPLE and self._is_mixed(vector):
            members = {str(i + 1): self._node(place.down(str(i + 1), i)) for i in range(vector.shape[0])}
            return Group(names=place.names, kind="vector", members=members)
        self._measure(place.route)
        return self._node(place.down(None, EACH))

    def _is_mixed(self, vector: Dataset) -> bool:
        """Whether a vector holds different things, as `Any[patches, labels]` does."""
        try:
            with hdf5_errors():
                values = [value for value in self.file.elements(vector) if not is_nothing(value)]
        except ReadError:
            return False  # the damaged element is reported with its row when it is read
        return len({len(value.shape) if isinstance(value, Dataset) else 0 for value in values}) > 1

    def _dict(self, struct: Scalar, place: _Place) -> Group:
        pairs = self.file.member(struct, "kvvec")
        sample = islice(self.file.elements(pairs), _MAX_NAMED_ENTRIES + 1)
        keys = [self.file.member(pair, "first")[0] for pair in sample]
        names = [key.decode(errors="surrogateescape") for key in keys if isinstance(key, bytes)]
        if len(names) == len(keys) <= _MAX_NAMED_ENTRIES and place.in_vector:
            return self._named("Dict", struct, names, place)
        if len(names) == len(keys) <= _MAX_NAMED_ENTRIES:
            members = {name: self._node(place.down(name, "kvvec", i, "second")) for i, name in enumerate(names)}
            return Group(names=place.names, kind="Dict", members=members)
        self._measure((*place.route, "kvvec"))
        members = {
            "keys": self._node(place.down("keys", "kvvec", EACH, "first")),
            "values": self._node(place.down("values", "kvvec", EACH, "second")),
        }
        return Group(names=place.names, kind="Dict", members=members)

    def _dataset(self, dataset: Dataset, place: _Place) -> Array:
        shape, dtype = dataset.shape, dataset.dtype
        storage: Storage = self.file.datasets.storage(dataset) or sliced(self.file.raw, place.route, dataset)
        if len(shape) == 1 and dtype.names in (("mask", "t1"), ("mask", "t2")):
            storage, dtype = Derived(storage, _nullable), dtype[1]
        array = self._array(place, shape + dtype.shape, dtype.base, storage)
        return replace(array, gathered=True) if dataset.view and dataset.view.gathered else array

    def _scalar(self, scalar: Scalar, place: _Place) -> Array:
        if scalar.value is None:
            return self._array(place, (0,), np.dtype("f4"), Held(np.empty(0)))
        value = np.asarray(scalar.value)
        if not place.in_vector:
            return self._array(place, value.shape, value.dtype, Held(np.atleast_1d(value)))
        if value.shape:
            raise ReadError("it is a field of a fixed-size array type, inside a vector of references")
        return self._stacked(place, (), value.dtype)

    def _elements(self, example: Dataset, place: _Place) -> Array:
        """The arrays in a vector's elements. Each is one patch or label, or else a run of them of any length."""
        if not self._are_runs(example.shape, place.route):
            return self._stacked(place, example.shape, example.dtype)
        starts = self._measure(place.route)
        shape = (int(starts[-1]), *example.shape[1:])
        storage = Gathered(self.path, place.route, self.starts, shape, example.dtype, joined=True)
        return replace(self._array(place, shape, example.dtype, storage), gathered=True, runs=np.diff(starts))

    def _are_runs(self, shape: tuple[int, ...], route: Route) -> bool:
        if len(shape) == 2:
            return False
        lengths = {length_of(value) for value in islice(follow(self.file, route, self.starts), 16 * _SAMPLE)}
        return len(lengths) > 1 or (len(shape) > 2 and min(shape[0], shape[-1]) > MAX_CHANNELS)

    def _stacked(self, place: _Place, element: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        vectors = place.route[: max(index for index, step in enumerate(place.route) if step is EACH)]
        starts = self.starts[vectors]
        shape = (int(starts[-1]), *element)
        array = self._array(place, shape, dtype, Gathered(self.path, place.route, self.starts, shape, dtype))
        return replace(array, gathered=True, runs=np.diff(starts) if EACH in vectors else None)

    def _array(self, place: _Place, shape: tuple[int, ...], dtype: np.dtype[Any], storage: Storage) -> Array:
        return Array(names=place.names, file=self.path, shape=shape, dtype=dtype, storage=storage)

    def _measure(self, route: Route) -> NDArray[np.int64]:
        """Notes the lengths of the vectors on a route, so that reading can begin at any of their elements."""
        lengths = [length_of(vector) for vector in follow(self.file, route, self.starts)]
        self.starts[route] = np.cumsum([0, *lengths], dtype=np.int64)
        return self.starts[route]

"""What an HDF5 file's links, references and fields lead to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.sources.arrays.tree import Held, ReadError, Storage

Index = int | range | NDArray[np.int64]
"""Positions along an axis, from 0. An int takes one and drops the axis."""


class OpenGroup(NamedTuple):
    """An HDF5 group."""

    id: Any


class Dataset(NamedTuple):
    """An array of one axis or more. Where HDF5 cannot open it, there is a `storage` instead of an `id`."""

    id: Any
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    storage: Storage | None = None
    view: "View | None" = None
    """Set where the values are a choice among another array's, whose `id` this is."""


class Scalar(NamedTuple):
    """One number, string or struct, or None for Julia's `nothing` and `missing`, with the place it was read from."""

    value: Any
    holder: Any = None
    position: int = 0
    fields: tuple[str, ...] = ()


Value = OpenGroup | Dataset | Scalar


class View(NamedTuple):
    """Some of an array's entries, with its axes in any order. A view of a view is one view of the same base."""

    base: Dataset
    indices: tuple[tuple[int, Index], ...]
    """Each axis of the base with its positions, in the view's order."""
    gathered: bool = False
    """It stands for a vector of its slices along the first axis."""

    @classmethod
    def of(cls, array: Dataset) -> "View":
        return array.view or cls(array, tuple(enumerate(map(range, array.shape))))

    @property
    def kept(self) -> list[tuple[int, range | NDArray[np.int64]]]:
        return [(axis, index) for axis, index in self.indices if not isinstance(index, int)]

    @property
    def dropped(self) -> list[tuple[int, int]]:
        return [(axis, index) for axis, index in self.indices if isinstance(index, int)]

    def dataset(self) -> Dataset:
        return Dataset(self.base.id, tuple(len(index) for _, index in self.kept), self.base.dtype, view=self)

    def indexed(self, indices: Sequence[Index]) -> "View":
        """An index for each of the first axes."""
        picked = [(axis, _within(outer, inner)) for (axis, outer), inner in zip(self.kept, indices, strict=False)]
        return self._replace(indices=(*picked, *self.kept[len(picked) :], *self.dropped))

    def transposed(self, order: Sequence[int]) -> "View":
        if self.gathered or sorted(order) != list(range(len(self.kept))):
            raise ReadError("its axes are not those of its parent")
        return self._replace(indices=(*(self.kept[axis] for axis in order), *self.dropped))

    def take(self, base: NDArray[Any], axis: int, start: int, stop: int) -> NDArray[Any]:
        """Entries along one of the view's axes. No more of the base is copied than holds them."""
        kept = [np.asarray(index[start:stop] if n == axis else index) for n, (_, index) in enumerate(self.kept)]
        box: list[slice | int] = [slice(index.min(), index.max() + 1) for index in kept]
        box += [index for _, index in self.dropped]
        values = base.transpose([axis for axis, _ in (*self.kept, *self.dropped)])[tuple(box)]
        for n in sorted(range(len(kept)), key=lambda n: n != axis):
            if (np.diff(kept[n]) != 1).any():
                values = values.swapaxes(0, n)[kept[n] - kept[n].min()].swapaxes(0, n)
        return np.array(values)


def _within(outer: range | NDArray[np.int64], inner: Index) -> Index:
    positions = np.asarray(inner, np.int64)
    if positions.size and not 0 <= positions.min() <= positions.max() < len(outer):
        raise ReadError("its indices lie outside its parent")
    found = outer.start + outer.step * positions if isinstance(outer, range) else outer[positions]
    return found if positions.ndim else int(found)


def held(values: NDArray[Any]) -> Dataset:
    return Dataset(None, values.shape, values.dtype, Held(values))


def fields_of(value: Value) -> tuple[str, ...]:
    return (value.value.dtype.names or ()) if isinstance(value, Scalar) and isinstance(value.value, np.void) else ()


def is_nothing(value: Value) -> bool:
    return isinstance(value, Scalar) and value.value is None

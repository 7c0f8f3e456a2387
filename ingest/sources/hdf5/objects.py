"""Moving about an open HDF5 file, through links, references and fields, with h5py's low-level API."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np
from h5py import h5d, h5g, h5l, h5o, h5p, h5r, h5s, h5t, h5z
from numpy.typing import NDArray

from patchmill.ingest.base.limits import MAX_DECODED_BYTES, MAX_NESTING
from patchmill.ingest.sources.arrays.flat import FileBytes, Flat
from patchmill.ingest.sources.arrays.tree import CutOffError, ReadError, Slicer, Storage
from patchmill.ingest.sources.hdf5 import chunks, julia, matlab
from patchmill.ingest.sources.hdf5.heaps import Heaps
from patchmill.ingest.sources.hdf5.types import Types, memory_type
from patchmill.ingest.sources.hdf5.values import Dataset, OpenGroup, Scalar, Value, View, fields_of, is_nothing

# h5py maps HDF5's error codes onto all of these.
H5PY_ERRORS = (OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError)

_CELLS_AT_ONCE = 256
_SMALL_STRUCT_BYTES = 2**16
_PARENTS_KEPT = 8


@contextmanager
def hdf5_errors() -> Iterator[None]:
    try:
        yield
    except H5PY_ERRORS as error:
        raise ReadError(f"HDF5 reports: {error}") from error


@contextmanager
def opened(path: Path) -> Iterator["OpenFile"]:
    with ExitStack() as stack:
        try:
            file = OpenFile(path, stack.enter_context(_open_unlocked(path)), stack.enter_context(path.open("rb")))
        except H5PY_ERRORS as error:
            raise CutOffError(f"it is truncated or damaged (HDF5 reports: {error})") from error
        yield file


def _open_unlocked(path: Path) -> Any:
    try:
        return h5py.File(path, "r", locking=False)
    except OSError:
        # The caller's own program may have the file open already, and HDF5 wants the two openings to agree.
        with suppress(OSError):
            return h5py.File(path, "r")
        raise


def holds_references(dtype: np.dtype[Any]) -> bool:
    return _holds(dtype, lambda field: h5py.check_ref_dtype(field) is h5py.Reference)


def _holds(dtype: np.dtype[Any], test: Callable[[np.dtype[Any]], object]) -> bool:
    return any(_holds(dtype[name], test) for name in dtype.names) if dtype.names else bool(test(dtype))


class OpenFile:
    def __init__(self, path: Path, file: Any, raw: BinaryIO) -> None:
        self.path = path
        self.id = file.id
        self.base: int = file.userblock_size
        self.heaps = Heaps(raw, self.base)
        self.root = OpenGroup(h5g.open(file.id, b"/"))
        self.types = Types(self.root.id, self.heaps)
        raw.seek(0)
        self.is_matlab = raw.read(len(matlab.HEADER)) == matlab.HEADER
        self._parents: dict[object, NDArray[Any]] = {}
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
            cells = self.read(vector, first, min(first + _CELLS_AT_ONCE, vector.shape[0]))
            positions = range(vector.shape[0]) if vector.view is None else vector.view.kept[0][1]
            for position, value in zip(map(int, positions[first:]), cells, strict=False):
                yield self._resolved(Scalar(value, vector.id, position))

    def read(self, dataset: Dataset, start: int, stop: int) -> NDArray[Any]:
        """Entries along the first axis."""
        shape = (stop - start, *dataset.shape[1:])
        _check_size(shape, dataset.dtype)
        # A contiguous array, as nearly every element of a vector is, needs no closer look.
        plain = dataset.id is not None and (dataset.id.get_offset() or 0) > self.base
        storage = None if plain else self.storage(dataset)
        if storage is not None:
            with storage.open(0) as entries:
                return entries(start, stop)
        return self.slicer(dataset, 0)(start, stop)

    def slicer(self, dataset: Dataset, axis: int) -> Slicer:
        """For an array that has no `storage`."""
        if dataset.view is not None:
            return partial(self._viewed, dataset.view, axis)
        self.check_text(dataset.id, dataset.dtype)
        return partial(_read_slice, dataset, axis)

    def storage(self, dataset: Dataset) -> Storage | None:
        """The array's values, where we can read them without HDF5. Refuses arrays that are not really there."""
        if dataset.view is not None:
            self.storage(dataset.view.base)
            return None
        if dataset.id is None or 0 in dataset.shape:
            return dataset.storage
        settings = dataset.id.get_create_plist()
        if settings.get_layout() == h5d.VIRTUAL or settings.get_external_count():
            raise ReadError("its values lie in other files, which are not followed; ingest those files")
        if settings.get_layout() == h5d.CHUNKED:
            return self._single_chunk(dataset, settings)
        item_bytes = dataset.id.get_type().get_size()
        size = math.prod(dataset.shape) * min(item_bytes, dataset.dtype.itemsize)
        offset = dataset.id.get_offset() if settings.get_layout() == h5d.CONTIGUOUS else None
        if dataset.id.get_storage_size() < size or (offset or 0) + size > self.path.stat().st_size:
            raise ReadError(f"it declares {size:,} bytes, which were never written to the file")
        if offset is None or dataset.dtype.hasobject or item_bytes != dataset.dtype.itemsize or _padded(dataset):
            return None
        return Flat(FileBytes(self.path, offset), dataset.shape, dataset.dtype)

    def check_text(self, dataset: Any, dtype: np.dtype[Any]) -> None:
        """Refuses strings on which HDF5 would hang."""
        if not dtype.hasobject or not _holds(dtype, h5py.check_string_dtype):
            return
        offset, size = dataset.get_offset() or 0, dataset.get_storage_size()
        if offset <= self.base:
            address = self.base + h5o.get_info(dataset).addr
            self.heaps.check_struct(chunks.compact_value(self.heaps.file, address))
        elif not dtype.names:
            self.heaps.check_strings(offset, size)
        elif size <= _SMALL_STRUCT_BYTES:
            self.heaps.file.seek(offset)
            self.heaps.check_struct(self.heaps.file.read(size))

    def _viewed(self, view: View, axis: int, start: int, stop: int) -> NDArray[Any]:
        if start == stop:
            return np.empty(0, view.base.dtype)
        storage = self.storage(view.base)
        if isinstance(storage, Flat) and isinstance(storage.source, FileBytes):
            return view.take(storage.mapped(), axis, start, stop)  # mapped anew, so that memory does not grow
        # Each element of a vector may be a view of the same parent, which is unpacked once.
        if (key := storage or hash(view.base.id)) not in self._parents:
            if len(self._parents) == _PARENTS_KEPT:
                self._parents.clear()
            whole = storage.mapped() if isinstance(storage, Flat) else self.read(view.base, 0, view.base.shape[0])
            self._parents[key] = whole
        return view.take(self._parents[key], axis, start, stop)

    def _single_chunk(self, dataset: Dataset, settings: Any) -> Flat | None:
        chunk = settings.get_chunk()
        expected = math.prod(-(-side // part) for side, part in zip(dataset.shape, chunk, strict=True))
        if (written := dataset.id.get_num_chunks()) < expected:
            raise ReadError(f"only {written:,} of its {expected:,} chunks were ever written to the file")
        filters = chunks.filters_of(settings)
        if chunk == dataset.shape and chunks.can_stream(filters) and not dataset.dtype.hasobject:
            if flat := chunks.single_chunk_at(self.path, self.base, h5o.get_info(dataset.id).addr):
                return flat
            info = dataset.id.get_chunk_info(0)
            applied = [number for bit, number in enumerate(filters) if not info.filter_mask >> bit & 1]
            return chunks.streamed_chunk(self.path, info.byte_offset, info.size, applied, chunk, dataset.dtype)
        if not all(h5z.filter_avail(number) for number in filters):
            raise chunks.unknown_filter(filters)
        if filters:
            _check_size(chunk, dataset.dtype)
        return None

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
        """What a scalar refers to, if it is a reference."""
        for _ in range(MAX_NESTING):
            if not isinstance(value, Scalar) or not isinstance(value.value, h5py.Reference):
                return julia.shown(self, value)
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
            return matlab.shown(self, OpenGroup(found)) if self.is_matlab else OpenGroup(found)
        shape = found.shape if isinstance(found, h5d.DatasetID) else None
        if shape is None:
            return Scalar(None)
        dtype = self.types.dtype(found.get_type())
        if shape:
            dataset = Dataset(found, shape, dtype)
            return matlab.shown(self, dataset) if self.is_matlab else dataset
        _check_size((), dtype)
        if found.get_create_plist().get_external_count():
            raise ReadError("its value lies in another file, which is not followed")
        self.check_text(found, dtype)
        scalar = np.empty((), dtype)
        found.read(h5s.ALL, h5s.ALL, scalar, memory_type(dtype))
        return Scalar(scalar[()], found)

    def _compressed(self, address: int) -> Dataset | None:
        flat = chunks.single_chunk_at(self.path, self.base, address)
        return None if flat is None else Dataset(None, flat.shape, flat.dtype, flat)


def _read_slice(dataset: Dataset, axis: int, start: int, stop: int) -> NDArray[Any]:
    values = np.empty((*dataset.shape[:axis], stop - start, *dataset.shape[axis + 1 :]), dataset.dtype)
    shape = values.shape[: len(dataset.shape)]
    memory = stored = h5s.ALL
    if shape != dataset.shape:
        memory, stored = h5s.create_simple(shape), dataset.id.get_space()
        stored.select_hyperslab(tuple(start if index == axis else 0 for index in range(len(shape))), shape)
    dataset.id.read(memory, stored, values, memory_type(dataset.dtype))
    return values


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


def _padded(dataset: Dataset) -> bool:
    """Whether only HDF5 can tell the values from their padding: strings, and integers narrower than their bytes."""
    kind = dataset.id.get_type()
    narrow = kind.get_class() == h5t.INTEGER and kind.get_precision() != 8 * kind.get_size()
    return narrow or dataset.dtype.kind == "S" or dataset.dtype.subdtype is not None


def _check_size(shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if (size := math.prod(shape) * dtype.itemsize) > MAX_DECODED_BYTES:
        raise ReadError(
            f"one piece of it decodes to {size:,} bytes, past the limit of {MAX_DECODED_BYTES:,}; "
            "save it in smaller chunks"
        )

"""Reading an array's values: straight from the file where we can, and otherwise through HDF5."""

import math
from functools import partial
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5s, h5t, h5z
from numpy.typing import NDArray

from patchmill.ingest.base.limits import MAX_DECODED_BYTES
from patchmill.ingest.sources.arrays.flat import FileBytes, Flat
from patchmill.ingest.sources.arrays.tree import ReadError, Slicer, Storage
from patchmill.ingest.sources.hdf5 import chunks
from patchmill.ingest.sources.hdf5.btree import count_chunks
from patchmill.ingest.sources.hdf5.headers import LAYOUT, RawFile, header_of
from patchmill.ingest.sources.hdf5.heaps import Heaps
from patchmill.ingest.sources.hdf5.types import holds, memory_type
from patchmill.ingest.sources.hdf5.values import Dataset, View

_SMALL_STRUCT_BYTES = 2**16
_PARENTS_KEPT = 8


class Datasets:
    def __init__(self, raw: RawFile, heaps: Heaps) -> None:
        self.raw, self.heaps = raw, heaps
        self._parents: dict[object, NDArray[Any]] = {}

    def whole(self, dataset: Dataset) -> NDArray[Any]:
        return self.read(dataset, 0, dataset.shape[0])

    def read(self, dataset: Dataset, start: int, stop: int) -> NDArray[Any]:
        """Entries along the first axis."""
        _check_size((stop - start, *dataset.shape[1:]), dataset.dtype)
        # A contiguous array, as nearly every element of a vector is, needs no closer look.
        plain = dataset.id is not None and (dataset.id.get_offset() or 0) > self.raw.base
        storage = None if plain else self.storage(dataset)
        if storage is not None:
            with storage.open(0) as entries:
                return entries(start, stop)
        return self.slicer(dataset, 0)(start, stop)

    def slicer(self, dataset: Dataset, axis: int) -> Slicer:
        """For an array that has no `storage`."""
        if dataset.view is not None:
            return partial(self._viewed, dataset.view, axis)
        self._check_text(dataset.id, dataset.dtype)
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
        if dataset.id.get_storage_size() < size or (offset or 0) + size > self.raw.size:
            raise ReadError(f"it declares {size:,} bytes, which were never written to the file")
        if offset is None or dataset.dtype.hasobject or item_bytes != dataset.dtype.itemsize or _padded(dataset):
            return None
        return Flat(FileBytes(self.raw.path, offset), dataset.shape, dataset.dtype)

    def scalar(self, dataset: Any, dtype: np.dtype[Any]) -> Any:
        """The value of a dataset that has no axes."""
        _check_size((), dtype)
        if dataset.get_create_plist().get_external_count():
            raise ReadError("its value lies in another file, which is not followed")
        self._check_text(dataset, dtype)
        value = np.empty((), dtype)
        dataset.read(h5s.ALL, h5s.ALL, value, memory_type(dtype))
        return value[()]

    def _check_text(self, dataset: Any, dtype: np.dtype[Any]) -> None:
        """Refuses strings on which HDF5 would hang."""
        if not dtype.hasobject or not holds(dtype, h5py.check_string_dtype):
            return
        address, size = (dataset.get_offset() or 0) - self.raw.base, dataset.get_storage_size()
        if address <= 0:
            self.heaps.check_header(header_of(dataset), LAYOUT)
        elif not dtype.names:
            self.heaps.check_strings(address, size)
        elif size <= _SMALL_STRUCT_BYTES:
            self.heaps.check_value(self.raw.read(address, size))

    def _viewed(self, view: View, axis: int, start: int, stop: int) -> NDArray[Any]:
        if start == stop:
            return np.empty(0, view.base.dtype)
        storage = self.storage(view.base)
        if isinstance(storage, Flat) and isinstance(storage.source, FileBytes):
            return view.take(storage.mapped(), axis, start, stop)  # mapped anew, so that memory does not grow
        # Each element of a vector may be a view of the same parent, which is unpacked once.
        key = storage or hash(view.base.id)
        if key not in self._parents:
            if len(self._parents) == _PARENTS_KEPT:
                self._parents.clear()
            self._parents[key] = storage.mapped() if isinstance(storage, Flat) else self.whole(view.base)
        return view.take(self._parents[key], axis, start, stop)

    def _single_chunk(self, dataset: Dataset, settings: Any) -> Flat | None:
        chunk = settings.get_chunk()
        expected = math.prod(-(-side // part) for side, part in zip(dataset.shape, chunk, strict=True))
        written = count_chunks(self.raw, header_of(dataset.id), dataset.shape, chunk)
        if written is None:
            written = dataset.id.get_num_chunks()
        if written < expected:
            raise ReadError(f"only {written:,} of its {expected:,} chunks were ever written, or its index is damaged")
        filters = chunks.filters_of(settings)
        if chunk == dataset.shape and chunks.can_stream(filters) and not dataset.dtype.hasobject:
            return chunks.streamed_chunk(self.raw, dataset.id.get_chunk_info(0)[1:], filters, chunk, dataset.dtype)
        if not all(h5z.filter_avail(number) for number in filters):
            raise chunks.unknown_filter(filters)
        if filters:
            _check_size(chunk, dataset.dtype)
        return None


def _read_slice(dataset: Dataset, axis: int, start: int, stop: int) -> NDArray[Any]:
    values = np.empty((*dataset.shape[:axis], stop - start, *dataset.shape[axis + 1 :]), dataset.dtype)
    shape = values.shape[: len(dataset.shape)]
    memory = stored = h5s.ALL
    if shape != dataset.shape:
        memory, stored = h5s.create_simple(shape), dataset.id.get_space()
        stored.select_hyperslab(tuple(start if index == axis else 0 for index in range(len(shape))), shape)
    dataset.id.read(memory, stored, values, memory_type(dataset.dtype))
    return values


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

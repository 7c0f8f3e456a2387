"""Arrow columns of lists, tensors or bytes as NumPy arrays and cells."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from patchmill.ingest.sources.images.cells import Cell
from patchmill.ingest.sources.images.decoding import UnreadableError
from patchmill.ingest.sources.source import BadRows


def _is_list(kind: Any) -> bool:
    return isinstance(
        kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    )


def _stored(kind: Any) -> Any:
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def holds_bytes(kind: Any) -> bool:
    kind = _stored(kind)
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind)


def is_discrete(kind: Any) -> bool:
    text = (pa.string(), pa.large_string(), pa.string_view())
    return _stored(kind) in text or pa.types.is_integer(kind) or kind == pa.bool_()


def holds_arrays(kind: Any) -> bool:
    inner = kind = _stored(kind)
    while _is_list(inner):
        inner = inner.value_type
    numeric = pa.types.is_integer(inner) or pa.types.is_floating(inner) or pa.types.is_boolean(inner)
    return _is_list(kind) and numeric


def declared_values(kind: Any) -> int:
    """The least number of values that a cell of this type holds, if it holds any."""
    kind = _stored(kind)
    return getattr(kind, "list_size", 1) * declared_values(kind.value_type) if _is_list(kind) else 1


def stacked(array: Any) -> NDArray[Any]:
    """All the rows as one array, without a copy. Raises UnreadableError unless they are whole and of one shape."""
    kind, shape = array.type, [len(array)]
    values = array.storage if isinstance(kind, pa.BaseExtensionType) else array
    while _is_list(values.type) and not values.null_count:
        lengths = pc.min_max(pc.list_value_length(values)).as_py()
        if lengths["min"] != lengths["max"]:
            raise UnreadableError("its rows differ in length; store a rectangle")
        shape.append(lengths["max"] or 0)
        values = values.flatten()
    if values.null_count:
        raise UnreadableError("it is null, or has null pixels; fill it in, or delete the row")
    stack: NDArray[Any] = values.to_numpy(zero_copy_only=False).reshape(shape)
    if not isinstance(kind, pa.FixedShapeTensorType):
        return stack
    stack, order = stack.reshape(len(array), *kind.shape), kind.permutation
    # pyarrow writes a cyclic permutation inverted. As a cycle only moves the channels, the stored order serves.
    if order and [order[axis] for axis in order] == sorted(order):
        return stack.transpose(0, *(axis + 1 for axis in order))
    return stack


def cells_of(array: Any) -> Iterator[Cell | None]:
    """Row by row, with None for a null."""
    encoded = holds_bytes(array.type)
    for row, present in enumerate(array.is_valid().to_pylist()):
        if not present:
            yield None
        elif encoded:
            yield array[row].as_py()
        else:
            try:
                yield stacked(array.slice(row, 1))[0]
            except UnreadableError as error:
                yield BadRows(str(error))

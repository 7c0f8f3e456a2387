"""ONNX graphs, written as arithmetic. Torch's exporter cannot follow a loop over as many keypoints as were found."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx
import xxhash
from onnx import TensorProto, helper, numpy_helper


def _operator(kind: str, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        other = other if isinstance(other, Value) else np.float32(other)
        return _apply(kind, other, self) if reflected else _apply(kind, self, other)

    return method


@dataclass(frozen=True)
class Value:
    """A tensor of a graph. All arithmetic is in float32, even that of indices."""

    name: str
    nodes: dict[str, onnx.NodeProto] = field(default_factory=dict)
    """All that it takes to compute it, in order."""

    __array_ufunc__ = None  # so that NumPy leaves `array * value` to us
    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", reflected=True)
    __lt__, __gt__, __ge__ = _operator("Less"), _operator("Greater"), _operator("GreaterOrEqual")
    __and__ = _operator("And")
    at_least, at_most = _operator("Max"), _operator("Min")

    def __getitem__(self, rows: Any) -> "Value":
        return _apply("Gather", self, rows)

    def first(self, count: "Value") -> "Value":
        return _apply("Slice", self, [0], whole(count).reshape(1))

    def reshape(self, *shape: int) -> "Value":
        return _apply("Reshape", self, shape)

    @property
    def column(self) -> "Value":
        return _apply("Unsqueeze", self, [-1])

    @property
    def shape(self) -> "Value":
        return real(_apply("Shape", self))

    @property
    def T(self) -> "Value":
        return _apply("Transpose", self)


def _apply(kind: str, *given: Any, **attributes: Any) -> Value:
    return _outputs(1, kind, *given, **attributes)[0]


def _outputs(count: int, kind: str, *given: Any, **attributes: Any) -> list[Value]:
    """A node is named by what it computes, so nothing is computed twice."""
    inputs = [value if isinstance(value, Value) else constant(value) for value in given]
    node = helper.make_node(kind, [value.name for value in inputs], [], **attributes)
    node.name = xxhash.xxh3_64_hexdigest(node.SerializeToString(deterministic=True))[:10]
    node.output.extend(f"{node.name}{number}" for number in range(count))
    nodes = nodes_of(*inputs) | {node.name: node}
    return [Value(name, nodes) for name in node.output]


class _Operators:
    def __getattr__(self, kind: str) -> Callable[..., Value]:
        return partial(_apply, kind)


op = _Operators()
"""`op.Sqrt(x)` is ONNX's operator of that name."""


def constant(values: Any) -> Value:
    array = np.asarray(values)
    return op.Constant(value=numpy_helper.from_array(array.astype(np.float32 if array.dtype.kind == "f" else np.int64)))


def whole(value: Value) -> Value:
    return op.Cast(value, to=TensorProto.INT64)


def real(value: Value) -> Value:
    return op.Cast(value, to=TensorProto.FLOAT)


def rounded(value: Value) -> Value:
    """Halves go up, as in OpenCV's arithmetic on bytes."""
    return op.Floor(value + 0.5)


def stacked(*values: Value) -> Value:
    """Along a new last axis."""
    return op.Concat(*(value.column for value in values), axis=-1)


def largest(values: Value, count: Value) -> list[Value]:
    """Those values in order, and their indices."""
    return _outputs(2, "TopK", values, whole(count).reshape(1))


def nodes_of(*values: Value) -> dict[str, onnx.NodeProto]:
    return {name: node for value in values for name, node in value.nodes.items()}


def looped(network: onnx.GraphProto, count: Value, input_of: Callable[[Value], Value]) -> Value:
    """The outputs of `network` for `input_of(0)`, `input_of(1)` and so on, along a new first axis."""
    network, given = onnx.compose.add_prefix_graph(network, "network/"), input_of(Value("turn"))
    changing, inside, outside = {"turn"}, [], {}
    for name, node in given.nodes.items():
        if changing.isdisjoint(node.input):
            outside[name] = node
        else:
            changing.update(node.output)
            inside.append(node)
    inside.append(helper.make_node("Identity", [given.name], [network.input[0].name]))
    inside.append(helper.make_node("Identity", ["began"], ["goes_on"]))
    turn = helper.make_tensor_value_info("turn", TensorProto.INT64, [])
    began, goes_on = (helper.make_tensor_value_info(name, TensorProto.BOOL, []) for name in ("began", "goes_on"))
    body = helper.make_graph(
        [*inside, *network.node], "turn", [turn, began], [goes_on, *network.output], network.initializer
    )
    return op.Loop(whole(count), Value("", outside), body=body)

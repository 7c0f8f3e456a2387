"""A network's ONNX graph, written down operator by operator as one batch passes through it.

torch's exporter changes with its releases, aims at recent opsets, and leaves shape arithmetic behind. This graph is
the same under every torch, and has only operators that ONNX Runtime runs on a GPU.
"""

from collections.abc import Callable, Sequence
from importlib.metadata import version
from itertools import accumulate, pairwise
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

OPSET, IR_VERSION = 13, 7
"""ONNX Runtime has read these since 1.6, which is older than ONNXRunTime.jl."""

INPUT, OUTPUT = "patches", "descriptors"

BATCH = 11
"""A prime, so that a reshape shows which of its sides holds the batch."""

Operand = str | Tensor | float
"""A value by its name, a tensor that was seen in the pass, or a constant."""


class UnknownOperatorError(Exception):
    pass


class _Graph(TorchDispatchMode):
    """A tensor that does not depend on the patches becomes a constant."""

    def __init__(self, patches: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.names = {patches: INPUT}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        result = operator(*args, **kwargs)
        if any(isinstance(leaf, Tensor) and leaf in self.names for leaf in tree_leaves(args)):
            try:
                found = _RULES[name](self, result, *args, **kwargs)
            except (KeyError, TypeError) as error:  # no rule, or none for these arguments
                raise UnknownOperatorError(name) from error
            self.names.update(zip(tree_leaves(result), map(self.name, tree_leaves(found)), strict=True))
        return result

    def __call__(self, operator: str, *inputs: Operand, **attributes: Any) -> str:
        name = f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, list(map(self.name, inputs)), [name], name, **attributes))
        return name

    def name(self, value: Operand, dtype: torch.dtype = torch.float32) -> str:
        if isinstance(value, str):
            return value
        if isinstance(value, Tensor) and value in self.names:
            return self.names[value]
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(torch.as_tensor(value, dtype=dtype).numpy(), name))
        return name

    def integers(self, *values: int) -> str:
        return self.name(torch.tensor(values), torch.int64)


def _same(_g: _Graph, result: Tensor, x: Tensor, *_: Any, **__: Any) -> Operand:
    if result.dtype != x.dtype:
        raise TypeError
    return x


def _each(operator: str) -> Callable[..., str]:
    return lambda g, _, *operands: g(operator, *operands)


def _reduce(operator: str) -> Callable[..., str]:
    return lambda g, _, x, dim, keepdim=False: g(operator, x, axes=dim, keepdims=int(keepdim))


def _reshape(g: _Graph, result: Tensor, x: Tensor, *_: Any) -> str:
    """0 keeps a side as it is, which unlike -1 also suits an empty batch."""
    shape = list(result.shape)
    batch = next(axis for axis, side in enumerate(shape) if side % BATCH == 0)
    shape[batch] = 0 if x.shape[batch : batch + 1] == (shape[batch],) else -1
    return g("Reshape", x, g.integers(*shape))


def _transpose(g: _Graph, _: Tensor, x: Tensor, first: int, second: int) -> str:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return g("Transpose", x, perm=order)


def _slice(
    g: _Graph, result: Tensor, x: Tensor, axis: int = 0, start: int = 0, stop: int = 2**62, step: int = 1
) -> Any:
    return x if result.shape == x.shape else g("Slice", x, *map(g.integers, (start, min(stop, 2**31 - 1), axis, step)))


def _chunk(g: _Graph, results: list[Tensor], x: Tensor, _count: int, axis: int = 0) -> list[str]:
    ends = accumulate((part.shape[axis] for part in results), initial=0)
    return [_slice(g, part, x, axis, *span) for part, span in zip(results, pairwise(ends), strict=True)]


def _layer_norm(
    g: _Graph,
    _: Tensor,
    x: Tensor,
    shape: list[int],
    weight: None = None,
    bias: None = None,
    eps: float = 1e-5,
    *__: bool,
) -> str:
    if weight is not None or bias is not None:
        raise TypeError
    axes = list(range(x.ndim - len(shape), x.ndim))
    centred = g("Sub", x, g("ReduceMean", x, axes=axes))
    # All that is left of a flat patch is the mean's rounding, which the division would magnify 3,000 times.
    centred = g("Sub", centred, g("ReduceMean", centred, axes=axes))
    return g("Div", centred, g("Sqrt", g("Add", g("ReduceMean", g("Mul", centred, centred), axes=axes), eps)))


def _vector_norm(g: _Graph, _: Tensor, x: Tensor, order: float, dim: list[int], keepdim: bool = False) -> str:
    return g({1: "ReduceL1", 2: "ReduceL2"}[int(order)], x, axes=dim, keepdims=int(keepdim))


def _conv(
    g: _Graph,
    _: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
) -> str:
    layout = {"kernel_shape": weight.shape[2:], "strides": stride, "pads": 2 * list(padding), "dilations": dilation}
    return g("Conv", x, weight, *([] if bias is None else [bias]), group=groups, **layout)


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["to", "contiguous", "alias", "detach", "dropout"], _same),
    **dict.fromkeys(["flatten", "unflatten", "unsqueeze", "reshape", "view"], _reshape),
    **{name: _each(name.title()) for name in ("add", "sub", "mul", "div", "sqrt", "relu")},
    "relu_": _each("Relu"),
    "matmul": _each("MatMul"),
    "amax": _reduce("ReduceMax"),
    "mean": _reduce("ReduceMean"),
    "sum": lambda g, _, x, dim, keepdim=False: g("ReduceSum", x, g.integers(*dim), keepdims=int(keepdim)),
    "square": lambda g, _, x: g("Mul", x, x),
    "rsqrt": lambda g, _, x: g("Div", 1, g("Sqrt", x)),
    "clamp": lambda g, _, x, least: g("Max", x, least),
    "gt": lambda g, _, x, y: g("Cast", g("Greater", x, y), to=onnx.TensorProto.FLOAT),
    "ones_like": lambda g, _, x, **__: g("Add", g("Mul", x, 0), 1),  # as many as the batch, without asking its size
    "cat": lambda g, _, parts, axis=0: g("Concat", *parts, axis=axis),
    "permute": lambda g, _, x, order: g("Transpose", x, perm=[axis % x.ndim for axis in order]),
    "avg_pool2d": lambda g, _, x, side, stride=(): g("AveragePool", x, kernel_shape=side, strides=stride or side),
    "index_select": lambda g, _, x, axis, index: g("Gather", x, g.name(index, torch.int64), axis=axis),
    "transpose": _transpose,
    "slice": _slice,
    "chunk": _chunk,
    "layer_norm": _layer_norm,
    "linalg_vector_norm": _vector_norm,
    "conv2d": _conv,
}


def traced(net: nn.Module, shape: tuple[int, int, int]) -> onnx.ModelProto:
    """`net` is folded, and takes patches of `shape`. An operator that has no rule here raises UnknownOperatorError."""
    with torch.inference_mode():  # in which operators arrive whole, and not as the parts that autograd sees
        patches = torch.zeros(BATCH, *shape)
        with _Graph(patches) as g:
            length = net(patches).shape[1]
    g.nodes[-1].output[0] = OUTPUT
    given = helper.make_tensor_value_info(INPUT, onnx.TensorProto.FLOAT, ["batch", *shape])
    made = helper.make_tensor_value_info(OUTPUT, onnx.TensorProto.FLOAT, ["batch", length])
    return helper.make_model(
        helper.make_graph(g.nodes, "DescriptorNet", [given], [made], g.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="patchmill",
        producer_version=version("patchmill"),
    )

"""`DescriptorNet` as an ONNX graph, written out node by node.

torch's exporters change with its releases, aim at recent opsets, and leave shape arithmetic behind. This graph is the
same under every torch, and `export` checks it against the network each time.
"""

from importlib.metadata import version
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import nn

from patchmill.train.network.descriptor_net import DESCRIPTOR_LENGTH, DescriptorNet, Layer
from patchmill.train.network.folding import fold

OPSET, IR_VERSION = 13, 7
"""ONNX Runtime has read these since 1.6, which is older than ONNXRunTime.jl."""

INPUT, OUTPUT = "patches", "descriptors"

PLANE = (2, 3)


class _Graph:
    """Values are known by their names."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def __call__(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(self, value: Any, dtype: type = np.float32) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def slice(self, x: str, axis: int, start: int, stop: int = 2**31 - 1) -> str:
        return self("Slice", x, *(self.constant([n], np.int64) for n in (start, stop, axis)))


def to_onnx(net: DescriptorNet, channels: int) -> onnx.ModelProto:
    """A network with a mask that is given one channel takes every pixel as valid."""
    net, g = fold(net).cpu(), _Graph()
    x = _standardise(g, INPUT, channels)
    if channels < net.channels:
        ones = g("Add", g("Mul", x, g.constant(0)), g.constant(1))  # as many as the batch, without asking for its size
        x = g("Concat", x, ones, axis=1)
    for layer in net.body:
        assert isinstance(layer, Layer)
        x = g("Relu", _conv(g, _wrapped(g, x, layer.reach) if layer.wrap else x, layer.conv))
        if layer.blur:
            x = _blur_pool(g, x, layer.conv.out_channels, layer.wrap)
    x = g("Flatten", _conv(g, _pool(g, x, net), net.project))
    g("Div", x, g("Max", g("ReduceL2", x, axes=[1]), g.constant(1e-12)))
    g.nodes[-1].output[0] = OUTPUT

    patches = helper.make_tensor_value_info(INPUT, onnx.TensorProto.FLOAT, ["batch", channels, *net.size])
    descriptors = helper.make_tensor_value_info(OUTPUT, onnx.TensorProto.FLOAT, ["batch", DESCRIPTOR_LENGTH])
    return helper.make_model(
        helper.make_graph(g.nodes, "DescriptorNet", [patches], [descriptors], g.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="patchmill",
        producer_version=version("patchmill"),
    )


def _standardise(g: _Graph, patches: str, channels: int) -> str:
    pixels, mask, weight = patches, None, None
    if channels == 2:
        pixels, mask = g.slice(patches, 1, 0, 1), g.slice(patches, 1, 1, 2)
        weight = g("Add", mask, g.constant(1e-12))
        weight = g("Div", weight, g("ReduceMean", weight, axes=PLANE))

    def mean(x: str) -> str:
        return g("ReduceMean", g("Mul", weight, x) if weight else x, axes=PLANE)

    centred = g("Sub", pixels, mean(pixels))
    # All that is left of a flat patch is the mean's rounding, which the division would magnify 3,000 times.
    centred = g("Sub", centred, mean(centred))
    x = g("Div", centred, g("Sqrt", g("Add", mean(g("Mul", centred, centred)), g.constant(1e-7))))
    return g("Concat", x, mask, axis=1) if mask else x


def _wrapped(g: _Graph, x: str, rows: int) -> str:
    """ONNX Runtime would run a `Pad` in wrap mode on the CPU, whatever the device."""
    return g("Concat", g.slice(x, 2, -rows), x, g.slice(x, 2, 0, rows), axis=2)


def _conv(g: _Graph, x: str, conv: nn.Conv2d) -> str:
    weights = (g.constant(tensor.numpy()) for tensor in conv.state_dict().values())
    return g("Conv", x, *weights, kernel_shape=conv.kernel_size, strides=conv.stride, pads=conv.padding * 2)


def _blur_pool(g: _Graph, x: str, channels: int, wrap: bool) -> str:
    taps = [0.25, 0.5, 0.25]
    kernel = g.constant(np.tile(np.outer(taps, taps), (channels, 1, 1, 1)))
    x, padding = (_wrapped(g, x, 1), (0, 1)) if wrap else (x, (1, 1))
    return g("Conv", x, kernel, kernel_shape=(3, 3), strides=(2, 2), pads=padding * 2, group=channels)


def _pool(g: _Graph, x: str, net: DescriptorNet) -> str:
    if net.head == "max":
        return g("ReduceMax", x, axes=[2])
    axes = [divmod(-(-side // 4), cells) for side, cells in zip(net.size, net.project.kernel_size, strict=True)]
    return g("AveragePool", x, kernel_shape=[step + rest for step, rest in axes], strides=[step for step, _ in axes])

"""An ONNX graph with its products in float16. Its ends, and whatever squares or sums, stay float32."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

PRODUCTS = {"Conv", "MatMul", "Gemm"}
CARRIERS = {"Relu", "Slice", "Concat", "Transpose", "Reshape", "MaxPool", "AveragePool", "ReduceMax"}
"""These cannot overflow, so they take their values as they come."""


def halve(graph: onnx.GraphProto) -> None:
    constants = {constant.name: constant for constant in graph.initializer}
    nodes: list[onnx.NodeProto] = []
    halves: dict[str, str] = {}
    """Each value's name in float16, where it has one."""
    only_half: set[str] = set()

    def half(name: str) -> str:
        if name and name not in halves:
            halves[name] = f"{name}_half"
            if name in constants:
                with np.errstate(over="ignore"):  # the file's check finds what that does
                    values = numpy_helper.to_array(constants[name]).astype(np.float16)
                constants[halves[name]] = numpy_helper.from_array(values, halves[name])
            else:
                nodes.append(helper.make_node("Cast", [name], [halves[name]], to=TensorProto.FLOAT16))
        return halves.get(name, name)

    def restore(name: str) -> None:
        if name in only_half:
            only_half.remove(name)
            nodes.append(helper.make_node("Cast", [halves[name]], [name], to=TensorProto.FLOAT))

    for node in graph.node:
        data = len(node.input) if node.op_type in PRODUCTS or node.op_type == "Concat" else 1
        if node.op_type in PRODUCTS or (node.op_type in CARRIERS and only_half.issuperset(node.input[:data])):
            node.input[:data] = list(map(half, node.input[:data]))
            only_half.add(result := node.output[0])
            node.output[0] = halves[result] = f"{result}_half"
        else:
            for name in node.input:
                restore(name)
        nodes.append(node)
    for output in graph.output:
        restore(output.name)

    used = {name for node in nodes for name in node.input}
    kept = [constant for name, constant in constants.items() if name in used]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, kept))

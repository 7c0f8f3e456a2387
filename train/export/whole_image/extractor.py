"""The whole graph, with the inputs and outputs that COLMAP asks of ALIKED's."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper

from patchmill.ingest.base.limits import DETECTED_SIDE
from patchmill.ingest.photos.cutter import Geometry
from patchmill.ingest.photos.gray import FILLED
from patchmill.ingest.sources.pixels import luma
from patchmill.train.export.whole_image.cutting import cut
from patchmill.train.export.whole_image.detecting import find
from patchmill.train.export.whole_image.expressions import Value, largest, looped, nodes_of, op, real, rounded, whole
from patchmill.train.export.whole_image.filters import shrunk

LOWEST_SCORE = 0.2
"""COLMAP's default `min_score`, which is to keep every corner. It allows none above 1."""
PIXELS_AT_ONCE = 2**17
"""The network's maps of so many stay in the cache, and its memory does not grow with the keypoints."""


def extractor(network: onnx.ModelProto, geometry: Geometry, length: int) -> onnx.ModelProto:
    """`network` turns patches of one channel into descriptors of that `length`."""
    gray = _gray(Value("image"))
    points, sigmas, scores = _detect(gray, real(Value("max_keypoints")), Value("min_score"))
    results = {
        "keypoints": (points * 2 / (gray.shape[[1, 0]] - 1) - 1, [2]),
        "descriptors": (_describe(network.graph, gray, points, sigmas, geometry), [length]),
        "scores": (scores, []),
    }
    inputs = [
        helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, "height", "width"]),
        helper.make_tensor_value_info("max_keypoints", TensorProto.INT64, []),
        helper.make_tensor_value_info("min_score", TensorProto.FLOAT, []),
    ]
    batched = {name: op.Unsqueeze(value, [0]) for name, (value, _) in results.items()}
    graph = helper.make_graph(list(nodes_of(*batched.values()).values()), "extractor", inputs, [])
    for name, (_, row) in results.items():
        graph.node.append(helper.make_node("Identity", [batched[name].name], [name]))
        graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, "count", *row]))
    model = onnx.ModelProto()
    model.CopyFrom(network)
    model.graph.CopyFrom(graph)
    return model


def _gray(image: Value) -> Value:
    """Whole numbers from 0 to 255. A dim photo is stretched over them all."""
    weighted = 255 * luma(np.eye(3))[None] @ image.reshape(3, -1)
    gray = rounded(op.Reshape(weighted, op.Shape(image, start=2)))
    low = op.ReduceMin(gray, keepdims=0)
    span = op.ReduceMax(gray, keepdims=0) - low
    is_dim = span < FILLED * 255
    return rounded((gray - op.Where(is_dim, low, 0.0)) * op.Where(is_dim, 255 / span.at_least(1), 1.0))


def _detect(gray: Value, most: Value, min_score: Value) -> tuple[Value, Value, Value]:
    """The positions, σ and scores of the strongest corners in a reduced copy, strongest first."""
    longest = op.ReduceMax(gray.shape).at_least(DETECTED_SIDE)
    shape = op.Round(gray.shape * DETECTED_SIDE / longest).at_least(1)
    found, scores = find(shrunk(gray, shape))
    scores = LOWEST_SCORE + (1 - LOWEST_SCORE) * scores / (1 + scores)
    count = op.ReduceSum(real(scores >= min_score), keepdims=0).at_most(most).at_least(0)
    scores, strongest = largest(scores, count)
    chosen, zoom = found[strongest], (gray.shape / shape)[[1, 0]]
    points = (op.Gather(chosen, [0, 1], axis=1) + 0.5) * zoom - 0.5
    return points, op.Gather(chosen, 2, axis=1) * op.Sqrt(zoom[0] * zoom[1]), scores


def _describe(network: onnx.GraphProto, gray: Value, points: Value, sigmas: Value, geometry: Geometry) -> Value:
    """In whole batches, and at least one, since many operators fail on none. A spare keypoint fills up the last."""
    count, batch = sigmas.shape[0], max(1, PIXELS_AT_ONCE // math.prod(geometry.shape))
    points, sigmas = op.Concat(points, [[0.0, 0.0]], axis=0), op.Concat(sigmas, [1.0], axis=0)

    def patches(turn: Value) -> Value:
        rows = whole((real(turn) * batch + np.arange(batch)).at_most(count))
        return cut(gray, points[rows], sigmas[rows], geometry) * (1 / 255)

    return op.Flatten(looped(network, op.Ceil(count / batch).at_least(1), patches), axis=2).first(count)

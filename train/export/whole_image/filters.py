"""OpenCV's filters as products of small matrices. ONNX Runtime is slow to convolve a single channel."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.train.export.whole_image.expressions import Value, op, rounded, whole

Taps = NDArray[Any]

BLOCK = 32
"""The rows that one product gives."""
BINOMIAL = np.array([1, 4, 6, 4, 1]) / 16


def filtered(image: Value, down: Taps, across: Taps, stride: int = 1) -> Value:
    """`cv2.sepFilter2D`, transposed: most callers can do without a second transposition."""
    return _filtered_down(_filtered_down(image, down, stride).T, across, stride)


def halved(image: Value) -> Value:
    """`cv2.pyrDown`."""
    return filtered(image, BINOMIAL, BINOMIAL, stride=2).T


def shrunk(image: Value, shape: Value) -> Value:
    """`cv2.resize` of bytes, by area."""
    return rounded(_shrunk_down(_shrunk_down(image, shape[0]).T, shape[1]).T)


def _filtered_down(image: Value, taps: Taps, stride: int) -> Value:
    span, height = (BLOCK - 1) * stride + taps.size, image.shape[0]
    band = sum(tap * np.eye(BLOCK * stride, span, place)[::stride] for place, tap in enumerate(taps.flat))
    rows = op.Range(0.0, height, float(BLOCK * stride)).column + (np.arange(span) - taps.size // 2)
    blocks = band @ image[whole(_mirrored(rows, height))]
    return op.Flatten(blocks, axis=2).first(op.Ceil(height / stride))


def _mirrored(rows: Value, height: Value) -> Value:
    """About the outer pixels' centres, and as often as a tiny image needs."""
    period = (2 * height - 2).at_least(1)
    return op.Abs(rows - period * op.Round(rows / period))


def _shrunk_down(image: Value, new_height: Value) -> Value:
    height = image.shape[0]
    numbers = op.Range(0.0, new_height, 1.0).column
    top, bottom = numbers * (height / new_height), (numbers + 1) * (height / new_height)
    rows = op.Floor(top) + op.Range(0.0, op.ReduceMax(op.Ceil(bottom) - op.Floor(top), keepdims=0), 1.0)
    shares = op.Relu(bottom.at_most(rows + 1) - top.at_least(rows))
    weights = op.Unsqueeze(shares / op.ReduceSum(shares, [1]), [1])
    return op.Flatten(weights @ image[whole(rows.at_most(height - 1))], axis=2)

"""The twin of `ingest/photos/corners.py`, whose constants it uses."""

import cv2
import numpy as np

from patchmill.ingest.photos import corners
from patchmill.train.export.whole_image.expressions import Value, op, real, stacked, whole
from patchmill.train.export.whole_image.filters import filtered, halved


def find(image: Value) -> tuple[Value, Value]:
    """All corners, as rows of x, y and σ, and their scores."""
    level, found, scores = image, [], []
    for number, sigma in enumerate(corners.SIGMAS):
        x, y, own = _peaks(_strength(level))
        found.append(stacked(x * 2**number, y * 2**number, 0 * x + sigma))
        scores.append(own)
        level = halved(level)
    return op.Concat(*found, axis=0), op.Concat(*scores, axis=0)


def _blurred(values: Value, sigma: float) -> Value:
    """Transposed."""
    return filtered(values, corners.taps(sigma), corners.taps(sigma))


def _strength(level: Value) -> Value:
    def derivative(in_x: int, in_y: int, scale: float) -> Value:
        """Of the smoothed level, transposed."""
        sobel = cv2.getDerivKernels(in_x, in_y, 3)
        across, down = (np.convolve(corners.taps(corners.SMOOTHING).ravel(), taps.ravel()) for taps in sobel)
        return filtered(level, down, scale * across)

    dx, dy = derivative(1, 0, 1 / 8), derivative(0, 1, 1 / 8)
    xx, yy, xy = (_blurred(product, corners.WINDOW) for product in (dx * dx, dy * dy, dx * dy))
    half_difference = (xx - yy) * 0.5
    least_change = op.Relu(yy + half_difference - op.Sqrt(half_difference * half_difference + xy * xy))
    dxx, dyy, dxy = (derivative(*order, corners.SMOOTHING / 4) for order in ((2, 0), (0, 2), (1, 1)))
    curvature = op.Relu(dxx * dyy - dxy * dxy).T + corners.SADDLE_WEIGHT * least_change
    return op.Sqrt(op.Sqrt(least_change * curvature))


def _peaks(strength: Value) -> tuple[Value, Value, Value]:
    height, width = strength.shape[0], strength.shape[1]
    highest = op.Squeeze(op.MaxPool(op.Unsqueeze(strength, [0, 1]), kernel_shape=[5, 5], pads=[2] * 4), [0, 1])
    places = real(op.NonZero((strength >= highest) & (strength > corners.WEAKEST)))
    y, x = places[0], places[1]
    within = x.at_most(width - 1 - x).at_most(y.at_most(height - 1 - y)) >= corners.MARGIN
    y, x = op.Compress(y, within), op.Compress(x, within)

    def at(right: int, down: int) -> Value:
        return strength.reshape(-1)[whole((y + down) * width + x + right)]

    def offset(before: Value, after: Value) -> Value:
        return (after - before) / (2 * (2 * at(0, 0) - before - after)).at_least(1e-12)

    across, down = (2 * x + 1) / width - 1, (2 * y + 1) / height - 1
    surround = _blurred(strength, corners.SURROUND).reshape(-1)[whole(x * height + y)]
    scores = at(0, 0) / (surround + corners.NOISE) * op.Exp(-corners.CENTRE_BIAS * (across * across + down * down))
    is_first = at(0, 0) > at(-1, 0).at_least(at(0, -1))  # equal neighbours are one location
    x, y = x + offset(at(-1, 0), at(1, 0)), y + offset(at(0, -1), at(0, 1))
    return op.Compress(x, is_first), op.Compress(y, is_first), op.Compress(scores, is_first)

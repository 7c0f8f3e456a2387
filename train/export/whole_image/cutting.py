"""The twin of `ingest/photos/cutter.py`, for log-polar patches."""

import math
from itertools import pairwise

import numpy as np

from patchmill.ingest.base.limits import DETECTED_SIDE, MAX_PHOTO_SIDE
from patchmill.ingest.photos import corners
from patchmill.ingest.photos.cutter import Geometry
from patchmill.train.export.whole_image.expressions import Value, op, rounded, stacked, whole
from patchmill.train.export.whole_image.filters import halved


def cut(image: Value, points: Value, sigmas: Value, geometry: Geometry) -> Value:
    """(patches, 1, height, width), from rows of x and y."""
    _, radii, curve, spacing = geometry.columns(np.array([[0, 0, 1, 0]], np.float32))
    (height, width), largest_sigma = geometry.shape, max(corners.SIGMAS) * MAX_PHOTO_SIDE / DETECTED_SIDE
    depth = max(1, math.ceil(math.log2(largest_sigma * spacing.max())))
    sheet, firsts, lasts = _pyramid(image, depth)

    coarseness = (op.Log(sigmas.column * spacing) / math.log(2)).at_least(0)
    finer = op.Floor(coarseness).at_most(depth - 1)

    def of_columns(of_levels: Value) -> Value:
        """For each patch, one row with an x and a y for each column. Arithmetic is quick on long rows."""
        return of_levels[whole(finer)].reshape(0, 1, -1)

    pixel = 2 / sheet.shape[[3, 2]]  # GridSample counts from -1 to 1 between the sheet's edges
    first, last = (of_columns((places + 0.5) * pixel - 1) for places in (firsts, lasts))
    step = of_columns(0.5 ** np.arange(depth)[:, None] * pixel)
    centres = first + step * op.Unsqueeze(op.Tile(points, [1, width]), [1])
    rings = (curve[:, None] * radii).astype(np.complex64).view(np.float32)
    grid = (centres + step * sigmas.column.column * rings).at_least(first).at_most(last)

    # On faint texture the rounding shows in the descriptors, so it is the cutter's.
    read = rounded(op.GridSample(sheet, grid.reshape(1, -1, width, 2))).reshape(2, -1, height, width)
    weight = op.Floor(256 * (coarseness - finer)) / 256
    blended = read[0] + op.Unsqueeze(weight, [1]) * (read[1] - read[0])
    return rounded(blended).reshape(-1, 1, height, width)


def _pyramid(image: Value, depth: int) -> tuple[Value, Value, Value]:
    """The levels, one under another on a sheet. Also the x and y there of each one's first and last pixel.

    A second channel has the next level, enlarged. It interpolates to the same values, and so one reading gives both.
    """
    levels = [image]
    for _ in range(depth):
        levels.append(rounded(halved(levels[-1])))
    strips = []
    for level, above in pairwise(op.Unsqueeze(level, [0, 1]) for level in levels):
        shape = level.shape * [1, 1, 1, 0] + image.shape[1] * [0, 0, 0, 1]
        doubled = op.Resize(
            above, Value(""), [1.0, 1.0, 2.0, 2.0], mode="linear", coordinate_transformation_mode="asymmetric"
        )
        strips.append([_fitted(level, shape), _fitted(doubled, shape)])
    sheet = op.Concat(*(op.Concat(*channel, axis=2) for channel in zip(*strips, strict=True)), axis=1)
    sizes = stacked(*(level.shape[[1, 0]] for level in levels[:depth])).T
    firsts = op.CumSum(sizes, 0, exclusive=1) * [0, 1]
    return sheet, firsts, firsts + sizes - 1


def _fitted(values: Value, shape: Value) -> Value:
    """Cropped, or padded with zeros, at the end of each axis."""
    return op.Pad(values, op.Concat([0] * 4, whole(shape - values.shape), axis=0))

"""Whether patches look log-polar, and which way round.

The angle is periodic, so a log-polar patch's last row continues into its first as smoothly as any two neighbouring
rows do. Its first and last columns, the blob's centre and its far surroundings, have nothing in common.
"""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Look = Literal["log-polar", "transposed", "cartesian", "unclear"]

FEWEST_PATCHES = 8


def _seam(patches: NDArray[Any]) -> float:
    """The jump from the last row to the first, on a scale from neighbouring rows' (0) to opposite rows' (1)."""

    def jump(a: int, b: int) -> float:
        return float(np.abs(patches[:, a] - patches[:, b]).mean())

    middle, step = patches.shape[1] // 2, patches.shape[1] // 8
    near, far = (jump(0, 1) + jump(-1, -2)) / 2, (jump(0, middle) + jump(-1, middle - 1)) / 2
    seam = (jump(0, -1) - near) / (far - near) if far > 1.2 * near else np.nan
    # The edges of a symmetric picture are alike too, but its rows do not drift apart on either side of the seam.
    across, usual = jump(step, -1 - step), float(np.abs(patches - np.roll(patches, 2 * step + 1, 1)).mean())
    return np.nan if seam < 0.25 and across - near < 0.5 * (usual - near) else seam


def look_of(patches: NDArray[Any]) -> Look:
    """Judge (patches, height, width) together: one patch alone says little."""
    patches = patches[patches.std((1, 2)) > 0].astype(np.float32)
    if len(patches) < FEWEST_PATCHES or min(patches.shape[1:]) < 8:
        return "unclear"
    patches /= patches.std((1, 2), keepdims=True)
    rows, columns = _seam(patches), _seam(patches.transpose(0, 2, 1))
    if rows < 0.25 and columns > 0.5:
        return "log-polar"
    if columns < 0.25 and rows > 0.5:
        return "transposed"
    return "cartesian" if rows > 0.5 and columns > 0.5 else "unclear"

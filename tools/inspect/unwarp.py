"""From log-polar patches back to the discs of the image that they were cut from.

Row 0 points along +x, and rows advance towards +y (down). Column 0 is innermost, and the last column lies on the
rim, `octaves` doublings of the radius further out.
"""

import argparse
import math

import numpy as np
from numpy.typing import NDArray

OCTAVES = 5.0
"""Where the radii are unknown."""


def add_octaves_argument(parser: argparse.ArgumentParser) -> None:
    def positive_number(text: str) -> float:
        if not 0 < float(text) < math.inf:
            raise argparse.ArgumentTypeError("must be a number above 0")
        return float(text)

    about = f"log2 of a log-polar patch's outer over its inner radius (default: as recorded, or else {OCTAVES:g})"
    parser.add_argument("--octaves", type=positive_number, metavar="X", help=about)


def octaves_between(radii: tuple[float, float] | None) -> float:
    """The inner radius of Cartesian patches is 0, and those are never unwarped."""
    return math.log2(radii[1] / radii[0]) if radii and radii[0] > 0 else OCTAVES


def disc(side: int) -> NDArray[np.bool_]:
    """The pixels of an unwarped patch that lie within its rim."""
    return np.abs(_plane(side)) <= 1


def unwarp(patches: NDArray[np.float32], side: int, octaves: float = OCTAVES) -> NDArray[np.float32]:
    """(patches, angles, radii) to (patches, side, side), bilinearly. The end columns fill the centre and corners."""
    _, angles, radii = patches.shape
    plane = _plane(side)
    row = np.angle(plane) / (2 * np.pi) * angles
    column = (1 + np.log2(np.maximum(np.abs(plane), 1e-9)) / octaves).clip(0, 1) * (radii - 1)
    above, inner = np.floor(row).astype(int), column.astype(int)
    outer = np.minimum(inner + 1, radii - 1)
    down, out = (row - above).astype(np.float32), (column - inner).astype(np.float32)
    first, second = (
        patches[:, rows % angles, inner] * (1 - out) + patches[:, rows % angles, outer] * out
        for rows in (above, above + 1)
    )
    blended: NDArray[np.float32] = first * (1 - down) + second * down
    return blended


def _plane(side: int) -> NDArray[np.complex128]:
    """Each pixel's centre as x + iy, with the rim at radius 1."""
    axis = (2 * np.arange(side) + 1) / side - 1
    plane: NDArray[np.complex128] = axis[None, :] + 1j * axis[:, None]
    return plane

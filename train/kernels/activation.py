"""A layer's output, as the next convolution takes it.

Where the angle wraps, a patch carries a halo: its last two rows of pixels again above it, and its first two below.
In every layer that is one tile at each end, so the kernels only skip over it and cuDNN pads nothing on that axis.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from patchmill.train.kernels.grid import TILE


class Activation(NamedTuple):
    values: Tensor
    remake: Callable[[], Tensor]
    """Computes the same values again, so that they need not be kept for the backward pass."""


def empty_activation(like: Tensor, shape: tuple[int, ...], halo: bool) -> Tensor:
    patches, rows, columns, channels = shape
    return like.new_empty(patches, rows + 2 * halo * TILE // (columns * channels), columns, channels)


def fill_halo(a: Tensor) -> None:
    tiles = a.view(len(a), -1, TILE)
    tiles[:, 0], tiles[:, -1] = tiles[:, -2], tiles[:, 1]


def collect_halo(da: Tensor) -> None:
    """Add the halo's gradient to that of the rows which it repeats."""
    tiles = da.view(len(da), -1, TILE)
    tiles[:, -2].add_(tiles[:, 0])
    tiles[:, 1].add_(tiles[:, -1])

"""Narrow convolutions, rewritten as exactly equivalent ones on 128 channels.

Tensor cores starve on 32 or 64 channels. Folding moves a cell of neighbouring pixels into the channels; each tap
of the 5×5 kernel then links a pixel of an input cell to a pixel of an output cell, some whole cells away.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

KERNEL = 5


@dataclass(frozen=True)
class Fold:
    """The cell (rows, columns) folded into a layer's input and into its output, and the layer's own stride."""

    inner: tuple[int, int]
    outer: tuple[int, int]
    stride: int

    @property
    def strides(self) -> tuple[int, int]:
        """The folded convolution's stride, in cells."""
        return self.outer[0] * self.stride // self.inner[0], self.outer[1] * self.stride // self.inner[1]

    def weight(self, weight: Tensor) -> Tensor:
        """From (out, in, 5, 5) to (cell·out, rows, columns, cell·in), differentiably."""
        links = _links(self, weight.device)
        folded = (weight.flatten(2) @ links.flatten(1)).view(*weight.shape[:2], *links.shape[1:])
        return folded.permute(2, 0, 3, 4, 5, 1).flatten(4).flatten(0, 1)


FOLDS = (
    Fold((2, 2), (2, 2), stride=1),
    Fold((2, 2), (1, 1), stride=2),
    Fold((1, 2), (1, 2), stride=1),
    Fold((1, 2), (1, 1), stride=2),
    Fold((1, 1), (1, 1), stride=1),
)
"""Layers 2 to 6. A cell of (1, 2) is free: in channels-last memory it is the same bytes as (1, 1)."""


def _axis_links(inner: int, outer: int, stride: int) -> Tensor:
    """Along one axis, 1 at [tap, output pixel, cell, input pixel] where that tap joins those two pixels."""
    reach = -(-(KERNEL // 2) // inner)
    ranges = torch.arange(KERNEL), torch.arange(outer), torch.arange(-reach, reach + 1), torch.arange(inner)
    tap, output, cell, pixel = torch.meshgrid(*ranges, indexing="ij")
    return (cell * inner + pixel == output * stride + tap - KERNEL // 2).float()


@cache
@torch.inference_mode(False)
def _links(fold: Fold, device: torch.device) -> Tensor:
    """[tap, output pixel, cell's row, cell's column, input pixel], over both axes."""
    rows, columns = (
        _axis_links(inner, outer, fold.stride) for inner, outer in zip(fold.inner, fold.outer, strict=True)
    )
    return torch.einsum("kaup,lbvq->klabuvpq", rows, columns).flatten(6).flatten(2, 3).flatten(0, 1).to(device)

"""Where a patch's pixels lie in the image that it was cut from. The patch's outer radius, or half side, is 1."""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

OCTAVES = 5
"""Between a log-polar patch's radii, where a corpus does not record them. An error only rescales the jitter."""


class Plane:
    def __init__(
        self, shape: tuple[int, int], log_polar: bool, device: torch.device, radii: tuple[float, float] | None
    ) -> None:
        self.shape, self.log_polar, self.device, (height, width) = shape, log_polar, device, shape
        if log_polar:
            self._span = OCTAVES * math.log(2) if radii is None else math.log(radii[1] / radii[0])
            self._down = torch.arange(height) * (math.tau / height)
            self._across = torch.linspace(-self._span, 0, width).exp()
            points = torch.polar(self._across, self._down[:, None])
        else:
            self._down, self._across = torch.linspace(-1, 1, height), torch.linspace(-1, 1, width)
            points = torch.complex(self._across, self._down[:, None])
        self.points = torch.stack([points.real, points.imag, torch.ones(shape)]).flatten(1).to(device)
        """(3, pixels): x, y and 1."""
        self.pitch = self._across if log_polar else torch.ones(width)
        """How far apart each column's pixels lie, relative to the outermost's."""

    def warp(self, patches: Tensor, affine: Tensor) -> Tensor:
        """Each patch as it would be, had its image been seen through its (2, 3) affine map."""
        if self.log_polar:
            patches = torch.cat([patches, patches[:, :, :1]], 2)  # so that the last row has its neighbour
            affine = affine * -math.exp(self._span / 2)  # which centres both the angle and the log-radius on 0
        grid = (affine.transpose(0, 1).flatten(0, 1) @ self.points).view(2, len(patches), *self.shape)
        if self.log_polar:
            (x, y), grid = grid, torch.empty_like(grid)
            torch.hypot(x, y, out=grid[0]).log_().mul_(2 / self._span)
            torch.atan2(y, x, out=grid[1]).div_(math.pi)
        padding = "border" if self.log_polar else "reflection"
        return F.grid_sample(patches, grid.movedim(0, 3), padding_mode=padding, align_corners=True)

    def blur(self, patches: Tensor, sigma: float) -> Tensor:
        """A Gaussian blur of the image. In a log-polar patch it is wide near the centre and narrow at the rim."""
        down, across = _blur_weights(self, sigma)
        # The first product comes out column by column, as the second wants it, so nothing is copied to lay it out.
        columns = (across.T @ patches.flatten(0, 2).T).view(len(across), -1, self.shape[0])
        return (columns @ down.mT).movedim(0, 2).view(patches.shape)


@cache
def plane_of(
    shape: tuple[int, int], log_polar: bool, device: torch.device, radii: tuple[float, float] | None = None
) -> Plane:
    """A Cartesian corpus's inner radius is 0, which says nothing of log-polar columns."""
    return Plane(shape, log_polar, device, radii if radii and radii[0] > 0 else None)


@cache
def _blur_weights(plane: Plane, sigma: float) -> tuple[Tensor, Tensor]:
    """For each column, the weights between its rows; and the weights between columns."""
    pitch = plane.pitch
    rows, columns = plane._down[:, None] - plane._down, plane._across[:, None] - plane._across
    distance = (2 * torch.sin(rows / 2) if plane.log_polar else rows) * pitch[:, None, None]
    down = (-0.5 * (distance / sigma) ** 2).softmax(2)
    across = (-0.5 * (columns / sigma) ** 2 + pitch.log()[:, None]).softmax(0)
    # Denormal weights would slow a CPU's products tenfold.
    return F.hardshrink(down, 1e-9).to(plane.device), F.hardshrink(across, 1e-9).to(plane.device)

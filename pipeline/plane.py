"""Where a patch's pixels lie in the image that it was cut from. The patch's outer radius, or half side, is 1."""

import math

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
            # A Cartesian corpus's inner radius is 0, which says nothing of log-polar columns.
            self._span = math.log(radii[1] / radii[0]) if radii and radii[0] > 0 else OCTAVES * math.log(2)
            self._down = torch.arange(height) * (math.tau / height)
            self._across = torch.linspace(-self._span, 0, width).exp()
            starts = torch.zeros(2, height)
            directions = torch.stack([self._down.cos(), self._down.sin()])
        else:
            self._down, self._across = torch.linspace(-1, 1, height), torch.linspace(-1, 1, width)
            starts = torch.stack([torch.zeros(height), self._down])
            directions = torch.stack([torch.ones(height), torch.zeros(height)])
        # Each row is a straight line, in x, y and 1. A map moves the lines, and only then are pixels placed on them.
        lines = torch.stack([F.pad(starts, (0, 0, 0, 1), value=1), F.pad(directions, (0, 0, 0, 1))], 1)
        self._lines, self._steps = lines.flatten(1).to(device), self._across.to(device)
        self.pitch = self._across if log_polar else torch.ones(width)
        """How far apart each column's pixels lie, relative to the outermost's."""

    def seen_through(self, maps: Tensor) -> Tensor:
        """From (..., 3) linear forms of x, y and 1 to their values at each pixel, (..., height, width)."""
        starts, directions = (maps @ self._lines)[..., None].chunk(2, -2)
        return torch.addcmul(starts, directions, self._steps)

    def warp(self, patches: Tensor, affine: Tensor) -> Tensor:
        """Each patch as it would be, had its image been seen through its (2, 3) affine map."""
        if self.log_polar:
            patches = torch.cat([patches, patches[:, :, :1]], 2)  # so that the last row has its neighbour
            affine = affine * -math.exp(self._span / 2)  # which centres both the angle and the log-radius on 0
        grid = self.seen_through(affine.transpose(0, 1).contiguous())
        if self.log_polar:
            x, y = grid
            radius = torch.hypot(x, y)
            y.atan2_(x).div_(math.pi)
            torch.mul(radius.log_(), 2 / self._span, out=x)
        padding = "border" if self.log_polar else "reflection"
        return F.grid_sample(patches, grid.movedim(0, 3), padding_mode=padding, align_corners=True)

    def beyond(self, direction: Tensor, distance: Tensor) -> Tensor:
        """Which pixels, (N, height, width), lie further than a `distance` (N,) along a `direction` (N, 2)."""
        starts, slopes = (direction @ self._lines[:2])[..., None].chunk(2, 1)
        if self.log_polar:
            return slopes > distance[:, None, None] / self._steps
        return starts > distance[:, None, None] - slopes[:, :1] * self._steps

    def blur_weights(self, sigma: float) -> tuple[Tensor, Tensor]:
        """For a Gaussian blur of the image, which in a log-polar patch is wide near the centre and narrow at the rim.

        They are the weights between each column's rows, and those between the columns.
        """
        rows, columns = self._down[:, None] - self._down, self._across[:, None] - self._across
        distance = (2 * torch.sin(rows / 2) if self.log_polar else rows) * self.pitch[:, None, None]
        down = (-0.5 * (distance / sigma) ** 2).softmax(2)
        across = (-0.5 * (columns / sigma) ** 2 + self.pitch.log()[:, None]).softmax(0)
        # Denormal weights would slow a CPU's products tenfold.
        return F.hardshrink(down, 1e-9).to(self.device), F.hardshrink(across, 1e-9).to(self.device)


def blurred(patches: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """By a plane's `blur_weights`."""
    # The first product comes out column by column, as the second wants it, so nothing is copied to lay it out.
    columns = (across.T @ patches.flatten(0, 2).T).view(len(across), -1, patches.shape[2])
    return (columns @ down.mT).movedim(0, 2).view(patches.shape)

"""A head pools a body's map, (N, channels, angles, radii), into a smaller one, which is projected to the descriptor.

To add one, write a module that is made from those three sizes, and give it an entry in `HEADS`.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

BINS = 5
"""How many of the lowest frequencies along the angle are kept."""


class Maximum(nn.Module):
    """A rotation of the patch shifts the rows, which their maximum ignores."""

    def forward(self, x: Tensor) -> Tensor:
        return x.amax(2, keepdim=True)


def grid(_channels: int, rows: int, columns: int) -> nn.Module:
    """4×4 averages, for oriented Cartesian patches. Cells overlap where a side does not divide by four."""
    (down, below), (across, beside) = (divmod(side, min(4, side)) for side in (rows, columns))
    return nn.AvgPool2d((down + below, across + beside), (down, across))


class Spectrum(nn.Module):
    """The DFT along the angle, as a matrix product, since ONNX Runtime would run a `DFT` on the CPU."""

    waves: Tensor

    def __init__(self, angles: int) -> None:
        super().__init__()
        self.bins = min(BINS, angles // 2 + 1)
        phases = torch.outer(torch.arange(self.bins), torch.arange(angles)).double() * (-math.tau / angles)
        self.register_buffer("waves", torch.cat([phases.cos(), phases.sin()]).float(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """(N, 2 × bins, radii × channels): the real parts, and then the imaginary ones."""
        rings = x.permute(0, 2, 3, 1).flatten(2)  # free in channels-last memory
        return self.waves @ rings


def magnitude(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.sqrt(real * real + imaginary * imaginary + 1e-12)


class Fourier(nn.Module):
    """The spectrum's magnitudes. Like the maximum, they forget how one radius is rotated against another."""

    def __init__(self, channels: int, angles: int, _radii: int) -> None:
        super().__init__()
        self.channels, self.spectrum = channels, Spectrum(angles)

    def forward(self, x: Tensor) -> Tensor:
        return torch.unflatten(magnitude(*self.spectrum(x).chunk(2, 1)), 2, (-1, self.channels)).permute(0, 3, 1, 2)


class Harmonic(nn.Module):
    """For each bin, one complex matrix mixes all radii and channels, and only then are magnitudes taken.

    A rotation multiplies all of a bin by one phase, which the magnitudes ignore. The phases between radii still count.
    """

    def __init__(self, channels: int, angles: int, radii: int, mixtures: int = 64) -> None:
        super().__init__()
        self.spectrum = Spectrum(angles)
        self.matrices = nn.ParameterList(  # the real rows, then the imaginary ones
            nn.init.orthogonal_(torch.empty(2 * mixtures, radii * channels), 0.6) for _ in range(self.spectrum.bins)
        )

    def forward(self, x: Tensor) -> Tensor:
        bins = torch.unflatten(self.spectrum(x), 1, (2, -1)).unbind(2)
        # ONNX Runtime lays a matrix out for its products ahead of time, but not a stack of them.
        products = torch.stack([one @ matrix.T for one, matrix in zip(bins, self.matrices, strict=True)], 1)
        ac, ad, bc, bd = products.flatten(2).chunk(4, 2)  # of (a + bi)(c + di)
        return torch.unflatten(magnitude(ac - bd, ad + bc), 2, (1, -1)).permute(0, 3, 1, 2)


class Upright(nn.Module):
    """The spectrum itself, phases and all, for photos that are never rotated."""

    def __init__(self, channels: int, angles: int, _radii: int) -> None:
        super().__init__()
        self.channels, self.spectrum = channels, Spectrum(angles)

    def forward(self, x: Tensor) -> Tensor:
        real, imaginary = self.spectrum(x).chunk(2, 1)
        return torch.unflatten(torch.cat([real, imaginary[:, 1:]], 1), 2, (-1, self.channels)).permute(0, 3, 1, 2)


HEADS: dict[str, Callable[[int, int, int], nn.Module]] = {
    "max": lambda *_: Maximum(),
    "grid": grid,
    "fourier": Fourier,
    "harmonic": Harmonic,
    "upright": Upright,
}

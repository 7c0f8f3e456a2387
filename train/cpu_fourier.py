"""Convolution as a product of spectra, where each frequency costs one matrix product over the channels.

The deep layers' maps are so small that a transform is faster as two dense matrix products than as an FFT, and its
matrices take care of the padding and the stride. Activations are (rows, columns, channels, N) here, so that every
product is long and contiguous.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor


def fourier_conv(x: Tensor, weight: Tensor, stride: int, wrap: bool) -> Tensor:
    """A square, odd `weight`, padded with zeros to keep the size, or with `wrap` around the rows."""
    rows, columns, _, count = x.shape
    inputs, taps, outputs = _plan(rows, columns, weight.shape[2], stride, wrap, x.dtype)
    mixing = torch.einsum("pfaqbt,oit->pfaoqbi", taps, weight.flatten(2)).flatten(4).flatten(2, 3)
    spectrum = linear_map(x.flatten(2), inputs.forward, inputs.transposed)
    mixed = mixing @ spectrum.view(*mixing.shape[:2], -1, count)
    mixed = (mixed.sum(0) if stride > 1 else mixed).view(-1, len(outputs.of_rows), len(weight) * count)
    return linear_map(mixed, outputs.transposed, outputs.forward).unflatten(2, (-1, count))


@dataclass(frozen=True)
class _Transform:
    """From (rows, columns, M) to (the columns' frequencies, the rows' frequencies × real and imaginary, M)."""

    of_columns: Tensor
    of_rows: Tensor

    def forward(self, x: Tensor) -> Tensor:
        half = self._by_frequency(_each(self.of_columns, x))
        return _each(self.of_rows, half)

    def transposed(self, spectrum: Tensor) -> Tensor:
        half = spectrum.new_empty(self.of_rows.shape[1] // 2, len(self.of_columns), spectrum.shape[2])
        _each(self.of_rows.T, spectrum, out=self._by_frequency(half))
        return _each(self.of_columns.T, half)

    @staticmethod
    def _by_frequency(half: Tensor) -> Tensor:
        return half.view(2 * len(half), -1, half.shape[2]).transpose(0, 1)


def _each(matrix: Tensor, batch: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.bmm(matrix.expand(len(batch), -1, -1), batch, out=out)


def linear_map(x: Tensor, function: Callable[[Tensor], Tensor], transposed: Callable[[Tensor], Tensor]) -> Tensor:
    """`function(x)`, with a backward pass that lays out its memory better than autograd's would."""
    return cast(Tensor, _Linear.apply(x, function, transposed))  # type: ignore[no-untyped-call]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Any, transposed: Any) -> Any:
        ctx.transposed = transposed
        return function(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed(gradient), None, None


def _axis(size: int, kernel: int, stride: int, wrap: bool, real: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Complex matrices [phase, frequency, input pixel], [phase, frequency, tap] and [1, frequency, output pixel].

    A stride splits pixels and taps into phases, even and odd, and the output is the sum of their convolutions.
    """
    outputs, margin = math.ceil(size / stride), math.ceil(kernel // 2 / stride)
    # One margin of zeros serves both ends. A wrapped axis is periodic already, if the stride divides it.
    period = outputs + margin * (1 if not wrap else 2 if size % stride else 0)
    # Half-way frequencies all come in conjugate pairs, of which a real signal needs one.
    period += period % 2 if real else 0
    frequencies = torch.arange(0.5, period / 2) if real else torch.arange(period)

    def waves(positions: Tensor, step: int) -> Tensor:
        turns = frequencies.double()[:, None] * (positions // step) / period
        return torch.exp(-2j * math.pi * turns) * (positions % step == torch.arange(step)[:, None, None])

    window = torch.arange(period * stride) - margin * stride
    padding = (window % size if wrap else window)[:, None] == torch.arange(size)
    taps = waves(torch.arange(kernel) - kernel // 2, stride).conj() / len(frequencies)
    return waves(window, stride) @ padding.cdouble(), taps, waves(torch.arange(outputs), 1)


def _as_matrices(z: Tensor) -> Tensor:
    """Each complex number as the real 2×2 matrix that multiplies by it, in two new first dimensions."""
    return torch.stack([z.real, -z.imag, z.imag, z.real]).unflatten(0, (2, 2))


@cache
@torch.inference_mode(False)
def _plan(
    rows: int, columns: int, kernel: int, stride: int, wrap: bool, dtype: torch.dtype
) -> tuple[_Transform, Tensor, _Transform]:
    """The transforms of the input and the output, and between them what each tap adds to each frequency's matrix."""

    def transform(of_rows: Tensor, of_columns: Tensor) -> _Transform:
        first = torch.cat([of_columns.real, of_columns.imag]).flatten(0, 1)
        second = torch.einsum("abqfr->fqarb", _as_matrices(of_rows)).flatten(3).flatten(0, 2)
        return _Transform(first.to(dtype), second.to(dtype))

    down, across = _axis(rows, kernel, stride, wrap, real=False), _axis(columns, kernel, stride, False, real=True)
    taps = torch.einsum("qgr,pfc->pfgqrc", down[1], across[1]).flatten(4).flatten(1, 2)
    taps = torch.einsum("abpfqt->pfaqbt", _as_matrices(taps)).to(dtype).contiguous()
    return transform(down[0], across[0]), taps, transform(down[2], across[2])

"""Convolution as a product of spectra, where each frequency costs one matrix product over the channels.

The deep layers' maps are so small that two dense matrix products transform them, and those matrices take care of the
padding too. A stride splits pixels and taps into phases, even and odd, whose convolutions add up. Activations are
(rows, columns, channels, N) here, so that every product is long and contiguous.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable


def fourier_conv(x: Tensor, weight: Tensor, stride: int, wrap: bool) -> Tensor:
    """`weight` is square and odd. The padding is half of it: zeros, or with `wrap` the rows from the other end."""
    margin = math.ceil(weight.shape[2] // 2 / stride)
    plan = _plan(x.shape[0], x.shape[1], margin, stride, wrap, x.dtype)
    return cast(Tensor, _Convolution.apply(x, _blocks(weight, margin, stride), *plan))  # type: ignore[no-untyped-call]


def _blocks(weight: Tensor, margin: int, stride: int) -> Tensor:
    """[the columns' phase, tap, 2 × outputs, the rows' phase × 2 × inputs]: complex numbers, as real 2×2 blocks.

    A kernel's even part gives its spectrum's real part, and its odd part the imaginary. So one sum over these blocks,
    weighted by cos + sin, is a frequency's whole matrix, already laid out for its product.
    """
    before = margin * stride - weight.shape[2] // 2
    padded = F.pad(weight, (before, before + stride - 1) * 2)
    phased = padded.reshape(*weight.shape[:2], 2 * margin + 1, stride, 2 * margin + 1, stride)
    taps = torch.einsum("oirqcp->prcoqi", phased).contiguous().flatten(1, 2) / 2
    even, odd = taps + taps.flip(1), taps - taps.flip(1)
    return torch.cat([torch.cat([even, -odd], 4), torch.cat([odd, even], 4)], 2).flatten(3)


@dataclass(frozen=True)
class _Transform:
    """A Fourier transform as two real matrices. Their transposes undo it, up to a factor."""

    of_columns: Tensor
    of_rows: Tensor

    def to_bands(self, x: Tensor) -> Tensor:
        """Along the columns alone, to (rows × 2, bands, channels × N). A band is one phase of one frequency."""
        bands = torch.bmm(self.of_columns.expand(len(x), -1, -1), x.flatten(2))
        return bands.view(2 * len(x), -1, bands.shape[2])

    def blank_bands(self, values: int) -> Tensor:
        return self.of_rows.new_empty(self.of_rows.shape[1], len(self.of_columns) // 2, values)

    def from_bands(self, bands: Tensor, count: int) -> Tensor:
        bands = bands.view(len(bands) // 2, -1, bands.shape[2])
        x = torch.bmm(self.of_columns.T.expand(len(bands), -1, -1), bands)
        return x.view(*x.shape[:2], -1, count)


class _Convolution(torch.autograd.Function):
    """One band at a time, since the weights' whole spectrum can be larger than the activations."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, blocks: Tensor, inputs: _Transform, outputs: _Transform, waves: Tensor) -> Tensor:
        stride, count, spectra = len(blocks), x.shape[3], []
        x_bands, y_bands = inputs.to_bands(x), outputs.blank_bands(blocks.shape[2] // 2 * count)
        for frequency, wave in enumerate(waves):
            for phase, block in enumerate(blocks):
                spectra.append((inputs.of_rows @ x_bands[:, frequency * stride + phase]).view(len(wave), -1, count))
                mixing = torch.tensordot(wave, block, 1)
                if phase == 0:
                    mixed = mixing @ spectra[-1]
                else:
                    mixed.baddbmm_(mixing, spectra[-1])
            torch.mm(outputs.of_rows.T, mixed.view(2 * len(wave), -1), out=y_bands[:, frequency])
        del x_bands
        ctx.save_for_backward(blocks, *spectra)
        ctx.plan = inputs, outputs, waves
        return outputs.from_bands(y_bands, count)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        (blocks, *spectra), (inputs, outputs, waves) = ctx.saved_tensors, ctx.plan
        stride, count, d_blocks = len(blocks), d_y.shape[3], torch.zeros_like(blocks)
        y_bands, x_bands = outputs.to_bands(d_y), inputs.blank_bands(blocks.shape[3] // (2 * stride) * count)
        for frequency, wave in enumerate(waves):
            d_mixed = (outputs.of_rows @ y_bands[:, frequency]).view(len(wave), -1, count)
            for phase, block in enumerate(blocks):
                band = frequency * stride + phase
                d_blocks[phase].flatten(1).addmm_(wave.T, (d_mixed @ spectra[band].mT).flatten(1))
                d_spectrum = torch.tensordot(wave, block, 1).mT @ d_mixed
                torch.mm(inputs.of_rows.T, d_spectrum.view(len(inputs.of_rows), -1), out=x_bands[:, band])
        del y_bands
        return inputs.from_bands(x_bands, count), d_blocks, None, None, None


def _axis(size: int, margin: int, stride: int, wrap: bool, real: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Complex matrices: [frequency, phase, pixel] for the input and for the output, and [frequency, tap]."""
    outputs = math.ceil(size / stride)
    # One margin of zeros serves both ends. A wrapped axis is periodic already, if the stride divides it.
    period = outputs + margin * (1 if not wrap else 2 if size % stride else 0)
    # Half-way frequencies all come in conjugate pairs, of which a real signal needs one.
    period += period % 2 if real else 0
    frequencies = torch.arange(0.5, period / 2) if real else torch.arange(period)

    def waves(start: int, stop: int) -> Tensor:
        return torch.exp(-2j * math.pi / period * torch.outer(frequencies.double(), torch.arange(start, stop)))

    window = torch.arange(period * stride).view(period, stride) - margin * stride
    pixels = (window % size if wrap else window)[..., None] == torch.arange(size)
    of_inputs = torch.tensordot(waves(-margin, period - margin), pixels.to(torch.complex128), 1)
    return of_inputs, waves(0, outputs)[:, None], waves(-margin, margin + 1).conj() / len(frequencies)


@cache
@torch.inference_mode(False)
def _plan(
    rows: int, columns: int, margin: int, stride: int, wrap: bool, dtype: torch.dtype
) -> tuple[_Transform, _Transform, Tensor]:
    """The input's and the output's transform, and cos + sin at [the columns' frequency, the rows', tap]."""

    def transform(down: Tensor, across: Tensor) -> _Transform:
        of_columns = torch.stack([across.real, across.imag]).flatten(0, 2)
        of_rows = torch.stack([torch.view_as_real(down.conj_physical()), torch.view_as_real(down).flip(3)], 2)
        return _Transform(of_columns.to(dtype), of_rows.flatten(3).flatten(0, 2).to(dtype))

    down, across = _axis(rows, margin, stride, wrap, real=False), _axis(columns, margin, stride, False, real=True)
    waves = torch.einsum("fr,gc->gfrc", down[2], across[2]).flatten(2)
    return (
        transform(down[0], across[0]),
        transform(down[1], across[1]),
        (waves.real + waves.imag).to(dtype).contiguous(),
    )

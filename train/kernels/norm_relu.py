"""BatchNorm and ReLU in two passes each way: one sums, one applies."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from patchmill.train.kernels.grid import LANES, programs
from patchmill.train.kernels.statistics import Normalisation, moments, running_moments

ROWS = 32
"""Rows of 128 lanes in a tile. Every layer's activations for one patch are a whole number of tiles."""


@triton.jit
def _tile(index: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.cast(index, tl.int64) * (ROWS * 128) + tl.arange(0, ROWS)[:, None] * 128 + tl.arange(0, 128)[None, :]


@triton.jit
def _coefficient(table: tl.tensor, which: tl.constexpr) -> tl.tensor:
    return tl.load(table + which * 128 + tl.arange(0, 128)[None, :])


@triton.jit(do_not_specialize=["tiles"])
def sum_kernel(
    y_ptr: tl.tensor,
    da_ptr: tl.tensor,
    table: tl.tensor,
    sums_ptr: tl.tensor,
    tiles: tl.tensor,
    ROWS: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """Each program's Σg and Σg·y by lane. Forward g is y; backward it is the gradient that the ReLU lets through."""
    first = tl.zeros((ROWS, 128), tl.float32)
    second = tl.zeros((ROWS, 128), tl.float32)
    if BACKWARD:
        scale, shift = _coefficient(table, 0), _coefficient(table, 1)
    for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
        at = _tile(index, ROWS)
        y = tl.load(y_ptr + at).to(tl.float32)
        g = y
        if BACKWARD:
            g = tl.where(y * scale + shift > 0, tl.load(da_ptr + at).to(tl.float32), 0.0)
        first += g
        second += g * y
    out = sums_ptr + tl.program_id(0) * 256 + tl.arange(0, 128)
    tl.store(out, tl.sum(first, 0))
    tl.store(out + 128, tl.sum(second, 0))


@triton.jit
def apply_kernel(
    y_ptr: tl.tensor,
    io_ptr: tl.tensor,
    table: tl.tensor,
    ROWS: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """Forward, write the activation to `io`. Backward, turn the activation's gradient there into y's."""
    at = _tile(tl.program_id(0), ROWS)
    y = tl.load(y_ptr + at).to(tl.float32)
    scale = _coefficient(table, 0)
    a = y * scale + _coefficient(table, 1)
    if BACKWARD:
        g = tl.where(a > 0, tl.load(io_ptr + at).to(tl.float32), 0.0)
        tl.store(io_ptr + at, g * scale + y * _coefficient(table, 2) + _coefficient(table, 3))
    else:
        tl.store(io_ptr + at, tl.where(a < 0, 0.0, a))  # unlike tl.maximum, this passes a NaN on


def _sums(y: Tensor, da: Tensor, table: Tensor, channels: int, backward: bool) -> Tensor:
    parts = y.new_empty(programs(y.device), 2, LANES // channels, channels, dtype=torch.float32)
    sum_kernel[(len(parts),)](y, da, table, parts, y.numel() // (ROWS * LANES), ROWS, backward)
    return parts.sum((0, 2), dtype=torch.float64)


def normalisation(y: Tensor, norm: nn.BatchNorm2d) -> Normalisation:
    count = y.numel() // norm.num_features
    if not norm.training:
        return Normalisation(norm, *running_moments(norm), count)
    mean, square = _sums(y, y, norm.weight, norm.num_features, backward=False) / count
    return Normalisation(norm, *moments(norm, mean, square, count), count)


def _by_lane(table: Tensor) -> Tensor:
    """Each channel's coefficients, repeated for each pixel that is folded into the lanes."""
    return table.repeat(1, LANES // table.shape[1])


class _NormRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, norm: nn.BatchNorm2d, _weight: Tensor, _bias: Tensor) -> Tensor:
        ctx.normalisation, ctx.channels = normalisation(y, norm), norm.num_features
        ctx.table = _by_lane(ctx.normalisation.forward_coefficients())
        ctx.save_for_backward(y)
        a = torch.empty_like(y)
        apply_kernel[(y.numel() // (ROWS * LANES),)](y, a, ctx.table, ROWS, False)
        return a

    @staticmethod
    def backward(ctx: Any, da: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        (y,), da = ctx.saved_tensors, da.contiguous()
        table, d_weight, d_bias = ctx.normalisation.backward(*_sums(y, da, ctx.table, ctx.channels, backward=True))
        apply_kernel[(y.numel() // (ROWS * LANES),)](y, da, _by_lane(table), ROWS, True)
        return da, None, d_weight, d_bias


def norm_relu(y: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    """`relu(norm(y))`. The backward pass overwrites the gradient that it is handed, which saves 1.4 GiB a batch."""
    a: Tensor = _NormRelu.apply(y, norm, norm.weight, norm.bias)  # type: ignore[no-untyped-call]
    return a

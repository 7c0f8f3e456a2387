"""BatchNorm and ReLU in two passes each way: one sums, one applies."""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from patchmill.train.job.normalisation import Normalisation
from patchmill.train.kernels.activation import Activation, collect_halo, empty_activation, fill_halo
from patchmill.train.kernels.grid import LANES, ROWS, TILE, programs


@triton.jit
def _tile(index: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.cast(index, tl.int64) * (ROWS * 128) + tl.arange(0, ROWS)[:, None] * 128 + tl.arange(0, 128)[None, :]


@triton.jit
def _activation_tile(index: tl.tensor, per_patch: tl.tensor, ROWS: tl.constexpr, HALO: tl.constexpr) -> tl.tensor:
    if HALO:
        index += 2 * (index // per_patch) + 1
    return _tile(index, ROWS)


@triton.jit
def _coefficient(table: tl.tensor, which: tl.constexpr) -> tl.tensor:
    return tl.load(table + which * 128 + tl.arange(0, 128)[None, :])


@triton.jit(do_not_specialize=["tiles", "per_patch"])
def sum_kernel(
    y_ptr: tl.tensor,
    da_ptr: tl.tensor,
    table: tl.tensor,
    sums_ptr: tl.tensor,
    tiles: tl.tensor,
    per_patch: tl.tensor,
    ROWS: tl.constexpr,
    HALO: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """Each program's Σg and Σg·y by lane. Forward g is y; backward it is the gradient that the ReLU lets through."""
    first = tl.zeros((ROWS, 128), tl.float32)
    second = tl.zeros((ROWS, 128), tl.float32)
    if BACKWARD:
        scale, shift = _coefficient(table, 0), _coefficient(table, 1)
    for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
        y = tl.load(y_ptr + _tile(index, ROWS)).to(tl.float32)
        g = y
        if BACKWARD:
            da = tl.load(da_ptr + _activation_tile(index, per_patch, ROWS, HALO))
            g = tl.where(y * scale + shift > 0, da.to(tl.float32), 0.0)
        first += g
        second += g * y
    out = sums_ptr + tl.program_id(0) * 256 + tl.arange(0, 128)
    tl.store(out, tl.sum(first, 0))
    tl.store(out + 128, tl.sum(second, 0))


@triton.jit(do_not_specialize=["per_patch"])
def apply_kernel(
    y_ptr: tl.tensor,
    a_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    table: tl.tensor,
    per_patch: tl.tensor,
    ROWS: tl.constexpr,
    HALO: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """Forward, write the activation to `a`. Backward, turn the activation's gradient there into y's."""
    at, a_at = _tile(tl.program_id(0), ROWS), _activation_tile(tl.program_id(0), per_patch, ROWS, HALO)
    y = tl.load(y_ptr + at).to(tl.float32)
    scale = _coefficient(table, 0)
    a = y * scale + _coefficient(table, 1)
    if BACKWARD:
        g = tl.where(a > 0, tl.load(a_ptr + a_at).to(tl.float32), 0.0)
        tl.store(dy_ptr + at, g * scale + y * _coefficient(table, 2) + _coefficient(table, 3))
    else:
        tl.store(a_ptr + a_at, tl.where(a < 0, 0.0, a))  # unlike tl.maximum, this passes a NaN on


def _sums(y: Tensor, da: Tensor, table: Tensor, channels: int, backward: bool) -> Tensor:
    parts = y.new_empty(programs(y.device), 2, LANES // channels, channels, dtype=torch.float32)
    tiles, halo = y.numel() // TILE, da.shape != y.shape
    sum_kernel[(len(parts),)](y, da, table, parts, tiles, tiles // len(y), ROWS, halo, backward)
    return parts.sum((0, 2), dtype=torch.float64)


def _apply(y: Tensor, a: Tensor, dy: Tensor, table: Tensor, backward: bool) -> None:
    tiles, halo = y.numel() // TILE, a.shape != y.shape
    apply_kernel[(tiles,)](y, a, dy, table, tiles // len(y), ROWS, halo, backward)


@torch.no_grad()
def normalisation(y: Tensor, norm: nn.BatchNorm2d) -> Normalisation:
    return Normalisation(norm, y, _sums(y, y, norm.weight, norm.num_features, False) if norm.training else None)


def _by_lane(table: Tensor) -> Tensor:
    """Each channel's coefficients, repeated for each pixel that is folded into the lanes."""
    return table.repeat(1, LANES // table.shape[1])


def _activate(y: Tensor, table: Tensor, halo: bool) -> Tensor:
    a = empty_activation(y, y.shape, halo)
    _apply(y, a, a, table, backward=False)
    if halo:
        fill_halo(a)
    return a


class _NormRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, how: Normalisation, table: Tensor, halo: bool, *_affine: Tensor) -> Tensor:
        ctx.how, ctx.table, ctx.halo = how, table, halo
        ctx.save_for_backward(y)
        return _activate(y, table, halo)

    @staticmethod
    def backward(ctx: Any, da: Tensor) -> tuple[Tensor, None, None, None, Tensor, Tensor]:
        (y,), da = ctx.saved_tensors, da.contiguous()
        if ctx.halo:
            collect_halo(da)
        table, d_weight, d_bias = ctx.how.backward(*_sums(y, da, ctx.table, ctx.how.norm.num_features, backward=True))
        dy = torch.empty_like(y) if ctx.halo else da
        _apply(y, da, dy, _by_lane(table), backward=True)
        return dy, None, None, None, d_weight, d_bias


def norm_relu(y: Tensor, norm: nn.BatchNorm2d, halo: bool = False) -> Activation:
    """`relu(norm(y))`. The backward pass overwrites the gradient that it is handed, which saves 1.4 GiB a batch."""
    how = normalisation(y, norm)
    table = _by_lane(how.forward_coefficients())
    a: Tensor = _NormRelu.apply(y, how, table, halo, norm.weight, norm.bias)  # type: ignore[no-untyped-call]
    return Activation(a, partial(_activate, y.detach(), table, halo))

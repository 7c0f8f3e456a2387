"""The last BatchNorm and ReLU, the dropout and the maximum over the angle, as one pass each way.

Only a column's winner gets a gradient from above, so BatchNorm's backward sums need the winners alone.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from patchmill.train.kernels.grid import LANES
from patchmill.train.kernels.norm_relu import normalisation

SIDE = 16
CELLS = 512
"""How many of a patch's 16 × 128 pooled cells one program makes."""


@triton.jit
def _cells(CELLS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's pooled cells: their places, their places in the activation's first row, and their channels."""
    cell = tl.program_id(1) * CELLS + tl.arange(0, CELLS)
    patch = tl.program_id(0).to(tl.int64)
    return patch * 2048 + cell, patch * (16 * 2048) + cell, cell % 128


@triton.jit
def pool_kernel(
    y_ptr: tl.tensor,
    table: tl.tensor,
    seed_ptr: tl.tensor,
    pooled_ptr: tl.tensor,
    winner_ptr: tl.tensor,
    peak_ptr: tl.tensor,
    dropout: tl.tensor,
    CELLS: tl.constexpr,
) -> None:
    """For each cell: the maximum, the row that won (16 if none is above zero), and y in that row."""
    out, at, channel = _cells(CELLS)
    scale, shift, seed = tl.load(table + channel), tl.load(table + 128 + channel), tl.load(seed_ptr)
    best = tl.zeros((CELLS,), tl.float32)
    peak = tl.zeros((CELLS,), tl.float32)
    winner = tl.full((CELLS,), 16, tl.int32)
    for group in range(4):
        draws = tl.rand4x(seed, (out * 4 + group).to(tl.uint32))
        for i in tl.static_range(4):
            y = tl.load(y_ptr + at + (group * 4 + i) * 2048).to(tl.float32)
            a = y * scale + shift
            wins = ((a > best) & (draws[i] >= dropout)) | (a != a)
            best, peak, winner = tl.where(wins, a, best), tl.where(wins, y, peak), tl.where(wins, group * 4 + i, winner)
    tl.store(pooled_ptr + out, best / (1 - dropout))
    tl.store(winner_ptr + out, winner.to(tl.int8))
    tl.store(peak_ptr + out, peak)


@triton.jit
def unpool_kernel(
    y_ptr: tl.tensor, table: tl.tensor, g_ptr: tl.tensor, winner_ptr: tl.tensor, dy_ptr: tl.tensor, CELLS: tl.constexpr
) -> None:
    out, at, channel = _cells(CELLS)
    direct, winner = tl.load(g_ptr + out) * tl.load(table + channel), tl.load(winner_ptr + out)
    slope, offset = tl.load(table + 256 + channel), tl.load(table + 384 + channel)
    for row in tl.static_range(16):
        y = tl.load(y_ptr + at + row * 2048).to(tl.float32)
        tl.store(dy_ptr + at + row * 2048, tl.where(winner == row, direct, 0.0) + y * slope + offset)


class _NormReluPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, norm: nn.BatchNorm2d, dropout: float, _weight: Tensor, _bias: Tensor) -> Tensor:
        ctx.normalisation, ctx.dropout, ctx.grid = normalisation(y, norm), dropout, (len(y), SIDE * LANES // CELLS)
        # Drawn on the device, so that torch.manual_seed governs it and the host never waits.
        seed = torch.randint(2**62, (1,), device=y.device) if dropout else y.new_zeros(1, dtype=torch.int64)
        pooled, peak = y.new_empty(len(y), SIDE, LANES), y.new_empty(len(y), SIDE, LANES)
        winner = torch.empty_like(pooled, dtype=torch.int8)
        pool_kernel[ctx.grid](y, ctx.normalisation.forward_coefficients(), seed, pooled, winner, peak, dropout, CELLS)
        ctx.save_for_backward(y, winner, peak)
        return pooled

    @staticmethod
    def backward(ctx: Any, d_pooled: Tensor) -> tuple[Tensor, None, None, Tensor, Tensor]:
        y, winner, peak = ctx.saved_tensors
        g = (d_pooled * (winner < SIDE)).float().div_(1 - ctx.dropout).contiguous()
        table, d_weight, d_bias = ctx.normalisation.backward(g.sum((0, 1)), (g * peak).sum((0, 1)))
        dy = torch.empty_like(y)
        unpool_kernel[ctx.grid](y, table, g, winner, dy, CELLS)
        return dy, None, None, d_weight, d_bias


def norm_relu_pool(y: Tensor, norm: nn.BatchNorm2d, dropout: float) -> Tensor:
    """`dropout(relu(norm(y))).amax(1)`, from (N, 16, 16, 128) to (N, 16, 128)."""
    pooled: Tensor = _NormReluPool.apply(y, norm, float(dropout), norm.weight, norm.bias)  # type: ignore[no-untyped-call]
    return pooled

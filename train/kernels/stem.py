"""The first convolution, its BatchNorm and its ReLU in one pass, which stores nothing before the ReLU.

A 2×2 cell of outputs is a linear function `v·W` of the cell's 6×6 input window `v`. So the outputs' mean and
variance follow from the windows' Gram matrix `Σ vᵀv`, and BatchNorm goes into W before anything is convolved.
Autograd differentiates that small algebra; the kernels do only the products that are as long as the batch.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from patchmill.train.job.normalisation import affine, moments, running_moments, whole_rows, whole_sum
from patchmill.train.kernels.activation import Activation, collect_halo, empty_activation, fill_halo
from patchmill.train.kernels.grid import LANES, programs
from patchmill.train.network.bodies import Layer

CELLS = 64
"""Cells in a tile; a patch has 32 × 32."""


@triton.jit
def _windows(
    x_ptr: tl.tensor,
    tile: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    CELLS: tl.constexpr,
    WRAP: tl.constexpr,
) -> tl.tensor:
    """A row a cell: its 36 pixels in each channel, then a one to carry the bias, then zeros."""
    patch = tl.cast(tile // (1024 // CELLS), tl.int64)
    cell = tile % (1024 // CELLS) * CELLS + tl.arange(0, CELLS)[:, None]
    tap = tl.arange(0, TAPS)[None, :]
    row, column = cell // 32 * 2 + tap % 36 // 6 - 2, cell % 32 * 2 + tap % 6 - 2
    if WRAP:
        row = row & 63
    inside = (tap < 36 * CHANNELS) & (row >= 0) & (row < 64) & (column >= 0) & (column < 64)
    v = tl.load(x_ptr + patch * (CHANNELS * 4096) + (tap // 36 * 4096 + row * 64 + column), inside, 0.0)
    return tl.where(tap == 36 * CHANNELS, 1.0, v).to(v.dtype)


@triton.jit(do_not_specialize=["tiles"])
def gram_kernel(
    x_ptr: tl.tensor,
    gram_ptr: tl.tensor,
    tiles: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    CELLS: tl.constexpr,
    WRAP: tl.constexpr,
) -> None:
    gram = tl.zeros((TAPS, TAPS), tl.float32)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        v = _windows(x_ptr, tile, CHANNELS, TAPS, CELLS, WRAP)
        gram = tl.dot(tl.trans(v), v, gram, input_precision="ieee")
    tap = tl.arange(0, TAPS)
    tl.store(gram_ptr + tl.program_id(0) * TAPS * TAPS + tap[:, None] * TAPS + tap[None, :], gram)


@triton.jit(do_not_specialize=["tiles"])
def stem_kernel(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    io_ptr: tl.tensor,
    dw_ptr: tl.tensor,
    tiles: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    CELLS: tl.constexpr,
    WRAP: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """Forward, write `relu(v·W)` to `io`. Backward, read its gradient there and write this program's share of dW."""
    lane = tl.arange(0, 128)[None, :]
    entries = tl.arange(0, TAPS)[:, None] * 128 + lane
    w = tl.load(w_ptr + entries)
    dw = tl.zeros((TAPS, 128), tl.float32)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        v = _windows(x_ptr, tile, CHANNELS, TAPS, CELLS, WRAP)
        y = tl.dot(v, w, input_precision="ieee")
        first = tl.cast(tile, tl.int64) * CELLS
        if WRAP:  # past the halos, of 32 cells each
            first += (2 * (first // 1024) + 1) * 32
        at = io_ptr + first * 128 + (tl.arange(0, CELLS)[:, None] * 128 + lane)
        if BACKWARD:
            dw = tl.dot(tl.trans(v), tl.where(y > 0, tl.load(at), 0.0).to(v.dtype), dw, input_precision="ieee")
        else:
            tl.store(at, tl.where(y < 0, 0.0, y))
    if BACKWARD:
        tl.store(dw_ptr + tl.program_id(0) * TAPS * 128 + entries, dw)


def _options(x: Tensor, wrap: bool) -> dict[str, int]:
    # float32 is for tests only. Without tensor cores large tiles build slowly, and with two channels a pipelined loop
    # needs more shared memory than sm_89 and sm_120 have.
    plain, channels = x.is_cuda and x.dtype == torch.float32, x.shape[1]
    cells = 16 if plain else CELLS
    constants = {"CHANNELS": channels, "TAPS": 64 * channels, "CELLS": cells, "WRAP": wrap}
    return constants | {"tiles": len(x) * 1024 // cells, "num_warps": 4 * channels, "num_stages": 1 if plain else 3}


def _activate(x: Tensor, w: Tensor, wrap: bool) -> Tensor:
    a = empty_activation(x, (len(x), 32, 32, LANES), wrap)
    stem_kernel[(programs(x.device),)](x, w.to(x.dtype).contiguous(), a, a, BACKWARD=False, **_options(x, wrap))
    if wrap:
        fill_halo(a)
    return a


class _Stem(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, wrap: bool) -> Tensor:
        ctx.wrap, w = wrap, w.to(x.dtype).contiguous()
        ctx.save_for_backward(x, w)
        return _activate(x, w, wrap)

    @staticmethod
    def backward(ctx: Any, da: Tensor) -> tuple[None, Tensor, None]:
        (x, w), da = ctx.saved_tensors, da.contiguous()
        if ctx.wrap:
            collect_halo(da)
        parts = x.new_empty(programs(x.device), *w.shape, dtype=torch.float32)
        stem_kernel[(len(parts),)](x, w, da, parts, BACKWARD=True, **_options(x, ctx.wrap))
        return None, parts.sum(0), None


def _gram(x: Tensor, wrap: bool) -> Tensor:
    # Its scattered loads cannot be pipelined, and Triton 3.6 crashes in trying to for sm_100.
    options = _options(x, wrap) | {"num_stages": 1}
    parts = x.new_empty(programs(x.device), options["TAPS"], options["TAPS"], dtype=torch.float32)
    gram_kernel[(len(parts),)](x, parts, **options)
    return parts.sum(0, dtype=torch.float64)


def stem(x: Tensor, layer: Layer) -> Activation:
    """`layer(x)`, from contiguous (N, channels, 64, 64) to (N, 32, 32, 2·2·32). No gradient reaches `x`."""
    taps = 36 * x.shape[1]
    # The 5×5 kernel at each of its four places in the window: (4, 32, taps).
    w = torch.stack([F.pad(layer.conv.weight, (j, 1 - j, i, 1 - i)) for i in (0, 1) for j in (0, 1)]).flatten(2)
    if layer.norm.training:
        cells = whole_rows(layer.norm, x) * 1024
        gram, exact = whole_sum(layer.norm, _gram(x, layer.wrap)) / cells, w.double()
        first = (exact * gram[taps, :taps]).sum(2).mean(0)
        second = (exact @ gram[:taps, :taps] * exact).sum(2).mean(0)
        scale, shift, _ = affine(layer.norm, *moments(layer.norm, first, second, 4 * cells))
    else:
        scale, shift, _ = affine(layer.norm, *running_moments(layer.norm))
    w = torch.cat([w * scale[:, None], shift[:, None].expand(4, -1, 1)], 2).flatten(0, 1)
    w = F.pad(w, (0, 64 * x.shape[1] - taps - 1)).T
    a: Tensor = _Stem.apply(x, w, layer.wrap)  # type: ignore[no-untyped-call]
    return Activation(a, partial(_activate, x, w.detach(), layer.wrap))

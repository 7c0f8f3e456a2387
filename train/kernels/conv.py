"""A folded layer's convolution: cuDNN forward and for the input's gradient, Triton for the weight's.

cuDNN's unprompted choice for these weight gradients is slow. Its search finds a good one, but takes seconds in
every process and may choose differently each time, which would break exact resumption.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchmill.train.kernels.grid import LANES, programs, shared_memory


@triton.jit(do_not_specialize=["tiles"])
def weight_gradient_kernel(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dw_ptr: tl.tensor,
    tiles: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    KERNEL_HEIGHT: tl.constexpr,
    KERNEL_WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PIXELS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """dW = dyᵀ · windows(x). Axis 0 of the grid divides dW's columns (tap, channel); axis 1 divides the pixels."""
    length = KERNEL_HEIGHT * KERNEL_WIDTH * 128
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    pixel, output = tl.arange(0, PIXELS)[:, None], tl.arange(0, OUTPUTS)
    # A tile is a few whole rows of dy; these are its windows, relative to its first row.
    down = pixel // WIDTH * STRIDE + column // 128 // KERNEL_WIDTH - KERNEL_HEIGHT // 2
    across = pixel % WIDTH + column // 128 % KERNEL_WIDTH - KERNEL_WIDTH // 2
    window = (down * WIDTH + across) * 128 + column % 128
    inside = (across >= 0) & (across < WIDTH) & (column < length)

    dw = tl.zeros((OUTPUTS, COLUMNS), tl.float32)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        first = tl.cast(tile, tl.int64) * PIXELS
        row = tile * (PIXELS // WIDTH * STRIDE) % HEIGHT + down
        x = tl.load(x_ptr + first * (STRIDE * 128) + window, inside & (row >= 0) & (row < HEIGHT), 0.0)
        dy = tl.load(dy_ptr + first * OUTPUTS + (pixel * OUTPUTS + output[None, :]))
        dw = tl.dot(tl.trans(dy), x, dw, input_precision="ieee")
    tl.store(dw_ptr + (tl.program_id(1) * OUTPUTS + output[:, None]) * length + column, dw, column < length)


def launch_options(x: Tensor) -> dict[str, int]:
    if x.is_cuda and x.dtype == torch.float32:  # for tests only; without tensor cores, large tiles build slowly
        return {"PIXELS": 32, "COLUMNS": 32, "num_warps": 8, "num_stages": 1}
    stage_bytes = 64 * (256 + LANES) * 2
    return {"PIXELS": 64, "COLUMNS": 256, "num_warps": 8, "num_stages": min(4, shared_memory(x.device) // stage_bytes)}


def weight_gradient(x: Tensor, dy: Tensor, shape: torch.Size, stride: int) -> Tensor:
    (outputs, rows, columns, _), options = shape, launch_options(x)
    strips = triton.cdiv(rows * columns * LANES, options["COLUMNS"])
    parts = x.new_empty(max(2, programs(x.device, 1) // strips), *shape, dtype=torch.float32)
    tiles = dy.numel() // (outputs * options["PIXELS"])
    weight_gradient_kernel[strips, len(parts)](
        x, dy, parts, tiles, x.shape[1], x.shape[2], stride, rows, columns, outputs, **options
    )
    return parts.sum(0)


def _channels_first(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 3, 1, 2)


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, strides: tuple[int, int]) -> Tensor:
        ctx.weight = weight.to(x.dtype, memory_format=torch.contiguous_format)
        ctx.x, ctx.strides, ctx.padding = x, strides, (weight.shape[1] // 2, weight.shape[2] // 2)
        y = torch.conv2d(_channels_first(x), _channels_first(ctx.weight), None, strides, ctx.padding)
        return y.permute(0, 2, 3, 1).contiguous()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        dy, shape = dy.contiguous(), _channels_first(ctx.x).shape
        dw = weight_gradient(ctx.x, dy, ctx.weight.shape, ctx.strides[0])
        del ctx.x  # its gradient can now take its memory
        dx = torch.nn.grad.conv2d_input(
            shape, _channels_first(ctx.weight), _channels_first(dy), ctx.strides, ctx.padding
        )
        return dx.permute(0, 2, 3, 1), dw, None


def conv(x: Tensor, weight: Tensor, strides: tuple[int, int]) -> Tensor:
    """A zero-padded convolution of (N, H, W, 128) with float32 (out, rows, columns, 128), strided in rows only."""
    y: Tensor = _Conv.apply(x, weight, strides)
    return y

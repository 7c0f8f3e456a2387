"""A folded layer's convolution, by cuDNN, with a backward pass that spares time and memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def _searching() -> Iterator[None]:
    """cuDNN's unprompted choice is slow for the weight gradients only, and its search costs seconds in every process.

    A search may choose differently each time, so a deterministic run goes without.
    """
    usual, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, not torch.backends.cudnn.deterministic
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = usual


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, strides: tuple[int, int]) -> Tensor:
        ctx.x, ctx.weight, ctx.layout = x, weight, (strides, (weight.shape[2] // 2, weight.shape[3] // 2))
        return torch.conv2d(x, weight, None, *ctx.layout)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        def gradients(x: Tensor, *wanted: bool) -> Any:
            return torch.ops.aten.convolution_backward(
                dy, x, ctx.weight, None, *ctx.layout, (1, 1), False, (0, 0), 1, wanted
            )

        with _searching():
            dw = gradients(ctx.x, False, True, False)[1]
        # Only the input's shape matters now. Letting go of it first lets its gradient take its memory.
        outline = dy.new_empty(1).expand(ctx.x.shape)
        del ctx.x
        return gradients(outline, True, False, False)[0], dw, None


def conv(x: Tensor, weight: Tensor, strides: tuple[int, int]) -> Tensor:
    """A zero-padded convolution of (N, H, W, 128) with (out, rows, columns, 128). It can go backward only once."""
    weight = weight.to(x.dtype).contiguous()
    y: Tensor = _Conv.apply(x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), strides)  # type: ignore[no-untyped-call]
    return y.permute(0, 2, 3, 1).contiguous()

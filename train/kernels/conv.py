"""A folded layer's convolution, by cuDNN, with a backward pass that spares time and memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from patchmill.train.kernels.grid import LANES

Pair = tuple[int, int]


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


def _as_cudnn_takes_it(x: Tensor) -> Tensor:
    return x.view(*x.shape[:2], -1, LANES).permute(0, 3, 1, 2)


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layout: tuple[Pair, Pair], again: Callable[[], Tensor]) -> Tensor:
        ctx.again, ctx.weight, ctx.layout = again, weight, layout
        return torch.conv2d(x, weight, None, *layout)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None, None]:
        def gradients(x: Tensor, *wanted: bool) -> Any:
            return torch.ops.aten.convolution_backward(
                dy, x, ctx.weight, None, *ctx.layout, (1, 1), False, (0, 0), 1, wanted
            )

        x = _as_cudnn_takes_it(ctx.again())
        with _searching():
            dw = gradients(x, False, True, False)[1]
        # Only the input's shape matters now. Letting go of it first lets its gradient take its memory.
        x = dy.new_empty(1).expand(x.shape)
        del ctx.again
        return gradients(x, True, False, False)[0], dw, None, None


def conv(x: Tensor, weight: Tensor, strides: Pair, halo: bool, remake: Callable[[], Tensor] | None = None) -> Tensor:
    """A convolution of (N, H, W, 128) with (out, rows, columns, 128), zero-padded where `x` has no halo.

    It can go backward only once. Given `remake`, it does not keep `x` until then.
    """
    weight = weight.to(x.dtype).contiguous().permute(0, 3, 1, 2)
    layout = strides, (0 if halo else weight.shape[2] // 2, weight.shape[3] // 2)
    y: Tensor = _Conv.apply(_as_cudnn_takes_it(x), weight, layout, remake or x.detach)  # type: ignore[no-untyped-call]
    return y.permute(0, 2, 3, 1).contiguous()

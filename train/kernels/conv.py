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
        x, (strides, padding) = _as_cudnn_takes_it(ctx.again()), ctx.layout
        with _searching():
            _, dw, _ = torch.ops.aten.convolution_backward(
                dy, x, ctx.weight, None, strides, padding, (1, 1), False, (0, 0), 1, (False, True, False)
            )
        axes = zip(x.shape[2:], padding, ctx.weight.shape[2:], strides, strict=True)
        unreached = [(side + 2 * pad - kernel) % stride for side, pad, kernel, stride in axes]
        # The input goes first, so that its gradient can take its memory. `convolution_backward` would need a stand-in
        # for it, and would copy `dy` into that one's layout and back; this reaches the same routine with no copy.
        del x, ctx.again
        return torch.conv_transpose2d(dy, ctx.weight, None, strides, padding, unreached), dw, None, None


def conv(x: Tensor, weight: Tensor, strides: Pair, halo: bool, remake: Callable[[], Tensor] | None = None) -> Tensor:
    """A convolution of (N, H, W, 128) with (out, rows, columns, 128), zero-padded where `x` has no halo.

    It can go backward only once. Given `remake`, it does not keep `x` until then.
    """
    weight = weight.to(x.dtype).contiguous().permute(0, 3, 1, 2)
    layout = strides, (0 if halo else weight.shape[2] // 2, weight.shape[3] // 2)
    y: Tensor = _Conv.apply(_as_cudnn_takes_it(x), weight, layout, remake or x.detach)  # type: ignore[no-untyped-call]
    return y.permute(0, 2, 3, 1).contiguous()

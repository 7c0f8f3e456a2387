"""How far each stage of the fast path lies from eager PyTorch, forward and backward.

Through the whole network, bf16 alone moves gradients by a fifth, which would hide a real fault. So each stage is
compared alone, with float32 PyTorch on the very same inputs; what remains is the rounding of its outputs.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patchmill.train.kernels.conv import conv
from patchmill.train.kernels.folding import FOLDS, Fold
from patchmill.train.kernels.grid import LANES
from patchmill.train.kernels.norm_relu import norm_relu
from patchmill.train.kernels.pool import norm_relu_pool
from patchmill.train.kernels.stem import stem
from patchmill.train.network.bodies import Layer
from patchmill.train.network.descriptor_net import DescriptorNet
from patchmill.train.network.operations import standardise, wrapped
from patchmill.train.precision import convolutions, products

Cell = tuple[int, int]
Errors = dict[str, float]


def relative_error(found: Tensor, wanted: Tensor) -> float:
    return float(((found.double() - wanted.double()).norm() / wanted.double().norm()).detach())


def folded(x: Tensor, cell: Cell) -> Tensor:
    """From PyTorch's (N, C, H, W) to the fast path's (N, H / rows, W / columns, rows·columns·C)."""
    cells = x.reshape(*x.shape[:2], x.shape[2] // cell[0], cell[0], -1, cell[1])
    return cells.permute(0, 2, 4, 3, 5, 1).flatten(3).contiguous()


@contextmanager
def trial_conditions(device: torch.device) -> Iterator[None]:
    """True float32, gradients, and a fixed seed that leaves the caller's random state as it was."""
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        products(tf32=False),
        convolutions(tf32=False),
        torch.enable_grad(),
    ):
        torch.manual_seed(0)
        yield


def smooth_patches(count: int, channels: int, device: torch.device) -> Tensor:
    return F.interpolate(torch.rand(count, channels, 24, 24, device=device), 64, mode="bilinear")


def stage_errors(device: torch.device, dtype: torch.dtype, channels: int, patches: int, wrap: bool = False) -> Errors:
    """The relative error of every output, gradient and running statistic of every stage."""
    with trial_conditions(device):
        net = DescriptorNet(channels=channels, wrap=wrap).to(device)
        for norm in (module for module in net.modules() if isinstance(module, nn.BatchNorm2d)):
            nn.init.normal_(norm.weight, 0.5, 1.0)  # some negative, as training can make them
            nn.init.normal_(norm.bias, 0.0, 0.3)
        x = smooth_patches(patches, channels, device)
        stages = _stages(cast(list[Layer], list(net.body)), standardise(x) + 0.2, dtype)
        return {f"{stage}: {what}": error for stage, errors in stages for what, error in errors.items()}


def _stages(layers: list[Layer], x: Tensor, dtype: torch.dtype) -> Iterator[tuple[str, Errors]]:
    x = x.to(dtype).float()
    yield "layer 1", _stem(layers[0], x, dtype)
    x = layers[0](wrapped(x, layers[0].reach)).detach()
    for number, (layer, fold) in enumerate(zip(layers[1:], FOLDS, strict=True), 2):
        yield f"layer {number} convolution", _convolution(layer, fold, x, dtype)
        y = layer.conv(x).detach() + 0.2  # a mean that must be taken off
        yield f"layer {number} BatchNorm", _pooling(layer, y, dtype) if number == 6 else _norm(layer, fold, y, dtype)
        x = layer(x).detach()


def _stem(layer: Layer, x: Tensor, dtype: torch.dtype) -> Errors:
    def plain(x: Tensor, layer: Layer) -> Tensor:
        return folded(wrapped(layer.norm(layer.conv(wrapped(x, layer.reach))), layer.halo), (2, 2))

    return _compare(layer, x, None, dtype, lambda x, layer: stem(x, layer).values, plain, relu=True)


def _convolution(layer: Layer, fold: Fold, x: Tensor, dtype: torch.dtype) -> Errors:
    def fast(x: Tensor, layer: Layer) -> Tensor:
        assert x.shape[3] == LANES
        return conv(x, fold.weight(layer.conv.weight), fold.strides, layer.wrap)

    return _compare(layer, x, fold.inner, dtype, fast, lambda x, layer: folded(layer.conv(x), fold.outer))


def _norm(layer: Layer, fold: Fold, y: Tensor, dtype: torch.dtype) -> Errors:
    def fast(y: Tensor, layer: Layer) -> Tensor:
        return norm_relu(y, layer.norm, layer.wrap).values

    def plain(y: Tensor, layer: Layer) -> Tensor:
        return folded(wrapped(layer.norm(y), layer.halo), fold.outer)

    return _compare(layer, y, fold.outer, dtype, fast, plain, relu=True)


def _pooling(layer: Layer, y: Tensor, dtype: torch.dtype) -> Errors:
    def plain(y: Tensor, layer: Layer) -> Tensor:
        return folded(layer.norm(y), (1, 1)).max(1).values  # of equal rows the first wins, as in the kernel

    return _compare(layer, y, (1, 1), dtype, lambda y, layer: norm_relu_pool(y, layer.norm, 0.0), plain, relu=True)


def _compare(
    layer: Layer,
    x: Tensor,
    cell: Cell | None,
    dtype: torch.dtype,
    fast: Callable[[Tensor, Layer], Tensor],
    plain: Callable[[Tensor, Layer], Tensor],
    relu: bool = False,
) -> Errors:
    """`cell` is how `fast` wants `x` folded; None for the first layer, whose input has no gradient."""
    ours, theirs = copy.deepcopy(layer), copy.deepcopy(layer)
    x = x.to(dtype).float()
    x_fast = (x if cell is None else folded(x, cell)).to(dtype, copy=True).requires_grad_(cell is not None)
    found, before_relu = fast(x_fast, ours), plain(x.requires_grad_(), theirs)
    wanted = before_relu.relu() if relu else before_relu
    # Small near the ReLU's kink, where rounding rightly decides either way.
    gradient = ((torch.randn_like(wanted) + 0.1) * before_relu.detach().abs()).to(dtype)
    torch.autograd.backward([wanted, found], [gradient.to(torch.float32, copy=True), gradient])

    pairs = {"output": (found, wanted)}
    if cell is not None and x_fast.grad is not None and x.grad is not None:
        pairs["input's gradient"] = x_fast.grad, folded(x.grad, cell)
    for (name, parameter), other in zip(theirs.named_parameters(), ours.parameters(), strict=True):
        if parameter.grad is not None:
            pairs[f"gradient of {name}"] = torch.zeros_like(other) if other.grad is None else other.grad, parameter.grad
    if relu:
        pairs |= {name: (ours.get_buffer(name), buffer) for name, buffer in theirs.named_buffers()}
    return {name: relative_error(*pair) for name, pair in pairs.items()}

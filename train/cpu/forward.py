"""`DescriptorNet.forward` for the CPU: the same mathematics, with fewer multiplications and less traffic to memory."""

import ctypes
import platform
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from patchmill.train.cpu.fourier import fourier_conv
from patchmill.train.cpu.norm_relu import norm_relu
from patchmill.train.network.descriptor_net import DescriptorNet, Layer, blur_pool, standardise, unit_length, wrapped

FIRST_FOURIER_LAYER = 3
"""Before it, the maps are too large and the channels too few for a transform to pay."""
FEWEST_PATCHES = 64
"""A smaller batch cannot repay the weights' spectra."""


def cpu_forward(net: DescriptorNet, patches: Tensor) -> Tensor:
    """`net(patches)`, in training or evaluation mode."""
    if net.width == 1:  # with one channel the reference lays its maps out otherwise, and so its dropout
        return cast(Tensor, net(patches))
    net.check_input(patches)
    layers = cast(list[Layer], list(net.body))
    direct = layers[:FIRST_FOURIER_LAYER] if _fourier_pays(net, len(patches)) else layers

    x = standardise(patches).to(memory_format=torch.channels_last)
    for layer in direct:
        z = layer.conv(wrapped(x, layer.reach) if net.wrap else x).movedim(1, 3).contiguous()
        keep = layer is not direct[-1] and not net.wrap
        x = norm_relu(z.flatten(0, 1).unsqueeze(3), layer.norm, keep=keep).view_as(z).movedim(3, 1)
        x = blur_pool(x, net.wrap) if layer.blur else x

    if direct is not layers:
        x = _transposed(x.movedim(1, 3), 1)
        for layer in layers[len(direct) :]:
            z = fourier_conv(x, layer.conv.weight, layer.conv.stride[0], net.wrap)
            x = norm_relu(z.flatten(0, 1).unsqueeze(1), layer.norm, keep=False).view_as(z)
        x = _transposed(x, 3).movedim(3, 1)

    x = net.dropout(x)  # laid out as in the reference, so that a seed drops the same values
    x = F.max_pool2d(x, (x.shape[2], 1)) if net.head == "max" else net.pool(x)
    x = F.linear(x.flatten(1), net.project.weight.flatten(1))
    return unit_length(net.norm(x[:, :, None, None]).flatten(1))


def _fourier_pays(net: DescriptorNet, patches: int) -> bool:
    """A 3×3 kernel has too little to save, and `blur_pool` keeps the maps large."""
    return not net.blur_pool and cast(Layer, net.body[0]).reach > 1 and patches >= FEWEST_PATCHES


def _transposed(x: Tensor, dimensions: int) -> Tensor:
    """Move the first dimensions to the end, in memory too. PyTorch is quick at that only for a matrix."""
    matrix: Tensor = _Transpose.apply(x.flatten(dimensions).flatten(0, dimensions - 1))  # type: ignore[no-untyped-call]
    return matrix.view(*x.shape[dimensions:], *x.shape[:dimensions])


class _Transpose(torch.autograd.Function):
    """Autograd's own would hand back a strided gradient, which slows every pass over it."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        return matrix.T.contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.T.contiguous()


def keep_freed_memory() -> None:
    """Have glibc keep what a step frees, so that the next need not fault it in again. It affects the whole process."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 2**30)
        # Larger blocks still go back to the system, so that they cannot fragment the heap. Old glibc stops at 32 MiB.
        mallopt(mmap_threshold, 128 * 2**20) or mallopt(mmap_threshold, 32 * 2**20)

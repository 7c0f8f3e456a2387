"""`DescriptorNet.forward` for the CPU: the same mathematics, with fewer multiplications and less traffic to memory."""

import ctypes
import platform
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from patchmill.train.cpu_fourier import fourier_conv, linear_map
from patchmill.train.cpu_norm import norm_relu
from patchmill.train.network import DescriptorNet, Layer, standardise, unit_length, wrapped

DIRECT_LAYERS = 3
"""Up to here, the maps are too large and the channels too few for a Fourier transform to pay."""


def cpu_path_applies(net: DescriptorNet, patches: int) -> bool:
    """Whether the CPU path takes a batch of so many patches. A small one cannot repay the weights' spectra."""
    return not net.blur_pool and patches >= 4 * net.width


def cpu_forward(net: DescriptorNet, patches: Tensor) -> Tensor:
    """`net(patches)`, with the same dropout for the same seed. Where the path does not apply, it is just that."""
    if not cpu_path_applies(net, len(patches)):
        return cast(Tensor, net(patches))
    net.check_input(patches)
    layers = cast(list[Layer], list(net.body))

    x = standardise(patches).to(memory_format=torch.channels_last)
    for layer in layers[:DIRECT_LAYERS]:
        z = layer.conv(wrapped(x, layer.reach) if net.wrap else x).movedim(1, 3).contiguous()
        x = norm_relu(z.flatten(0, 1).unsqueeze(3), layer.norm).view_as(z).movedim(3, 1)

    x = _transposed(x.movedim(1, 3), 1)  # (rows, columns, channels, N)
    for layer in layers[DIRECT_LAYERS:]:
        z = fourier_conv(x, layer.conv.weight, layer.conv.stride[0], net.wrap)
        x = norm_relu(z.flatten(0, 1).unsqueeze(1), layer.norm).view_as(z)

    x = net.dropout(_transposed(x, 3).movedim(3, 1))
    x = F.max_pool2d(x, (x.shape[2], 1)) if net.head == "max" else net.pool(x)
    x = F.linear(x.flatten(1), net.project.weight.flatten(1))
    return unit_length(net.norm(x[:, :, None, None]).flatten(1))


def _transposed(x: Tensor, dimensions: int) -> Tensor:
    """Move the first dimensions to the end, in memory too, and the gradient's back. Only a matrix is quick at it."""

    def transpose(matrix: Tensor) -> Tensor:
        return matrix.T.contiguous()

    matrix = x.flatten(dimensions).flatten(0, dimensions - 1)
    return linear_map(matrix, transpose, transpose).view(*x.shape[dimensions:], *x.shape[:dimensions])


def keep_freed_memory() -> None:
    """Have glibc keep what a step frees, so that the next need not fault it in again. It affects the whole process."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 2**30)
        # Larger blocks still go back to the system, so that they cannot fragment the heap. Old glibc stops at 32 MiB.
        mallopt(mmap_threshold, 128 * 2**20) or mallopt(mmap_threshold, 32 * 2**20)

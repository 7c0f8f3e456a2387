"""`DescriptorNet.forward`, on the fast path. It reads and updates that network's own parameters and statistics."""

from typing import cast

import torch
from torch import Tensor

from patchmill.train.kernels.conv import conv
from patchmill.train.kernels.folding import FOLDS
from patchmill.train.kernels.norm_relu import norm_relu
from patchmill.train.kernels.pool import norm_relu_pool
from patchmill.train.kernels.stem import stem
from patchmill.train.network.bodies import Layer
from patchmill.train.network.descriptor_net import DescriptorNet
from patchmill.train.network.operations import standardise, unit_length


def fast_forward(net: DescriptorNet, patches: Tensor, dtype: torch.dtype, recompute: bool = False) -> Tensor:
    """`recompute` keeps only the convolutions' outputs for the backward pass, which more than halves the memory."""
    net.check_input(patches)
    first, *rest = cast(list[Layer], list(net.body))
    x, remake = stem(standardise(patches).to(dtype).contiguous(), first)
    for layer, fold in zip(rest, FOLDS, strict=True):
        x = conv(x, fold.weight(layer.conv.weight), fold.strides, net.wrap, remake if recompute else None)
        if layer is not rest[-1]:
            x, remake = norm_relu(x, layer.norm, net.wrap)
    if net.head == "max":
        x = norm_relu_pool(x, rest[-1].norm, net.dropout.p if net.dropout.training else 0.0)
    else:
        features = norm_relu(x, rest[-1].norm).values.permute(0, 3, 1, 2)
        with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
            x = net.pool(net.dropout(features)).permute(0, 2, 3, 1)
    x = x.flatten(1).to(dtype) @ net.project.weight.permute(0, 2, 3, 1).flatten(1).T.to(dtype)
    return unit_length(net.norm(x.float()[:, :, None, None]).flatten(1))

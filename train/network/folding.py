"""A trained network with its BatchNorms folded into its convolutions, for inference."""

import copy
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from patchmill.train.network.descriptor_net import DescriptorNet, Layer, standardise, unit_length


class FoldedNet(DescriptorNet):
    """What `fold` makes. It has neither BatchNorm nor dropout, so its mode does not matter."""

    def forward(self, patches: Tensor) -> Tensor:
        self.check_input(patches)
        x = self.body(standardise(patches).to(memory_format=torch.channels_last))
        return unit_length(self.project(self.pool(x)).to(self.project.weight.dtype).flatten(1))


def fold(net: DescriptorNet) -> FoldedNet:
    """A frozen copy that gives the descriptors which `net` gives in evaluation mode."""
    folded = object.__new__(FoldedNet)  # its constructor would draw weights, only for them to be replaced
    vars(folded).update(vars(copy.deepcopy(net).eval()))
    for layer in cast(list[Layer], list(folded.body)):
        layer.conv = fuse_conv_bn_eval(layer.conv, layer.norm)
        layer.add_module("norm", nn.Identity())
    folded.project = fuse_conv_bn_eval(folded.project, folded.norm)
    del folded.norm, folded.dropout
    return folded.eval().requires_grad_(False)

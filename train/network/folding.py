"""Any trained network with its BatchNorms folded into the convolutions before them, for inference."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from patchmill.train.network.base import Network
from patchmill.train.network.descriptor_net import DescriptorNet

Net = TypeVar("Net", bound=Network)


@torch.no_grad()
def fold(net: Net) -> Net:
    """A frozen copy, on the CPU, that gives the descriptors which `net` gives in evaluation mode."""
    plain = copy.deepcopy(net).cpu().eval().requires_grad_(False)
    folded = copy.deepcopy(plain)
    patches = torch.rand(2, net.channels, *net.size, generator=torch.Generator().manual_seed(0))
    patches = patches.to(next(net.parameters(), patches).dtype)
    for conv, norm in _pairs(folded, patches):
        fused = fuse_conv_bn_eval(folded.get_submodule(conv), folded.get_submodule(norm))  # type: ignore[type-var, arg-type]
        folded.set_submodule(conv, fused)
        folded.set_submodule(norm, nn.Identity())
    if isinstance(folded, DescriptorNet):  # its maps lie so; in another network, a `view` might then fail
        folded.body.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    try:  # a convolution's output may have had a second use, or a BatchNorm's attributes a reader
        return folded.eval() if torch.allclose(folded(patches), plain(patches), atol=1e-4, rtol=0) else plain
    except AttributeError:
        return plain


def _pairs(net: Network, patches: Tensor) -> list[tuple[str, str]]:
    """The names of each convolution and the BatchNorm that takes its output as it is."""
    names, outputs, pairs = {module: name for name, module in net.named_modules()}, {}, {}

    def watch(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if type(module) is nn.Conv2d:
            outputs[output] = module
        elif type(module) is nn.BatchNorm2d and module.track_running_stats and inputs[0] in outputs:
            pairs[outputs[inputs[0]]] = module

    hooks = [module.register_forward_hook(watch) for module in names]
    net(patches)
    for hook in hooks:
        hook.remove()
    return [(names[conv], names[norm]) for norm, conv in {norm: conv for conv, norm in pairs.items()}.items()]

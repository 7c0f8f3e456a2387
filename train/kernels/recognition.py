"""Whether a network is what the kernels compute: the same operators on the same values, in the same order.

So an edit to a layer, a hook on one, or a subclass sends the network to eager PyTorch, and is never ignored.
"""

import copy
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from patchmill.train.network.base import Network
from patchmill.train.network.descriptor_net import DescriptorNet
from patchmill.train.network.operations import channels_last, standardise, unit_length, wrapped

LAYERS = (32, 1), (32, 1), (64, 2), (64, 1), (128, 2), (128, 1)
"""Each 5×5 convolution's channels and stride."""


def unrecognised(net: Network) -> str | None:
    """Why the fast path cannot serve `net`."""
    if not isinstance(net, DescriptorNet):
        return "the fast path is for Patchmill's own network"
    shapes = [(weight.shape[0], *weight.shape[2:]) for weight in net.body.parameters() if weight.ndim > 1]
    if (shapes, net.size, net.blur_pool) != ([(channels, 5, 5) for channels, _ in LAYERS], (64, 64), False):
        return "the fast path is for the recipe's body at --width 32 on 64×64 patches, without --blur-pool"
    net = copy.deepcopy(net).cpu().float()
    for training in True, False:
        try:
            ours, theirs = (_operators(run, net.train(training)) for run in (partial(_as_the_kernels, net), net))
        except AttributeError as error:
            return f"the network has been changed: {error}"
        for computed, wanted in zip_longest(ours, theirs, fillvalue="nothing("):
            if computed != wanted:
                computed, wanted = computed.partition("(")[0], wanted.partition("(")[0]
                how = f"{wanted} where they have {computed}" if computed != wanted else f"another {wanted} than theirs"
                return f"the network has been changed from what the kernels compute: it has {how}"
    return None


def _as_the_kernels(net: Any, patches: Tensor) -> Tensor:
    x, halo = standardise(patches), 2 * net.wrap
    for layer, (_, stride) in zip(net.body, LAYERS, strict=True):
        x = wrapped(x, halo)
        if layer is net.body[0]:
            x = channels_last(x)
        x = F.conv2d(x, layer.conv.weight, None, stride, (2 - halo, 2))
        x = torch.nn.BatchNorm2d.forward(layer.norm, x).relu_()
    x = F.dropout(x, net.dropout.p, net.training)
    x = x.amax(2, keepdim=True) if net.head == "max" else net.pool(x)
    return unit_length(net.norm(F.conv2d(x, net.project.weight)).flatten(1))


def _operators(run: Callable[[Tensor], Tensor], net: Network) -> list[str]:
    """Each operator with its arguments. Weights go by their names, and other tensors by their order of appearance."""
    names: dict[Tensor, object] = {tensor: name for name, tensor in net.state_dict(keep_vars=True).items()}
    found = []

    class Recording(TorchDispatchMode):  # type: ignore[no-untyped-call]
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = operator(*args, **kwargs or {})
            values = tree_map_only(Tensor, lambda tensor: names.setdefault(tensor, len(names)), (args, kwargs, result))
            found.append(f"{operator.overloadpacket.__name__}{values}")
            return result

    patches = torch.zeros(2, net.channels, *net.size)
    with torch.no_grad(), torch.random.fork_rng(devices=[]), Recording():  # type: ignore[no-untyped-call]
        run(patches)
    return found

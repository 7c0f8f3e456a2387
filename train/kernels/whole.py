"""How far `fast_forward` lies from the network's own forward pass, and whether its dropout is dropout.

`agreement.py` compares each stage with what it is meant to compute. This shows that the network computes that too.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from patchmill.train.kernels.agreement import Errors, relative_error, smooth_patches, trial_conditions
from patchmill.train.kernels.forward import fast_forward
from patchmill.train.kernels.grid import LANES
from patchmill.train.kernels.pool import SIDE, norm_relu_pool
from patchmill.train.network.descriptor_net import DescriptorNet

RATE = 0.25


def network_errors(device: torch.device, dtype: torch.dtype, patches: int, **design: Any) -> Errors:
    """Relative to the float32 network: in training, in evaluation, and how far dropout moves the descriptors."""
    with trial_conditions(device):
        plain = DescriptorNet(dropout=0, **design).to(device)
        for norm in (module for module in plain.modules() if isinstance(module, nn.BatchNorm2d)):
            norm.momentum = 1  # so that one batch settles the statistics for evaluation
        fast, x = copy.deepcopy(plain), smooth_patches(patches, plain.channels, device)
        pull = torch.randn(patches, plain.norm.num_features, device=device)
        ours = _behaviour(fast, partial(fast_forward, fast, x, dtype, recompute=True), pull)
        theirs = _behaviour(plain, partial(plain, x), pull)
        return {name: relative_error(ours[name], theirs[name]) for name in theirs}


def _behaviour(net: DescriptorNet, forward: Callable[[], Tensor], pull: Tensor) -> dict[str, Tensor]:
    trained = forward()
    gradients = torch.autograd.grad(trained, list(net.parameters()), pull, materialize_grads=True)
    with torch.no_grad():
        net.eval().dropout.p = RATE
        evaluated = forward()
        net.dropout.train()
        moved = (forward() - evaluated).norm()
    return {
        "descriptors in training": trained,
        "descriptors in evaluation": evaluated,
        "gradients": nn.utils.parameters_to_vector(gradient.contiguous() for gradient in gradients),
        "effect of dropout": moved,
    }


def dropout_errors(device: torch.device, dtype: torch.dtype, patches: int) -> Errors:
    """Each column has two live rows, the first higher, so the maximum shows which of them were dropped."""
    with trial_conditions(device):
        norm, column = nn.BatchNorm2d(LANES, eps=1e-12).to(device).eval(), torch.arange(SIDE, device=device)
        row = column[:, None, None]
        y = torch.where(row == column[:, None], 2.0, torch.where(row == (column[:, None] + 1) % SIDE, 1.0, -1.0))
        y = y.expand(patches, SIDE, SIDE, LANES).to(dtype).contiguous().requires_grad_()

        def pooled(seed: int) -> Tensor:
            torch.manual_seed(seed)
            return norm_relu_pool(y, norm, RATE)

        found, again, other = pooled(0), pooled(0), pooled(1)
        (gradient,) = torch.autograd.grad(found, y, torch.ones_like(found))
    winner = (found.detach().float() * (1 - RATE)).round()
    first = winner == 2

    def share_is_off(events: Tensor, chance: float) -> float:
        """Beyond five deviations, which chance never reaches."""
        luck = 5 * (chance * (1 - chance) / events.numel()) ** 0.5
        return max(0.0, abs(float(events.float().mean()) - chance) - luck)

    return {
        "rate": share_is_off(first, 1 - RATE),
        "independence of rows": share_is_off(winner == 0, RATE**2),
        "independence of patches": share_is_off(first[1:] & first[:-1], (1 - RATE) ** 2),
        "independence of seeds": share_is_off(first & (other * (1 - RATE) > 1.5), (1 - RATE) ** 2),
        "repeating a seed": relative_error(again, found),
        "scale": relative_error(found, winner / (1 - RATE)),
        "gradient": relative_error(gradient, (y == winner[:, None]) / (1 - RATE)),
    }

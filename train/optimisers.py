"""The optimisers that the settings name, and their state as a checkpoint holds it."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from patchmill.train.settings import Settings

MOMENTUM = 0.95
QUINTIC = 3.4445, -4.7750, 2.0315
"""Five rounds of this polynomial bring singular values from a thousandth and more to about 1."""
MUON_PACE = 20
"""Muon's learning rate over AdamW's."""

State = dict[int, dict[str, Tensor]]
"""By each trained parameter's position in the network."""


def make_optimisers(net: nn.Module, settings: Settings, dtype: torch.dtype) -> dict[Optimizer, float]:
    """Each comes with its pace, the factor on the run's learning rate."""
    parameters = _trained(net)
    shared: dict[str, Any] = {"lr": settings.learning_rate, "weight_decay": settings.weight_decay}
    if settings.optimizer == "sgd":
        sgd = torch.optim.SGD(parameters, momentum=0.9, fused=True, **shared)
        for parameter in parameters:  # fused SGD would leave these uninitialised if the first step is skipped
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return {sgd: 1}
    paces: dict[Optimizer, float] = {}
    if settings.optimizer == "muon" and (kernels := [p for p in parameters if p.ndim > 1]):
        paces[Muon(kernels, dtype=dtype, **shared)] = MUON_PACE
        parameters = [p for p in parameters if p.ndim <= 1]
    if parameters:
        paces[torch.optim.AdamW(parameters, fused=True, **shared)] = 1
    return paces


def state_of(optimisers: Iterable[Optimizer], net: nn.Module) -> State:
    states = {parameter: state for optimiser in optimisers for parameter, state in optimiser.state.items()}
    return {n: states[parameter] for n, parameter in enumerate(_trained(net)) if parameter in states}


def load_state(optimisers: Iterable[Optimizer], net: nn.Module, state: State) -> None:
    parameters = _trained(net)
    states = {parameters[n]: values for n, values in state.items()}
    for optimiser in optimisers:
        own = {n: states[p] for n, p in enumerate(optimiser.param_groups[0]["params"]) if p in states}
        optimiser.load_state_dict(optimiser.state_dict() | {"state": own})


def _trained(net: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in net.parameters() if parameter.requires_grad]


def orthogonalised(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Each matrix with its singular values near 1, by Newton–Schulz iteration.

    They go through it as one batch, padded with zeros, which stay zeros and change nothing.
    """
    wide = [matrix.T if len(matrix) > matrix.shape[1] else matrix for matrix in matrices]
    x = wide[0].new_zeros(len(wide), max(map(len, wide)), max(matrix.shape[1] for matrix in wide))
    for padded, matrix in zip(x, wide, strict=True):
        padded[: len(matrix), : matrix.shape[1]] = matrix
    a, b, c = QUINTIC
    x /= torch.linalg.matrix_norm(x, keepdim=True) + 1e-7
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    upright = (padded if own is matrix else padded.T for padded, own, matrix in zip(x, wide, matrices, strict=True))
    return [padded[: len(matrix), : matrix.shape[1]] for padded, matrix in zip(upright, matrices, strict=True)]


def _shape_by_shape(matrices: Sequence[Tensor]) -> list[Tensor]:
    runs = (list(run) for _, run in groupby(matrices, lambda matrix: matrix.shape))
    return [update for run in runs for update in orthogonalised(run)]


class Muon(Optimizer):
    """Muon (Jordan et al. 2024): momentum, made orthogonal, so that every direction of a kernel learns at one pace.

    torch's own takes only matrices, and cannot skip a step without asking the GPU whether to.
    """

    found_inf: Tensor
    """As for torch's fused optimisers: where it is not zero, the step changes nothing."""

    def __init__(self, kernels: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        """`dtype` is that of the iteration on a CPU, where it is a tenth of a small network's step."""
        self.dtype = dtype
        super().__init__(kernels, {"lr": lr, "weight_decay": weight_decay})
        for kernel in self.param_groups[0]["params"]:
            self.state[kernel]["momentum_buffer"] = torch.zeros_like(kernel)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,), skip = self.param_groups, self.found_inf > 0
        kernels = [kernel for kernel in group["params"] if kernel.grad is not None]
        if not kernels:
            return
        gradients, momenta = [k.grad for k in kernels], [self.state[k]["momentum_buffer"] for k in kernels]
        for momentum, new in zip(momenta, torch._foreach_lerp(momenta, gradients, 1 - MOMENTUM), strict=True):
            torch.where(skip, momentum, new, out=momentum)
        ahead = [matrix.flatten(1) for matrix in torch._foreach_lerp(gradients, momenta, MOMENTUM)]
        # So small a product costs a GPU its launch, and a CPU its arithmetic, which padding would treble.
        updates = orthogonalised(ahead) if skip.is_cuda else _shape_by_shape([m.to(self.dtype) for m in ahead])
        decayed = torch._foreach_mul(kernels, 1 - group["lr"] * group["weight_decay"])
        for kernel, moved, update in zip(kernels, decayed, updates, strict=True):
            rate = group["lr"] * max(1, len(update) / update.shape[1]) ** 0.5
            torch.where(skip, kernel, moved.sub_(update.reshape(kernel.shape), alpha=rate), out=kernel)

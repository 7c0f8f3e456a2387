"""The optimisers that the settings name, and their state as a checkpoint holds it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from patchmill.train.muon import Muon
from patchmill.train.settings import Settings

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

"""The optimiser that the settings name, behind one face: a learning rate in, and a step that may be skipped."""

from typing import Any

import torch
from torch import Tensor, nn

from patchmill.train.muon import Muon
from patchmill.train.settings import Settings

MUON_PACE = 20
"""Muon's learning rate over AdamW's."""

State = dict[int, dict[str, Tensor]]


class Optimisers:
    def __init__(self, net: nn.Module, settings: Settings, dtype: torch.dtype) -> None:
        self._parameters = parameters = [p for p in net.parameters() if p.requires_grad]
        shared: dict[str, Any] = {"lr": settings.learning_rate, "weight_decay": settings.weight_decay}
        self._paces: dict[torch.optim.Optimizer, float] = {}
        if settings.optimizer == "muon" and (kernels := [p for p in parameters if p.ndim > 1]):
            self._paces[Muon(kernels, dtype=dtype, **shared)] = MUON_PACE
            parameters = [p for p in parameters if p.ndim <= 1]
        if settings.optimizer == "sgd":
            sgd = torch.optim.SGD(parameters, momentum=0.9, fused=True, **shared)
            for parameter in parameters:  # fused SGD would leave these uninitialised if the first step is skipped
                sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
            self._paces[sgd] = 1
        elif parameters:
            self._paces[torch.optim.AdamW(parameters, fused=True, **shared)] = 1

    def step(self, learning_rate: float, skip: Tensor) -> None:
        for optimiser, pace in self._paces.items():
            optimiser.param_groups[0]["lr"] = pace * learning_rate
            # GradScaler's protocol: an optimiser that finds this set changes neither weights nor its own state.
            optimiser.found_inf = skip.float()  # type: ignore[attr-defined]
            optimiser.step()
            optimiser.zero_grad()

    def state(self) -> State:
        """By each parameter's position in the network."""
        states = {parameter: state for optimiser in self._paces for parameter, state in optimiser.state.items()}
        return {n: states[parameter] for n, parameter in enumerate(self._parameters) if parameter in states}

    def load(self, state: State) -> None:
        states = {self._parameters[n]: values for n, values in state.items()}
        for optimiser in self._paces:
            own = {n: states[p] for n, p in enumerate(optimiser.param_groups[0]["params"]) if p in states}
            optimiser.load_state_dict(optimiser.state_dict() | {"state": own})

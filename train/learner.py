"""One step of training. It never waits for the GPU, not even to decide whether the step counts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from patchmill.pipeline import Batch, chance
from patchmill.train.engine import Engine
from patchmill.train.loss import supcon_loss
from patchmill.train.settings import Settings


@dataclass(frozen=True)
class Outcome:
    """What a step found, on its way to the host."""

    step: int
    """Counted from 1."""
    learning_rate: float
    _values: Tensor
    _arrived: torch.cuda.Event | None

    def read(self) -> tuple[float, float] | None:
        """The loss and the gradient's norm; None if the step was skipped. Waits for this step, but no later one."""
        if self._arrived is not None:
            self._arrived.synchronize()
        loss, gradient_norm, skipped = self._values.tolist()
        return None if skipped else (loss, gradient_norm)


class Learner:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.engine, self.settings = engine, settings
        self.parameters, self.statistics = list(engine.net.parameters()), list(engine.net.buffers())
        shared: dict[str, Any] = {"lr": settings.learning_rate, "weight_decay": settings.weight_decay, "fused": True}
        self.optimizer: torch.optim.Optimizer
        if settings.optimizer == "adamw":
            self.optimizer = torch.optim.AdamW(self.parameters, **shared)
        else:
            self.optimizer = torch.optim.SGD(self.parameters, momentum=0.9, **shared)
            for parameter in self.parameters:  # fused SGD would leave these uninitialised if the first step is skipped
                self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def load_optimizer(self, state: dict[int, dict[str, Tensor]]) -> None:
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})

    def step(self, batch: Batch) -> Outcome:
        settings = self.settings
        assert settings.steps is not None
        torch.manual_seed(chance.key(settings.seed, "dropout", batch.step))
        self.optimizer.param_groups[0]["lr"] = rate = settings.learning_rate * (1 - batch.step / settings.steps)
        before = [statistic.clone() for statistic in self.statistics]

        self.engine.net.train()
        descriptors = self.engine(batch.patches)
        loss = supcon_loss(
            descriptors, batch.labels, settings.temperature, labelled=settings.identities * settings.views
        )
        torch.autograd.backward(loss)

        with torch.no_grad():
            gradient_norm = torch.nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
            statistics = torch.cat([statistic for statistic in self.statistics if statistic.is_floating_point()])
            skip = ~(loss + gradient_norm + statistics.sum()).isfinite()
            # GradScaler's protocol: a fused optimiser that finds this set changes neither weights nor its own state.
            self.optimizer.found_inf = skip.float()  # type: ignore[attr-defined]
            self.optimizer.step()
            self.optimizer.zero_grad()
            for statistic, old in zip(self.statistics, before, strict=True):
                torch.where(skip, old, statistic, out=statistic)
            values = torch.stack([loss, gradient_norm, skip.float()]).to("cpu", non_blocking=True)
        return Outcome(
            batch.step + 1, rate, values, torch.cuda.current_stream().record_event() if loss.is_cuda else None
        )

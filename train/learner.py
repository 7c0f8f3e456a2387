"""One step of training. It never waits for the GPU, not even to decide whether the step counts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from patchmill.pipeline import Batch, chance
from patchmill.pipeline.augment import AUGMENTATIONS
from patchmill.train.checkpoint import Checkpoint
from patchmill.train.engine import Engine
from patchmill.train.job.ranks import ALONE, Ranks
from patchmill.train.loss import supcon_loss
from patchmill.train.network import unit_length
from patchmill.train.normalisation import share_statistics
from patchmill.train.optimisers import Optimisers
from patchmill.train.settings import Settings
from patchmill.train.tiled_loss import tiled_loss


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
    """Each rank describes its share of the batch. All then see every descriptor, and share out the anchors."""

    def __init__(
        self, engine: Engine, settings: Settings, ranks: Ranks = ALONE, last: Checkpoint | None = None
    ) -> None:
        self.engine, self.settings, self.ranks = engine, settings, ranks
        share_statistics(engine.net, ranks, settings.batch_size)
        self.parameters, self.statistics = list(engine.net.parameters()), list(engine.net.buffers())
        self.optimisers = Optimisers(engine.net, settings)
        if last is not None:
            engine.net.load_state_dict(last.model)  # now in the engine's precision
            self.optimisers.load(last.optimizer)

    def step(self, batch: Batch) -> Outcome:
        assert self.settings.steps is not None
        rate = self.settings.learning_rate * (1 - batch.step / self.settings.steps)
        before = [statistic.clone() for statistic in self.statistics]
        loss = self.loss(batch)
        torch.autograd.backward(loss)

        with torch.no_grad():
            gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
            self.ranks.sum_each(gradients)
            gradient_norm = torch.nn.utils.get_total_norm(gradients)
            statistics = torch.cat([statistic for statistic in self.statistics if statistic.is_floating_point()])
            skip = ~(loss + gradient_norm + statistics.sum()).isfinite()
            self.optimisers.step(rate, skip)
            for statistic, old in zip(self.statistics, before, strict=True):
                torch.where(skip, old, statistic, out=statistic)
            values = torch.stack([loss, gradient_norm, skip.to(loss.dtype)]).to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream().record_event() if loss.is_cuda else None
        return Outcome(batch.step + 1, rate, values, arrived)

    def loss(self, batch: Batch) -> Tensor:
        settings, patches, first_row = self.settings, batch.patches, self.ranks.share(len(batch.labels)).start
        if settings.augment != "none":
            patches = AUGMENTATIONS[settings.augment](patches, settings.seed, batch.step, first_row)
        torch.manual_seed(chance.key(settings.seed, "dropout", batch.step) ^ first_row)
        self.engine.net.train()
        descriptors = self.ranks.gather(self.engine(patches), len(batch.labels))
        labelled = settings.identities * settings.views
        if self.ranks.size > 1:
            return tiled_loss(unit_length(descriptors), batch.labels[:labelled], settings.temperature, self.ranks)
        return supcon_loss(descriptors, batch.labels, settings.temperature, labelled=labelled)

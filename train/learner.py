"""One step of training. It never waits for the GPU, not even to decide whether the step counts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from patchmill.pipeline import Batch
from patchmill.pipeline.augment import AUGMENTATIONS
from patchmill.pipeline.sampling import chance
from patchmill.train.engine import Engine
from patchmill.train.job.normalisation import share_statistics
from patchmill.train.job.ranks import ALONE, Ranks
from patchmill.train.loss import supcon_loss
from patchmill.train.network.descriptor_net import unit_length
from patchmill.train.optimisers import Optimisers
from patchmill.train.run.checkpoint import Checkpoint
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
        self.parameters, buffers = list(engine.net.parameters()), list(engine.net.buffers())
        self.statistics = [[b for b in buffers if b.dtype == dtype] for dtype in {buffer.dtype for buffer in buffers}]
        """The buffers by type, so that a skipped step can put them all back in a few launches."""
        self.optimisers = Optimisers(engine.net, settings)
        if last is not None:
            engine.net.load_state_dict(last.model)  # now in the engine's precision
            self.optimisers.load(last.optimizer)

    def step(self, batch: Batch) -> Outcome:
        assert self.settings.steps is not None
        rate = self.settings.learning_rate * (1 - batch.step / self.settings.steps)
        before = list(map(parameters_to_vector, self.statistics))
        descriptors = self.describe(batch)
        with tensor_float32(self.engine):
            loss = self.loss(descriptors, batch.labels)
            torch.autograd.backward(loss)

        with torch.no_grad():
            gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
            self.ranks.sum_each(gradients)
            gradient_norm = torch.nn.utils.get_total_norm(gradients)
            after = list(map(parameters_to_vector, self.statistics))
            skip = ~sum((vector.sum() for vector in after), loss + gradient_norm).isfinite()
            self.optimisers.step(rate, skip)
            for buffers, old, new in zip(self.statistics, before, after, strict=True):
                _fill_from(torch.where(skip, old, new), buffers)
            values = torch.stack([loss, gradient_norm, skip.to(loss.dtype)]).to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream().record_event() if loss.is_cuda else None
        return Outcome(batch.step + 1, rate, values, arrived)

    def describe(self, batch: Batch) -> Tensor:
        """The whole batch's descriptors, of which this rank computes its share."""
        settings, patches, first_row = self.settings, batch.patches, self.ranks.share(len(batch.labels)).start
        if settings.augment != "none":
            patches = AUGMENTATIONS[settings.augment](patches, settings.seed, batch.step, first_row)
        torch.manual_seed(chance.key(settings.seed, "dropout", batch.step) ^ first_row)
        self.engine.net.train()
        return self.ranks.gather(self.engine(patches), len(batch.labels))

    def loss(self, descriptors: Tensor, labels: Tensor) -> Tensor:
        labelled, temperature = self.settings.identities * self.settings.views, self.settings.temperature
        if self.ranks.size > 1:
            return tiled_loss(unit_length(descriptors), labels[:labelled], temperature, self.ranks)
        return supcon_loss(descriptors, labels, temperature, labelled=labelled)


@contextmanager
def tensor_float32(engine: Engine) -> Iterator[None]:
    """Let the loss's products use tensor cores, where the descriptors come from bf16, which is coarser still."""
    products = torch.backends.cuda.matmul
    usual, products.allow_tf32 = products.allow_tf32, engine.device.type == "cuda" and engine.dtype == torch.bfloat16
    try:
        yield
    finally:
        products.allow_tf32 = usual


def _fill_from(vector: Tensor, buffers: list[Tensor]) -> None:
    pieces = torch.split(vector, [buffer.numel() for buffer in buffers])
    torch._foreach_copy_(buffers, [piece.view_as(buffer) for piece, buffer in zip(pieces, buffers, strict=True)])

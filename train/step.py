"""One training step, from a batch to new weights. It never waits for the GPU."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from patchmill.pipeline import Batch
from patchmill.pipeline.augment import AUGMENTATIONS, Augmenter
from patchmill.pipeline.sampling import chance
from patchmill.train.engine import Engine
from patchmill.train.job.normalisation import share_statistics
from patchmill.train.job.ranks import ALONE, Ranks
from patchmill.train.loss import LOSSES, Loss
from patchmill.train.network.operations import averaged_down, with_channels
from patchmill.train.optimisers import make_optimisers
from patchmill.train.precision import products
from patchmill.train.run.migration import RETIRED_AUGMENTATIONS
from patchmill.train.settings import Settings
from patchmill.train.tiling import shared_among

Radii = tuple[float, float] | None


class Trainer:
    """`radii` are the corpus's. `loss` is needed only where it is a user's own."""

    def __init__(
        self, engine: Engine, settings: Settings, radii: Radii = None, ranks: Ranks = ALONE, loss: Loss | None = None
    ) -> None:
        self.engine, self.net, self.settings, self.ranks = engine, engine.net, settings, ranks
        self.loss = loss or LOSSES[settings.loss]
        share_statistics(self.net, ranks, settings.batch_size)
        self.augmenter = _augmenter(engine, settings, radii)
        self.optimisers = make_optimisers(self.net, settings, engine.dtype)
        blended = _weights(self.net) if settings.init and settings.blend else {}
        self.first_model = {name: values.to("cpu", copy=True) for name, values in blended.items()}
        self._statistics = _running_statistics(self.net)
        self._forward: Callable[[Batch, Tensor | None], Tensor] = self.forward
        self._explaining: Callable[[], AbstractContextManager[None]] = nullcontext
        if engine.compiled:
            from patchmill.train.kernels.compiled import compiled, explaining_failure  # imports the compiler

            self._forward, self._explaining = compiled(self.forward, "the step"), explaining_failure

    def step(self, batch: Batch) -> Tensor:
        """The loss, the gradient's norm, and 1 if the step was skipped. A step that is not finite leaves no trace."""
        statistics_before = [parameters_to_vector(group) for group in self._statistics]
        loss = self.backward(batch).detach()

        gradients = [parameter.grad for parameter in self.net.parameters() if parameter.grad is not None]
        self.ranks.sum_each(gradients)
        gradient_norm = torch.nn.utils.get_total_norm(gradients)
        skip = _restore_unless_finite(self._statistics, statistics_before, loss + gradient_norm)

        for optimiser, pace in self.optimisers.items():
            optimiser.param_groups[0]["lr"] = pace * self.settings.learning_rate_at(batch.step)
            # GradScaler's protocol: an optimiser that finds this set changes neither weights nor its own state.
            optimiser.found_inf = skip.float()  # type: ignore[attr-defined]
            optimiser.step()
            optimiser.zero_grad()
        if self.first_model and batch.step + 1 == self.settings.steps:
            self._blend()
        return torch.stack([loss, gradient_norm, skip.to(loss.dtype)])

    def backward(self, batch: Batch) -> Tensor:
        """The loss. This rank's part of its gradient is left on the network's parameters."""
        seed, rows = self.settings.seed, self.ranks.share(len(batch.labels))
        changes = self.augmenter.draw(seed, batch.step, rows) if self.augmenter else None
        torch.manual_seed(chance.key(seed, "dropout", batch.step) ^ rows.start)
        self.net.train()
        # Float32 products may use the tensor cores where the network computes in bf16, which is coarser still.
        tf32 = self.engine.device.type == "cuda" and self.engine.dtype == torch.bfloat16
        with products(tf32=tf32), self.engine.convolving(), shared_among(self.ranks), self._explaining():
            loss = self._forward(batch, changes)
            torch.autograd.backward(loss)
        return loss

    def forward(self, batch: Batch, changes: Tensor | None) -> Tensor:
        """From the patches to the loss. `torch.compile` takes this as one graph."""
        patches = averaged_down(with_channels(batch.patches, self.net.channels), self.net.working_size)
        if self.augmenter is not None and changes is not None:
            patches = self.augmenter.apply(patches, changes)
        descriptors = self.ranks.gather(self.engine(patches), len(batch.labels))
        return self.loss(descriptors, batch, self.settings)

    def _blend(self) -> None:
        """A model part of the way back keeps most of its gain, and forgets far less (Wortsman et al. 2022)."""
        for name, values in _weights(self.net).items():
            first = self.first_model[name].to(values, non_blocking=True)
            values.copy_(torch.where(first.isfinite(), values.lerp(first, self.settings.blend), values))


def _weights(net: nn.Module) -> dict[str, Tensor]:
    named = chain(net.named_parameters(), net.named_buffers())
    return {name: values.detach() for name, values in named if values.is_floating_point()}


def _augmenter(engine: Engine, settings: Settings, radii: Radii) -> Augmenter | None:
    if settings.augment == "none":
        return None
    limits = (AUGMENTATIONS | RETIRED_AUGMENTATIONS)[settings.augment]
    if settings.max_rotation is not None:
        limits = replace(limits, rotation=math.radians(settings.max_rotation))
    # Only our own network is known to round its patches to bf16 anyway.
    dtype = torch.bfloat16 if engine.dtype == torch.bfloat16 and not settings.network else torch.float32
    return Augmenter(limits, engine.net.working_size, engine.device, radii, settings.views, dtype)


def _running_statistics(net: nn.Module) -> list[list[Tensor]]:
    """The buffers that a step may change, by type. One that is not saved, or starts with infinities, is a constant."""
    saved = set(net.state_dict(keep_vars=True).values())
    buffers = [b for b in net.buffers() if b in saved and b.is_contiguous() and b.isfinite().all()]
    return [[b for b in buffers if b.dtype == dtype] for dtype in {buffer.dtype for buffer in buffers}]


@torch.no_grad()
def _restore_unless_finite(groups: list[list[Tensor]], before: list[Tensor], value: Tensor) -> Tensor:
    """Put the statistics back unless they and `value` are finite, in a few launches. Returns whether it did."""
    after = [parameters_to_vector(group) for group in groups]
    undo = ~sum((vector.sum() for vector in after), value).isfinite()
    for buffers, old, new in zip(groups, before, after, strict=True):
        pieces = torch.split(torch.where(undo, old, new), [buffer.numel() for buffer in buffers])
        torch._foreach_copy_(buffers, [piece.view_as(b) for piece, b in zip(pieces, buffers, strict=True)])
    return undo

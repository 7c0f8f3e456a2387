"""From a batch to its loss and the network's gradients: all of a step that `torch.compile` takes as one graph."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from patchmill.pipeline import Batch
from patchmill.pipeline.augment import AUGMENTATIONS, UPRIGHT_TURN, Augmenter
from patchmill.pipeline.sampling import chance
from patchmill.train.job.ranks import noticing_lost_ranks
from patchmill.train.loss import LOSSES
from patchmill.train.network.operations import averaged_down, with_channels
from patchmill.train.plan import Plan
from patchmill.train.settings import Settings
from patchmill.train.tiling import shared_among

Radii = tuple[float, float] | None


def augmenter_for(
    settings: Settings, shape: tuple[int, int], device: torch.device, radii: Radii, dtype: torch.dtype
) -> Augmenter | None:
    if settings.augment == "none":
        return None
    limits = AUGMENTATIONS[settings.augment]
    if settings.head == "upright":
        limits = replace(limits, turn=UPRIGHT_TURN)
    if dtype != torch.bfloat16 or settings.network:  # only our network is known to round its patches anyway
        dtype = torch.float32
    return Augmenter(limits, shape, device, radii, settings.views, dtype)


class Objective:
    def __init__(self, plan: Plan, radii: Radii = None) -> None:
        self.plan, engine = plan, plan.engine
        self.augmenter = augmenter_for(plan.settings, engine.net.working_size, engine.device, radii, engine.dtype)
        self._whole: Callable[[Batch, Tensor | None], Tensor] | None = None
        self._explaining: Callable[[], AbstractContextManager[None]] = nullcontext
        if engine.compiled:
            from patchmill.train.kernels.compiled import compiled, explaining_failure  # imports the compiler

            self._whole, self._explaining = compiled(self._forward_and_loss, "the step"), explaining_failure

    def __call__(self, batch: Batch) -> Tensor:
        """The loss. This rank's part of its gradient is left on the network's parameters."""
        settings, ranks = self.plan.settings, self.plan.ranks
        rows = ranks.share(len(batch.labels))
        changes = self.augmenter.draw(settings.seed, batch.step, rows) if self.augmenter else None
        torch.manual_seed(chance.key(settings.seed, "dropout", batch.step) ^ rows.start)
        self.plan.engine.net.train()
        with self.tensor_cores(), shared_among(ranks), self._explaining(), noticing_lost_ranks():
            loss = (self._whole or self._forward_and_loss)(batch, changes)
            torch.autograd.backward(loss)
        return loss

    def _forward_and_loss(self, batch: Batch, changes: Tensor | None) -> Tensor:
        plan, net = self.plan, self.plan.engine.net
        patches = averaged_down(with_channels(batch.patches, net.channels), net.working_size)
        if self.augmenter is not None and changes is not None:
            patches = self.augmenter.apply(patches, changes)
        descriptors = plan.ranks.gather(plan.engine(patches), len(batch.labels))
        if plan.settings.loss in LOSSES:
            return plan.loss(descriptors, batch, plan.settings)
        return torch.compiler.disable(self._own_loss)(descriptors, batch)  # type: ignore[no-any-return, no-untyped-call]

    def _own_loss(self, descriptors: Tensor, batch: Batch) -> Tensor:
        """Seeded, so that a user's loss which draws lots draws the same on every rank, and after resuming."""
        torch.manual_seed(chance.key(self.plan.settings.seed, "loss", batch.step))
        return self.plan.loss(descriptors, batch, self.plan.settings)

    @contextmanager
    def tensor_cores(self) -> Iterator[None]:
        """Let float32 products use them, where the network computes in bf16, which is coarser still."""
        engine, products = self.plan.engine, torch.backends.cuda.matmul
        usual = products.allow_tf32
        products.allow_tf32 = engine.device.type == "cuda" and engine.dtype == torch.bfloat16
        try:
            yield
        finally:
            products.allow_tf32 = usual

"""How much memory a step takes, so that a batch that cannot fit is refused before it starts."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from patchmill.pipeline.stores.choice import dali_bytes
from patchmill.train.loss import loss_bytes
from patchmill.train.network.base import Network, evaluating
from patchmill.train.settings import Settings

GIB = 2**30
WORKSPACE = GIB // 2
"""For the libraries' scratch space and the batches in flight."""
SLACK = 1 / 7
"""What the allocator strands between the fast path's few large tensors. The eager sum is generous already."""
MAPS = [channels * side**2 for channels, side in ((32, 64), (32, 64), (64, 32), (64, 32), (128, 16), (128, 16))]
"""The values that each layer of the fast path gives for a patch."""


@dataclass(frozen=True)
class Footprint:
    """What any network holds for each patch, in numbers of values, as a trial of it shows."""

    shape: tuple[int, int, int]
    kept: int
    """All that the backward pass needs."""
    largest: int
    weights: int
    descriptor_length: int

    @classmethod
    def of(cls, net: Network) -> Self:
        def trial(rows: int) -> list[int]:
            saved: dict[int, Tensor] = {}

            def keep(tensor: Tensor) -> Tensor:
                return saved.setdefault(tensor.untyped_storage().data_ptr(), tensor.detach())

            with evaluating(net), torch.enable_grad(), saved_tensors_hooks(keep, lambda tensor: tensor):
                net(like.new_zeros(rows, *shape).requires_grad_())
            return [tensor.untyped_storage().nbytes() // like.itemsize for tensor in saved.values()]

        shape, like = (net.channels, *net.size), next(net.parameters())
        one, two = trial(1), trial(2)  # the weights are saved too, once for any batch
        grown = Counter(two) - Counter(one)
        weights = sum(parameter.numel() for parameter in net.parameters())
        return cls(shape, sum(two) - sum(one), max(grown, default=0) // 2, weights, net.descriptor_length)


@dataclass(frozen=True)
class MemoryEstimate:
    """Of one rank, for activations of `itemsize` bytes."""

    footprint: Footprint
    itemsize: int
    fast: bool
    recompute: bool = False
    ranks: int = 1
    dali: bool = False
    """Whether DALI runs on the same GPU."""

    def of(self, settings: Settings) -> int:
        net, (channels, height, width) = self.footprint, self.footprint.shape
        rows = math.ceil(settings.batch_size / self.ranks)
        passing = loss_bytes(settings.labelled, settings.batch_size, net.descriptor_length)
        if not self.fast:  # the loss has gone by the time of the largest two gradients
            values = net.kept
            gradients = 2 if self.ranks == 1 else 4
            passing = max(passing, rows * gradients * net.largest * self.itemsize)
        elif self.recompute:  # the body's outputs but the first, and one activation made again from them
            values = sum(MAPS[1:]) + MAPS[3]
        else:  # also each activation, but for the last, and that layer's gradients
            values = MAPS[0] + 2 * sum(MAPS[1:]) + MAPS[5]
        patch = values * self.itemsize
        if self.fast and settings.wrap:
            patch += patch // 16  # the repeated rows
        planes = 2 + 2 * channels if settings.augment == "none" else 4 + channels  # of the batch itself, in float32
        step = rows * (patch + 4 * planes * height * width) + passing + 5 * 4 * net.weights + WORKSPACE
        if self.fast:
            step += int(step * SLACK)
        return step + (dali_bytes(rows * channels * height * width) if self.dali else 0)

    def refusal(self, settings: Settings, free: int, where: str, remedy: str | None = None) -> str | None:
        """Why a step does not fit, with the `remedy`, or else with settings that would."""
        if (needed := self.of(settings)) <= free:
            return None
        return (
            f"a batch of {settings.batch_size:,} patches needs about {needed / GIB:.1f} GiB of memory, but {where} has "
            f"{free / GIB:.1f} GiB free. {remedy or self._what_would_fit(settings, free)}"
        )

    def _what_would_fit(self, settings: Settings, free: int) -> str:
        if self.dali and replace(self, dali=False).of(settings) <= free:
            return "This would fit: --decoder torch"
        while settings.identities > 2:
            settings = replace(settings, identities=settings.identities * 4 // 5, confusers=settings.confusers * 4 // 5)
            if self.of(settings) <= 0.9 * free:  # free memory drifts
                return f"This would fit: --identities {settings.identities} --confusers {settings.confusers}"
        return "Free some memory, or use fewer --views or a smaller network"

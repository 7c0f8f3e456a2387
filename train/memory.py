"""How much memory a step takes, so that a batch that cannot fit is refused before it starts."""

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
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


@dataclass(frozen=True)
class Footprint:
    """What any network holds for each patch, in numbers of values, as a trial of it shows."""

    shape: tuple[int, int, int]
    kept: int
    """All that the backward pass needs."""
    largest: int
    maps: tuple[int, ...]
    """Each convolution's output."""
    weights: int
    descriptor_length: int

    @classmethod
    def of(cls, net: Network) -> Self:
        def trial(rows: int) -> tuple[list[int], list[int]]:
            saved: dict[int, Tensor] = {}
            maps: list[int] = []

            def keep(tensor: Tensor) -> Tensor:
                return saved.setdefault(tensor.untyped_storage().data_ptr(), tensor.detach())

            with ExitStack() as stack:
                for conv in (module for module in net.modules() if isinstance(module, nn.Conv2d)):
                    stack.enter_context(conv.register_forward_hook(lambda _, __, y: maps.append(y.numel() // rows)))
                with saved_tensors_hooks(keep, lambda tensor: tensor):
                    net(like.new_zeros(rows, *shape).requires_grad_())
            return [tensor.untyped_storage().nbytes() // like.itemsize for tensor in saved.values()], maps

        shape, like = (net.channels, *net.size), next(net.parameters())
        with evaluating(net), torch.enable_grad():
            (one, _), (two, maps) = trial(1), trial(2)  # the weights are saved too, once for any batch
        grown = Counter(two) - Counter(one)
        weights = sum(parameter.numel() for parameter in net.parameters())
        return cls(shape, sum(two) - sum(one), max(grown, default=0) // 2, tuple(maps), weights, net.descriptor_length)

    def narrowed(self, share: float) -> Self:
        return replace(self, kept=int(self.kept * share), largest=int(self.largest * share))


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
            values = sum(net.maps[1:6]) + net.maps[3]
        else:  # also each activation, but for the last, and that layer's gradients
            values = net.maps[0] + 2 * sum(net.maps[1:6]) + net.maps[5]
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
        remedies, room = [], 0.9 * free  # free memory drifts
        if self.dali and replace(self, dali=False).of(settings) <= free:
            remedies.append("--decoder torch")
        for share in (0.8**n for n in range(1, 80)):
            identities, confusers = max(2, int(settings.identities * share)), int(settings.confusers * share)
            views = settings.views if identities > 2 else max(2, int(settings.identities * settings.views * share / 2))
            views = min(views, settings.views)
            if self.of(replace(settings, identities=identities, views=views, confusers=confusers)) <= room:
                remedies.append(f"--identities {identities} --views {views} --confusers {confusers}")
                break
        for width in (64, 32, 16, 8, 4) if settings.network is None else ():
            narrower = self.footprint.narrowed(width / settings.width)
            if replace(self, footprint=narrower, fast=False, recompute=False).of(settings) <= room:
                remedies.append(f"--width {width}")
                break
        return f"This would fit: {', or '.join(remedies)}" if remedies else "Free some memory"

"""How much memory a step takes, so that a batch that cannot fit is refused before it starts."""

import math
from dataclasses import dataclass, replace

from patchmill.ingest.base.errors import PatchmillError
from patchmill.pipeline.decoders.choice import dali_bytes
from patchmill.train.loss import loss_bytes
from patchmill.train.network.descriptor_net import LAYERS
from patchmill.train.settings import Settings

GIB = 2**30
WORKSPACE = GIB // 2
"""For the libraries' scratch space and the batches in flight."""
SLACK = 1 / 7
"""What the allocator strands between the fast path's few large tensors. The reference's sum is generous already."""


@dataclass(frozen=True)
class Demand:
    """Of one rank, for patches of `shape` and activations of `itemsize` bytes."""

    shape: tuple[int, int]
    itemsize: int
    fast: bool
    recompute: bool = False
    ranks: int = 1
    channels: int = 1
    dali: bool = False
    """Whether DALI runs on the same GPU."""

    def of(self, settings: Settings) -> int:
        (height, width), outputs, weights, inputs = self.shape, [], 0, 1
        for multiple, stride in LAYERS:
            unstrided = height * width
            height, width, channels = math.ceil(height / stride), math.ceil(width / stride), multiple * settings.width
            outputs.append(channels * (unstrided if settings.blur_pool else height * width) * self.itemsize)
            weights, inputs = weights + inputs * channels * 25, channels
        if self.recompute:  # the convolutions' outputs, and one activation made again from them
            patch = sum(outputs[1:]) + outputs[3]
        elif self.fast:  # also each activation, but for the last, and that layer's gradients
            patch = 2 * sum(outputs) - outputs[0] + outputs[-1]
        else:  # each layer's values before and after the BatchNorm, a wrapped copy, and the largest two gradients
            patch = (2 + settings.wrap) * sum(outputs) + (2 + 2 * (self.ranks > 1)) * max(outputs)
        pixels, rows = math.prod(self.shape), math.ceil(settings.batch_size / self.ranks)
        patch += patch // 16 * settings.wrap + 4 * (2 + 2 * self.channels) * pixels
        loss = loss_bytes(settings.identities * settings.views, settings.batch_size)
        step = rows * patch + loss + 5 * 4 * weights + WORKSPACE
        return step + int(step * SLACK) * self.fast + dali_bytes(rows, self.channels, self.shape) * self.dali

    def check(self, settings: Settings, free: int, where: str) -> int:
        """The bytes that a step needs, or a refusal with settings that would fit."""
        needed = self.of(settings)
        if needed <= free:
            return needed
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
        reference = replace(self, fast=False, recompute=False)
        narrower = (width for width in (64, 32, 16, 8, 4) if reference.of(replace(settings, width=width)) <= room)
        if width := next(narrower, None):
            remedies.append(f"--width {width}")
        raise PatchmillError(
            f"a batch of {settings.batch_size:,} patches needs about {needed / GIB:.1f} GiB of memory, but {where} has "
            f"{free / GIB:.1f} GiB free. "
            + (f"This would fit: {', or '.join(remedies)}" if remedies else "Free some memory")
        )

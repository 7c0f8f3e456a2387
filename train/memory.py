"""How much memory a step takes, so that a batch that cannot fit is refused before it starts."""

import math
from dataclasses import replace

from patchmill.ingest.errors import PatchmillError
from patchmill.train.network import LAYERS
from patchmill.train.settings import Settings

GIB = 2**30
WORKSPACE = GIB // 2
"""For the libraries' scratch space and the batches in flight."""


def step_bytes(settings: Settings, shape: tuple[int, int], itemsize: int, fast: bool) -> int:
    (height, width), activations, weights, inputs = shape, [], 0, 1
    for multiple, stride in LAYERS:
        height, width, outputs = math.ceil(height / stride), math.ceil(width / stride), multiple * settings.width
        activations.append(outputs * height * width * itemsize)
        weights, inputs = weights + inputs * outputs * 25, outputs
    # Each layer keeps its activations from before and after the BatchNorm. The fast path spares the first and last.
    kept = 2 * sum(activations) - (activations[0] + activations[-1] if fast else 0)
    gradients = 2 * activations[-1] if fast else 2 * activations[0]
    patch = kept + gradients + 4 * 4 * shape[0] * shape[1]
    logits = 4 * settings.identities * settings.views * settings.batch_size
    return settings.batch_size * patch + 5 * logits + 5 * 4 * weights + WORKSPACE


def check_fits(settings: Settings, shape: tuple[int, int], itemsize: int, fast: bool, free: int, where: str) -> int:
    """The bytes that a step needs, or a refusal with settings that would fit."""
    needed = step_bytes(settings, shape, itemsize, fast)
    if needed <= free:
        return needed

    def fits(other: Settings, fast: bool) -> bool:
        return step_bytes(other, shape, itemsize, fast) <= 0.9 * free  # free memory drifts

    remedies = []
    for share in (0.8**n for n in range(1, 80)):
        identities, confusers = max(2, int(settings.identities * share)), int(settings.confusers * share)
        views = settings.views if identities > 2 else max(2, int(settings.identities * settings.views * share / 2))
        views = min(views, settings.views)
        if fits(replace(settings, identities=identities, views=views, confusers=confusers), fast):
            remedies.append(f"--identities {identities} --views {views} --confusers {confusers}")
            break
    narrower = (width for width in (64, 32, 16, 8, 4) if fits(replace(settings, width=width), False))
    if width := next(narrower, None):
        remedies.append(f"--width {width}")
    raise PatchmillError(
        f"a batch of {settings.batch_size:,} patches needs about {needed / GIB:.1f} GiB of memory, but {where} has "
        f"{free / GIB:.1f} GiB free. "
        + (f"This would fit: {', or '.join(remedies)}" if remedies else "Free some memory")
    )

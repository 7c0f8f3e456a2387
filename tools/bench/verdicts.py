"""What the figures of `bench card` must show. Each test is written so that a NaN fails it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.tools.bench.trial import Failure, Findings

FIRST_STEP_TOLERANCES = {"first_loss": 0.01, "first_gradient_norm": 0.2}
"""Relative. bf16 alone moves the first gradient by a fifth of its length."""
LAST_LOSS_TOLERANCE = 0.05
"""Relative, for the mean of the last 20 steps."""
TOP1_TOLERANCE = 0.02
LEAST_TOP1, MOST_LOSS_LEFT = 0.97, 0.6
"""After 200 steps on the synthetic corpus. The second is a share of the first loss."""
LEAST_COSINE = 0.99
"""Between a patch's descriptors on the GPU and on the CPU. bf16 costs about 0.001."""
MOST_COSINE_OF_STRANGERS = 0.95
TIMING_NOISE = 0.1

Figures = Mapping[str, Any]


def same_first_step(what: str, ours: Figures, eager: Figures) -> Findings:
    for name, tolerance in FIRST_STEP_TOLERANCES.items():
        if not abs(ours[name] - eager[name]) <= tolerance * eager[name]:
            yield Failure(f"the {name.replace('_', ' ')} of {what} is not within {tolerance:.0%} of eager PyTorch's")


def same_ending(ours: Figures, eager: Figures) -> Findings:
    if not abs(ours["last_loss"] - eager["last_loss"]) <= LAST_LOSS_TOLERANCE * eager["last_loss"]:
        yield Failure(f"the last losses differ by more than {LAST_LOSS_TOLERANCE:.0%}")
    if not abs(ours["top1"] - eager["top1"]) <= TOP1_TOLERANCE:
        yield Failure(f"the top-1 scores differ by more than {TOP1_TOLERANCE}")


def has_learnt(preset: str, run: Figures) -> Findings:
    if not (run["last_loss"] <= MOST_LOSS_LEFT * run["first_loss"] and run["top1"] >= LEAST_TOP1):
        yield Failure(f"{preset} has not learnt")


def same_descriptors(preset: str, ours: NDArray[np.floating], on_cpu: NDArray[np.floating]) -> Findings:
    cosines = ours.astype(np.float32) @ on_cpu.astype(np.float32).T
    least, typical = float(cosines.diagonal().min()), float(np.median(cosines))
    yield {preset: {"descriptors": len(ours), "least_cosine_to_cpu": least, "median_cosine_of_strangers": typical}}
    if not least >= LEAST_COSINE:
        yield Failure(f"{preset}: its descriptors are not the CPU's")
    elif not typical <= MOST_COSINE_OF_STRANGERS:
        yield Failure(f"{preset}: all of its descriptors are alike, so their agreement with the CPU's shows nothing")


def within_the_estimate(step: Figures) -> Findings:
    way = step["ways"][step["kernels"]]
    if not way["peak_gib"] <= way["estimated_gib"]:
        yield Failure(f"--kernels {step['kernels']} takes more memory than the estimate by which a batch is accepted")


def compiles_correctly(step: Figures) -> Findings:
    failures = {kernels: way["not_measured"] for kernels, way in step["ways"].items() if "not_measured" in way}
    for kernels, why in failures.items():
        yield Failure(f"--kernels {kernels} did not run: {why}")
    if not failures:
        yield from same_first_step("the compiled step", step["ways"]["compiled"], step["ways"]["reference"])


def chose_the_quickest(step: Figures) -> Findings:
    for kernels, way in step["ways"].items():
        if way.get("times_as_long", 1) < 1 - TIMING_NOISE:
            yield Failure(f"--kernels auto chose {step['kernels']}, but {kernels} is quicker")

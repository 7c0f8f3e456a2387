"""Whether the fast path computes as it should, and whether runs learn and resume."""

import math
import shutil
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from patchmill.pipeline.devices import free_memory
from patchmill.tools.bench.card.runs import train_on
from patchmill.tools.bench.card.trial import SMALL_NETWORKS, Failure, Findings, Skip, Trial, unless
from patchmill.train.job.isolation import isolated
from patchmill.train.memory import Footprint, MemoryEstimate
from patchmill.train.network.descriptor_net import DescriptorNet
from patchmill.train.run.checkpoint import LAST, PREVIOUS, Checkpoint
from patchmill.train.settings import Settings, layered

DESIGNS: dict[str, dict[str, Any]] = {
    "recipe": {"channels": 1},
    "best": {"channels": 1, "wrap": True},
    "cartesian": {"channels": 1, "head": "grid"},
    "harmonic": {"channels": 1, "wrap": True, "head": "harmonic"},
    "best_with_masks": {"channels": 2, "wrap": True},
}
FIRST_LOSS_TOLERANCE, LAST_LOSS_TOLERANCE, TOP1_TOLERANCE, FPR95_TOLERANCE = 0.01, 0.05, 0.02, 0.01
"""Those of the losses are relative. Each is widened by three standard errors, which matter in a small run."""
ANCHOR_NOISE = 0.15
"""How far bf16 moves one anchor's first loss."""
LEAST_TOP1, MOST_LOSS_LEFT = 0.97, 0.6
"""After 200 steps on the synthetic corpus. The second is a share of the first loss."""


def self_check(trial: Trial) -> Findings:
    if trial.no_fast_path:
        yield Skip(trial.no_fast_path)
        return
    from patchmill.train.kernels.self_check import SelfCheck  # imports Triton

    device, began = torch.device(trial.device), time.perf_counter()
    failure = SelfCheck(device, torch.bfloat16, **DESIGNS["recipe"]).run()  # as a run does it, with cold caches
    yield {"first_check_s": time.perf_counter() - began}
    yield from unless(failure is None, str(failure))
    torch.cuda.set_device(device)
    for name, design in DESIGNS.items():
        comparisons = list((check := SelfCheck(device, torch.bfloat16, **design)).compare())
        worst = max(comparisons, key=lambda found: math.inf if math.isnan(found.error) else found.error / found.allowed)
        yield {
            name: {
                "comparisons": len(comparisons),
                "closest": worst.what,
                "error": worst.error,
                "allowed": worst.allowed,
            }
        }
        if failure := check.judge(comparisons):
            yield Failure(f"{name}: {failure}")


def training(trial: Trial) -> Findings:
    """The same run on the tuned path and on the reference. Without dropout, they differ by rounding alone."""
    steps = 8 if trial.small else 200
    flags = _fitting_the_reference(trial, trial.flags(steps=steps, validate_every=steps, dropout=0.0))
    settings, _ = layered(flags)
    yield {"steps": steps, "batch": settings.batch_size}
    losses, scores = [], []
    for kernels in "auto" if trial.no_fast_path else "fast", "reference":
        *lines, validation = train_on(trial, trial.scratch / f"training-{kernels}", flags | {"kernels": kernels})
        losses.append([math.nan if line["loss"] is None else line["loss"] for line in lines])
        scores.append({name: validation[name] for name in ("top1", "fpr95")})
        last = statistics.fmean(losses[-1][-_ending(steps) :])
        yield {kernels: {"first_loss": losses[-1][0], "last_loss": last} | scores[-1]}
    yield from _agreement(losses, scores, settings)


def _ending(steps: int) -> int:
    return max(4, steps // 10)


def _agreement(losses: list[list[float]], scores: list[dict[str, float]], settings: Settings) -> Findings:
    (ours, theirs), count = losses, _ending(len(losses[0]))
    if not all(map(math.isfinite, ours + theirs)):
        yield Failure("some steps were not finite")
        return
    allowed = FIRST_LOSS_TOLERANCE * theirs[0] + 3 * ANCHOR_NOISE / math.sqrt(settings.identities * settings.views)
    yield from unless(abs(ours[0] - theirs[0]) <= allowed, f"the first losses differ by more than {allowed:.3f}")
    gaps = [a - b for a, b in zip(ours[-count:], theirs[-count:], strict=True)]
    allowed = LAST_LOSS_TOLERANCE * statistics.fmean(theirs[-count:]) + 3 * statistics.stdev(gaps) / count**0.5
    yield from unless(abs(statistics.fmean(gaps)) <= allowed, f"the last losses differ by more than {allowed:.3f}")
    for name, tolerance in ("top1", TOP1_TOLERANCE), ("fpr95", FPR95_TOLERANCE):
        share = (scores[0][name] + scores[1][name]) / 2
        # About as many identities are held out as a batch has, and an identity's views are far from independent.
        allowed = tolerance + 3 * math.sqrt(2 * share * (1 - share) / settings.identities)
        yield from unless(
            abs(scores[0][name] - scores[1][name]) <= allowed, f"{name} differs by more than {allowed:.3f}"
        )


def _fitting_the_reference(trial: Trial, flags: dict[str, Any]) -> dict[str, Any]:
    """A small GPU gets half the batch, or a quarter, since the reference needs more memory than the fast path."""
    room = 0.8 * free_memory(torch.device(trial.device))
    memory = MemoryEstimate(Footprint.of(DescriptorNet()), 4 if trial.no_fast_path else 2, fast=False)
    while memory.of(settings := layered(flags)[0]) > room and settings.identities >= 8:
        flags = flags | {"identities": settings.identities // 2, "confusers": settings.confusers // 2}
    return flags


def learning(trial: Trial) -> Findings:
    steps = 4 if trial.small else 200
    for preset in SMALL_NETWORKS:
        flags = trial.flags(preset, steps=steps, validate_every=steps)
        *lines, validation = train_on(trial, trial.scratch / f"learning-{preset}", flags)
        losses = [line["loss"] for line in lines]
        if None in losses:
            yield Failure(f"{preset}: some steps were not finite")
            continue
        first, last, top1 = losses[0], statistics.fmean(losses[-_ending(steps) :]), validation["top1"]
        yield {preset: {"steps": steps, "first_loss": first, "last_loss": last, "top1": top1}}
        if not trial.small:
            yield from unless(last <= MOST_LOSS_LEFT * first and top1 >= LEAST_TOP1, f"{preset} has not learnt")


def resuming(trial: Trial) -> Findings:
    """Runs with everything random in them, and their second halves again in another process, from another store."""
    half, presets = 2 if trial.small else 20, ("best", *SMALL_NETWORKS)
    flags = {"steps": 2 * half, "checkpoint_every": half, "validate_every": 0, "deterministic": True}
    whole, resumed = trial.scratch / "whole", trial.scratch / "resumed"
    logs = list(isolated(_train_each, trial, presets, whole, flags))
    shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns(LAST))  # which leaves the checkpoint before it
    starts = [Checkpoint.load(resumed / preset / PREVIOUS).step for preset in presets]
    other_logs = isolated(_train_each, trial, presets, resumed, flags | {"store": "streamed"})

    for preset, start, lines, other_lines in zip(presets, starts, logs, other_logs, strict=True):
        ours, theirs = (_tensors(Checkpoint.load(runs / preset / LAST)) for runs in (whole, resumed))
        tensors = sum(not torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))
        losses = sum(a != b for a, b in zip(lines, other_lines, strict=True))
        figures = {"steps": 2 * half, "resumed_from": start, "tensors": len(ours)}
        yield {preset: figures | {"tensors_differing": tensors, "losses_differing": losses}}
        yield from unless(not tensors and not losses, f"{preset}: the resumed run is not bit-identical to the other")


def _train_each(trial: Trial, presets: Sequence[str], runs: Path, flags: dict[str, Any]) -> Iterator[object]:
    for preset in presets:
        yield train_on(trial, runs / preset, trial.flags(preset, **flags))


def _tensors(checkpoint: Checkpoint) -> list[torch.Tensor]:
    moments = (state[name] for _, state in sorted(checkpoint.optimizer.items()) for name in sorted(state))
    return [*checkpoint.model.values(), *moments]

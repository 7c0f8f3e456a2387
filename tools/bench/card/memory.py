"""Whether a step keeps within the estimate by which runs are accepted, and a small GPU gets the whole batch."""

import gc
import resource

import psutil
import torch

from patchmill.ingest.base.errors import PatchmillError
from patchmill.tools.bench.card.runs import train_on, workbench_for
from patchmill.tools.bench.card.trial import Failure, Findings, Skip, Trial, unless
from patchmill.tools.bench.step.speed import time_step
from patchmill.train.memory import GIB, Footprint, MemoryEstimate
from patchmill.train.network.descriptor_net import DescriptorNet
from patchmill.train.settings import layered

CAP = 7 * GIB
"""What an 8 GB GPU has left, beside CUDA's own needs."""
MOST_GROWTH_MIB = 256
"""A few more batches may be on their way at one peak than at another. A leak of one a step is far more."""


def memory(trial: Trial) -> Findings:
    """The cap comes first, so that cuDNN chooses its plans under it, as it would on a small GPU."""
    if trial.no_fast_path:
        yield Skip(f"no cap was tried: only the fast path can recompute, and {trial.no_fast_path}")
    else:
        yield from _capped(trial, torch.device(trial.device))
    yield from _peak(trial, "uncapped")


def _capped(trial: Trial, device: torch.device) -> Findings:
    """The recipe's step; then a short run of `best`, which needs the most, with a validation between its steps."""
    flags = trial.flags("best", steps=4, validate_every=2, kernels="fast")
    least = MemoryEstimate(Footprint.of(DescriptorNet()), 2, fast=True, recompute=True)
    cap = 1.02 * least.of(layered(flags)[0]) if trial.small else CAP
    yield {"cap_gib": cap / GIB}
    torch.cuda.set_device(device)
    torch.cuda.set_per_process_memory_fraction(min(1.0, cap / torch.cuda.mem_get_info(device)[1]), device)
    try:
        yield from _peak(trial, "capped")
        gc.collect()
        lines = train_on(trial, trial.scratch / "capped", flags)
        yield {"capped_steps_of_best": (steps := sum(line.get("loss") is not None for line in lines))}
        yield from unless(steps == flags["steps"], "capped: some steps of `best` were not finite")
    except (PatchmillError, torch.OutOfMemoryError) as error:
        yield Failure(f"capped: {error}")
    torch.cuda.set_per_process_memory_fraction(1.0, device)
    gc.collect()


def _peak(trial: Trial, name: str) -> Findings:
    bench, before = workbench_for(trial), psutil.Process().memory_info().rss
    figures = {"recompute": bench.engine.recompute} | time_step(bench)
    if not trial.on_gpu:
        figures["peak_allocated_gib"] = (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / GIB
    if name == "capped" and (usual := trial.earlier.get("steps", {}).get("recipe", {}).get("step_ms")):
        figures["times_the_usual_step"] = figures["step_ms"] / usual
    yield {name: figures}
    within = figures["peak_allocated_gib"] <= figures["estimated_need_gib"]
    yield from unless(within, f"{name}: the peak is over the estimate")
    yield from unless(figures.get("growth_after_warm_up_mib", 0) <= MOST_GROWTH_MIB, f"{name}: memory keeps growing")

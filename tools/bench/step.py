"""`bench step`: a whole training step, data and optimiser included, beside the same step with other kernels.

The baselines are the trainer itself, as eager PyTorch and under `torch.compile`, so they do exactly the same work.
"""

import argparse
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import torch

from patchmill.ingest import Corpus
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.handing_on import without_folders
from patchmill.ingest.base.progress import log
from patchmill.pipeline import Batch, Batches
from patchmill.pipeline.devices import device_name
from patchmill.tools.bench.breakdown import floor, ms_by_kernel, synchronizer, traffic
from patchmill.tools.bench.harness import median_ms, scratch_folder
from patchmill.tools.bench.trainer import Flags, Stepper, batch_of, device_of, synthetic_corpus

GIB = 2**30


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    device = device_of(vars(arguments))
    flags = vars(arguments) | {"device": str(device)}
    if device.type == "cpu" and not arguments.preset:
        flags["preset"] = ["tiny", "small"]
    baselines = arguments.baselines
    if baselines is None:
        baselines = ["reference", "compiled"] if device.type == "cuda" else ["reference"]
    with scratch_folder() as scratch:
        if arguments.corpus:
            corpus = Corpus(arguments.corpus)
        else:
            corpus = synthetic_corpus(scratch / "corpus", flags, 2, device)
        results: dict[str, Any] = {}
        for figures in compare_steps(corpus, flags, baselines, arguments.rounds):
            results |= figures
        return results


def compare_steps(corpus: Corpus, flags: Flags, baselines: Sequence[str], rounds: int) -> Iterator[dict[str, Any]]:
    """First the times of the kernels that `flags` choose, and of `baselines`. Then, piece by piece, the breakdown."""
    device = device_of(flags)
    loading = {name: flags[name] for name in ("store", "decoder") if name in flags}
    with Batches(corpus, device=device, **batch_of(flags), **loading) as batches, closing(iter(batches)) as stream:
        first = next(stream)
        own, figures = _start(corpus, flags, first)
        steppers, ways = {own.kernels: own}, {own.kernels: figures}
        for kernels in baselines:
            if kernels not in ways:
                try:
                    steppers[kernels], ways[kernels] = _start(corpus, {**flags, "kernels": kernels}, first)
                except (PatchmillError, torch.OutOfMemoryError) as error:  # it may need a compiler, or more memory
                    ways[kernels] = {"not_measured": without_folders(str(error))}

        log.info(f"timing the steps: {', '.join(steppers)}")
        steps = {kernels: partial(_next_step, stepper, stream) for kernels, stepper in steppers.items()}
        step_ms = median_ms(steps, rounds, synchronizer(device))
        for kernels, stepper in steppers.items():
            stepper.finish()
            ways[kernels] |= {"step_ms": step_ms[kernels], "times_as_long": step_ms[kernels] / step_ms[own.kernels]}
            if device.type == "cuda":
                ways[kernels] |= _memory(stepper, stream)
        yield {
            "device": device_name(device),
            "torch": torch.__version__,
            "precision": str(own.dtype).removeprefix("torch."),
            "patches": len(first.patches),
            "kernels": own.kernels,
            "step_ms": step_ms[own.kernels],
            "patches_per_second": 1e3 * len(first.patches) / step_ms[own.kernels],
            "ways": ways,
        }
        yield {"floor": floor(own.net, first.patches, own.dtype)}
        yield {"ms_by_kernel": ms_by_kernel(steps[own.kernels], device)}  # profiling slows all later launches
        if "reference" in steps:
            yield {"eager_step": traffic(steps["reference"])}


def _start(corpus: Corpus, flags: Flags, batch: Batch) -> tuple[Stepper, dict[str, Any]]:
    """All ways start from the same weights and batch. Only the fast path draws other numbers for its dropout."""
    began = time.perf_counter()
    stepper = Stepper(corpus, flags)
    stepper.step(batch)
    loss, gradient_norm = stepper.finish()
    seconds = time.perf_counter() - began
    return stepper, {"first_step_s": seconds, "first_loss": loss, "first_gradient_norm": gradient_norm}


def _next_step(stepper: Stepper, stream: Iterator[Batch]) -> None:
    stepper.step(next(stream))


def _memory(stepper: Stepper, stream: Iterator[Batch]) -> dict[str, float]:
    """What a step takes on top of the corpus and the weights, beside the estimate by which a batch is accepted."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _next_step(stepper, stream)
    peak = torch.cuda.max_memory_allocated() - before
    return {"peak_gib": peak / GIB, "estimated_gib": stepper.estimated_bytes / GIB}

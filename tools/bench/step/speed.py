"""A whole training step, data and optimiser included, beside stock PyTorch."""

import argparse
import os
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from patchmill.ingest.base.progress import log
from patchmill.pipeline import Batch
from patchmill.pipeline.stores.resident import ResidentStore, resident_bytes
from patchmill.tools.bench.step.baselines import measure_baseline
from patchmill.tools.bench.step.breakdown import by_kernel, floor, traffic
from patchmill.tools.bench.step.start_up import FirstStep, time_first_step
from patchmill.tools.bench.workbench import Workbench, workbench
from patchmill.train.inference import engine_model
from patchmill.train.memory import GIB


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    with workbench(arguments) as bench:
        own, batch = time_step(bench), bench.first_batch()
        shape, clock = tuple(batch.patches.shape), bench.clock
        results = bench.describe() | own | _loss(bench, batch) | time_inference(bench, batch)
        results["ms_by_kernel"] = by_kernel(lambda: bench.step(batch), clock)
        if bench.engine.way == "reference":
            results["eager_step"] = traffic(lambda: bench.step(bench.first_batch()))
        results["floor"] = floor(bench.settings, shape, bench.engine.dtype, clock)
        if bench.on_gpu:
            torch.cuda.empty_cache()
        usual = ["stock", "tuned"] + ["compiled"] * bench.on_gpu
        for name in usual if arguments.baselines is None else arguments.baselines:
            results[name] = baseline = measure_baseline(name, bench.settings, shape, clock)
            if "step_ms" in baseline:
                baseline["patchmill_is_faster_by"] = baseline["step_ms"] / own["step_ms"]
        return results | (_start_up(bench) if arguments.start_up else {})


def time_inference(bench: Workbench, batch: Batch) -> dict[str, float]:
    """As `embed` describes patches, once they are on the device."""
    model = engine_model(bench.engine.for_inference())
    chunks = torch.split(batch.patches, bench.engine.chunk)
    milliseconds = bench.clock.median_ms(lambda: [model(chunk) for chunk in chunks])
    return {"inference_patches_per_second": len(batch.patches) / milliseconds * 1e3}


def time_step(bench: Workbench) -> dict[str, float]:
    """Its time and, on a GPU, its memory beside the resident corpus."""
    log.info("timing Patchmill's step")
    if bench.on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    feed = bench.plan.open_feed(bench.sampler)
    with closing(feed.store), closing(feed.stream(0, None)) as batches:
        corpus_bytes = 0
        if isinstance(feed.store, ResidentStore):
            feed.store.wait()
            corpus_bytes = resident_bytes(bench.corpus, bench.sampler.samples)

        def step() -> None:
            bench.step(next(batches))

        bench.clock.round_ms(step, min(3, bench.clock.round_steps))
        if bench.on_gpu:
            first_steps = torch.cuda.max_memory_allocated()  # with the scratch space of cuDNN's search
            torch.cuda.reset_peak_memory_stats()
            bench.clock.round_ms(step, min(5, bench.clock.round_steps))
            warm = torch.cuda.max_memory_allocated()
        step_ms = bench.clock.median_ms(step)
        bench.finish()
    results = {"step_ms": step_ms, "patches_per_second": bench.settings.batch_size / step_ms * 1e3}
    if bench.on_gpu:
        results |= {
            "resident_corpus_gib": corpus_bytes / GIB,
            "peak_in_warm_up_gib": (first_steps - corpus_bytes) / GIB,
            "peak_allocated_gib": (torch.cuda.max_memory_allocated() - corpus_bytes) / GIB,
            "peak_reserved_gib": (torch.cuda.max_memory_reserved() - corpus_bytes) / GIB,
            "growth_after_warm_up_mib": (torch.cuda.max_memory_allocated() - warm) / 2**20,
        }
    return results | {"estimated_need_gib": bench.plan.memory.of(bench.settings) / GIB}


def _loss(bench: Workbench, batch: Batch) -> dict[str, float]:
    z = torch.randn(len(batch.labels), bench.engine.net.descriptor_length, device=bench.device, requires_grad=True)
    loss = partial(bench.plan.loss, z, batch, bench.settings)
    with bench.trainer.objective.tensor_cores():
        alone = bench.clock.median_ms(loss, 20)
        both = bench.clock.median_ms(lambda: torch.autograd.grad(loss(), z), 20)
    return {"loss_forward_ms": alone, "loss_forward_and_backward_ms": both, "loss_ratio": both / alone}


def _start_up(bench: Workbench) -> dict[str, float]:
    """Fresh `train` processes: on a new GPU, then with cold kernel caches, then with warm ones."""

    def first_step(builds: str) -> FirstStep:
        flags = asdict(bench.settings) | asdict(bench.placement)
        return time_first_step(os.fspath(bench.corpus.path), flags, bench.scratch / "checks", bench.scratch / builds)

    if not bench.on_gpu:
        return {"first_step_s": first_step("none").seconds}
    torch.cuda.empty_cache()
    first_ever = first_step("kernels-a")
    return {
        "first_step_with_self_check_s": first_ever.seconds,
        "self_check_s": first_ever.self_check_seconds,
        "first_step_cold_s": first_step("kernels-b").seconds,
        "first_step_warm_s": first_step("kernels-b").seconds,
    }

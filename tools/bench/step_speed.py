"""A whole training step, data and optimiser included, beside stock PyTorch."""

import argparse
import os
import re
import subprocess
import sys
import time
from contextlib import closing
from typing import Any

import torch

from patchmill.ingest.errors import PatchmillError
from patchmill.ingest.progress import log
from patchmill.pipeline import Batch
from patchmill.pipeline.resident_store import ResidentStore, resident_bytes
from patchmill.tools.bench.breakdown import by_kernel, floor
from patchmill.tools.bench.stock_speed import measure_baseline
from patchmill.tools.bench.workbench import Workbench, workbench
from patchmill.train.assembly import open_feed
from patchmill.train.loss import supcon_loss
from patchmill.train.memory import GIB, Demand
from patchmill.train.network import DESCRIPTOR_LENGTH
from patchmill.train.scoring import chunk_size, describe
from patchmill.train.settings import flag
from patchmill.train.shipping.embedding import inference_engine


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    with workbench(arguments) as bench:
        own, batch = _own_step(bench)
        shape, clock = tuple(batch.patches.shape), bench.clock
        results = bench.describe() | own | _loss(bench, batch) | _inference(bench, batch)
        results["ms_by_kernel"] = by_kernel(lambda: bench.step(batch), clock)
        results["floor"] = floor(bench.settings, shape, bench.engine.dtype, clock)
        if bench.on_gpu:
            torch.cuda.empty_cache()
        usual = ["stock", "tuned"] + ["compiled"] * bench.on_gpu
        for name in usual if arguments.baselines is None else arguments.baselines:
            results[name] = baseline = measure_baseline(name, bench.settings, shape, clock)
            if "step_ms" in baseline:
                baseline["patchmill_is_faster_by"] = baseline["step_ms"] / own["step_ms"]
        return results | (_start_up(bench) if arguments.start_up else {})


def _inference(bench: Workbench, batch: Batch) -> dict[str, float]:
    """As `embed` describes patches, once they are on the device."""
    engine = inference_engine(bench.engine)
    chunks = torch.split(batch.patches, chunk_size(engine))
    milliseconds = bench.clock.median_ms(lambda: [describe(engine, chunk) for chunk in chunks])
    return {"inference_patches_per_second": len(batch.patches) / milliseconds * 1e3}


def _own_step(bench: Workbench) -> tuple[dict[str, Any], Batch]:
    log.info("timing Patchmill's step")
    if bench.on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    feed = open_feed(bench.sampler, bench.device, bench.settings, bench.placement, bench.reserve)
    with closing(feed.store), closing(feed.stream(0, None)) as batches:
        corpus_bytes = 0
        if isinstance(feed.store, ResidentStore):
            feed.store.wait()
            corpus_bytes = resident_bytes(bench.corpus, bench.sampler.samples)
        bench.clock.round_ms(lambda: bench.step(next(batches)))
        if bench.on_gpu:
            first_steps = torch.cuda.max_memory_allocated()  # with the scratch space of cuDNN's search
            torch.cuda.reset_peak_memory_stats()
            bench.clock.round_ms(lambda: bench.step(next(batches)))
            warm = torch.cuda.max_memory_allocated()
        results: dict[str, Any] = {"step_ms": bench.clock.median_ms(lambda: bench.step(next(batches)))}
        results["patches_per_second"] = bench.settings.batch_size / results["step_ms"] * 1e3
        if bench.on_gpu:
            engine = bench.engine
            estimate = Demand(bench.corpus.shape, engine.dtype.itemsize, engine.fast, engine.recompute).of(
                bench.settings
            )
            results |= {
                "resident_corpus_gib": corpus_bytes / GIB,
                "peak_in_warm_up_gib": (first_steps - corpus_bytes) / GIB,
                "peak_allocated_gib": (torch.cuda.max_memory_allocated() - corpus_bytes) / GIB,
                "peak_reserved_gib": (torch.cuda.max_memory_reserved() - corpus_bytes) / GIB,
                "growth_after_warm_up_mib": (torch.cuda.max_memory_allocated() - warm) / 2**20,
                "estimated_need_gib": estimate / GIB,
            }
        return results, next(batches)


def _loss(bench: Workbench, batch: Batch) -> dict[str, float]:
    settings = bench.settings
    z = torch.randn(len(batch.labels), DESCRIPTOR_LENGTH, device=bench.device, requires_grad=True)

    def forward() -> torch.Tensor:
        return supcon_loss(z, batch.labels, settings.temperature, labelled=settings.identities * settings.views)

    alone, both = (
        bench.clock.median_ms(forward, 20),
        bench.clock.median_ms(lambda: torch.autograd.grad(forward(), z), 20),
    )
    return {"loss_forward_ms": alone, "loss_forward_and_backward_ms": both, "loss_ratio": both / alone}


def _start_up(bench: Workbench) -> dict[str, float]:
    """Fresh `train` processes: on a new card, then with cold kernel caches, then with warm ones."""
    if not bench.on_gpu:
        return {"first_step_s": _first_step(bench, "none", 0)[0]}
    torch.cuda.empty_cache()
    first_ever, check = _first_step(bench, "kernels-a", 0)
    return {
        "first_step_with_self_check_s": first_ever,
        "self_check_s": check,
        "first_step_cold_s": _first_step(bench, "kernels-b", 1)[0],
        "first_step_warm_s": _first_step(bench, "kernels-b", 2)[0],
    }


def _first_step(bench: Workbench, kernel_cache: str, number: int) -> tuple[float, float]:
    """Seconds from starting the process to its first finished step, and those of them spent on the self-check."""
    log.info("timing a fresh process to its first step")
    flags = {
        name: getattr(bench.settings, name)
        for name in ("identities", "views", "confusers", "width", "head", "augment", "optimizer")
    }
    flags |= {name: getattr(bench.placement, name) for name in ("device", "precision", "kernels", "store", "decoder")}
    command = [
        sys.executable,
        "-m",
        "patchmill.train",
        os.fspath(bench.corpus.path),
        f"--out={bench.scratch}/run-{number}",
    ]
    command += [f"{flag(name)}={value}" for name, value in flags.items()]
    command += ["--deterministic"] * bench.placement.deterministic + ["--wrap"] * bench.settings.wrap
    caches = {"PATCHMILL_CACHE": "checks", "TRITON_CACHE_DIR": kernel_cache, "CUDA_CACHE_PATH": f"{kernel_cache}/cuda"}
    environment = os.environ | {name: str(bench.scratch / folder) for name, folder in caches.items()}
    began, check, line = time.perf_counter(), 0.0, ""
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr or ():
                log.info(f"  {line.rstrip()}")
                if match := re.search(r"checking the fast path.* took ([\d.]+) s", line):
                    check = float(match[1])
                if "the first step took" in line:
                    return time.perf_counter() - began, check
        finally:
            process.kill()
    raise PatchmillError(f"training ended before its first step: {line.strip()}")

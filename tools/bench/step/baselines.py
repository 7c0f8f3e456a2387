"""A step as a textbook loop takes it, on patches that are already on the device.

It does the work of Patchmill's: the same network, augmentation, loss and optimiser. "stock" is float32 with every
default. "tuned" has channels-last weights, with bf16 and cuDNN's search on a GPU, and on a CPU an allocator that keeps
its memory. "compiled" is that, under `torch.compile`.
"""

import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from patchmill.ingest.base.progress import log
from patchmill.pipeline import Batch
from patchmill.train.clock import Clock
from patchmill.train.engine import choose_precision
from patchmill.train.job.allocators import keep_freed_memory
from patchmill.train.job.isolation import IsolatedError, isolated
from patchmill.train.loss import loss_named
from patchmill.train.memory import GIB
from patchmill.train.network.making import new_network
from patchmill.train.network.operations import averaged_down, with_channels
from patchmill.train.objective import augmenter_for
from patchmill.train.optimisers import Optimisers
from patchmill.train.settings import Settings


def measure_baseline(name: str, settings: Settings, shape: tuple[int, ...], clock: Clock) -> dict[str, Any]:
    """In a process of its own, which none of the switches that Patchmill sets can reach."""
    log.info(f"timing {name} PyTorch")
    try:
        (results,) = isolated(_with_threads, torch.get_num_threads(), name, settings, shape, clock)
    except IsolatedError as error:
        return {"not_measured": f"it {error}".partition("\n")[0]}
    return dict(results)


def _with_threads(threads: int, *arguments: Any) -> dict[str, Any]:
    torch.set_num_threads(threads)
    return time_baseline(*arguments)


def time_baseline(name: str, settings: Settings, shape: tuple[int, ...], clock: Clock) -> dict[str, Any]:
    try:
        return _measure(name, settings, shape, clock)
    except RuntimeError as error:
        # It may need more memory than Patchmill does, or a compiler.
        if isinstance(error, torch.OutOfMemoryError | torch._dynamo.exc.BackendCompilerFailed):
            return {"not_measured": str(error).strip().partition("\n")[0]}
        raise


def _measure(name: str, settings: Settings, shape: tuple[int, ...], clock: Clock) -> dict[str, Any]:
    device, tuned, on_gpu = clock.device, name != "stock", clock.device.type == "cuda"
    began, has_bf16 = time.perf_counter(), choose_precision(device, "auto") == "bf16"
    if on_gpu:
        torch.cuda.set_device(device)
    net = new_network(settings, shape[1], (shape[2], shape[3])).to(device)
    if tuned:
        keep_freed_memory()
        torch.backends.cudnn.benchmark = True
        net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    dtype = torch.bfloat16 if tuned and has_bf16 else torch.float32
    optimisers, objective = Optimisers(net, settings, dtype), loss_named(settings.loss)
    augmenter = augmenter_for(settings, net.working_size, device, None, dtype)
    rows, steps, never = torch.arange(shape[0], device=device), itertools.count(), torch.zeros((), device=device)
    labels = torch.where(rows < settings.labelled, rows // settings.views, -1)
    batch = Batch(patches=torch.rand(shape, device=device), labels=labels, step=0)

    def loss(changes: Tensor | None) -> Tensor:
        patches = averaged_down(with_channels(batch.patches, net.channels), net.working_size)
        if augmenter is not None and changes is not None:
            patches = augmenter.apply(patches, changes)
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            descriptors = net(patches)
        return objective(descriptors, batch, settings)

    run: Callable[[Tensor | None], Tensor] = loss
    if name == "compiled":
        torch.compiler.reset()  # or a second shape in this process would get a slower program, made for any shape
        run = torch.compile(loss)

    def step() -> None:
        changes = augmenter.draw(settings.seed, next(steps), slice(0, len(rows))) if augmenter else None
        torch.autograd.backward(run(changes))
        optimisers.step(settings.learning_rate, skip=never)

    clock.round_ms(step, 1)
    results = {"first_step_s": time.perf_counter() - began}
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)  # past the scratch space of cuDNN's search
    results["step_ms"] = clock.median_ms(step, min(5 if tuned else 3, clock.round_steps))
    return results | ({"peak_allocated_gib": torch.cuda.max_memory_allocated(device) / GIB} if on_gpu else {})

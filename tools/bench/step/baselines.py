"""The reference network's step as stock PyTorch runs it, on patches that are already on the device.

"stock" is float32 with every default. "tuned" has channels-last weights and fused AdamW, with bf16 and cuDNN's search
on a GPU, and on a CPU an allocator that keeps its memory. "compiled" is that, under `torch.compile`.
"""

import time
from typing import Any

import torch

from patchmill.ingest.base.progress import log
from patchmill.tools.bench.clock import Clock
from patchmill.train.engine import choose_precision
from patchmill.train.job.allocators import keep_freed_memory
from patchmill.train.job.isolation import IsolatedError, isolated
from patchmill.train.loss import supcon_loss
from patchmill.train.memory import GIB
from patchmill.train.network.making import new_network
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
    optimizer = torch.optim.AdamW(net.parameters(), fused=tuned or None)
    patches, rows = torch.rand(shape, device=device), torch.arange(shape[0], device=device)
    labelled = settings.identities * settings.views
    labels = torch.where(rows < labelled, rows // settings.views, -1)

    def loss() -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=tuned and has_bf16):
            descriptors = net(patches)
        return supcon_loss(descriptors, labels, labelled=labelled)

    run = loss
    if name == "compiled":
        torch.compiler.reset()  # or a second shape in this process would get a slower program, made for any shape
        run = torch.compile(loss)

    def step() -> None:
        torch.autograd.backward(run())
        optimizer.step()
        optimizer.zero_grad()

    clock.round_ms(step, 1)
    results = {"first_step_s": time.perf_counter() - began}
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)  # past the scratch space of cuDNN's search
    results["step_ms"] = clock.median_ms(step, min(5 if tuned else 3, clock.round_steps))
    return results | ({"peak_allocated_gib": torch.cuda.max_memory_allocated(device) / GIB} if on_gpu else {})

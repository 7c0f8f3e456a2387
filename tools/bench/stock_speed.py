"""The reference network's step as stock PyTorch runs it, on patches that are already on the device.

"stock" is float32 with every default. "tuned" has channels-last weights and fused AdamW, with bf16 and cuDNN's search
on a GPU, and on a CPU an allocator that keeps its memory. "compiled" is that, under `torch.compile`.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from patchmill.ingest.progress import log
from patchmill.tools.bench.clock import Clock
from patchmill.train.checkpoint import new_network
from patchmill.train.cpu.forward import keep_freed_memory
from patchmill.train.loss import supcon_loss
from patchmill.train.memory import GIB
from patchmill.train.settings import Settings


def measure_baseline(name: str, settings: Settings, shape: tuple[int, ...], clock: Clock) -> dict[str, Any]:
    """In a process of its own, which none of the switches that Patchmill sets can reach."""
    log.info(f"timing {name} PyTorch")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_measure, name, settings, shape, clock, torch.get_num_threads()).result()
        except RuntimeError as error:  # it may need more memory than Patchmill does, or a compiler
            return {"not_measured": str(error).strip().partition("\n")[0]}


def _measure(name: str, settings: Settings, shape: tuple[int, ...], clock: Clock, threads: int) -> dict[str, Any]:
    device, tuned, on_gpu = clock.device, name != "stock", clock.device.type == "cuda"
    torch.set_num_threads(threads)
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
        with torch.autocast(device.type, torch.bfloat16, enabled=tuned and on_gpu):
            descriptors = net(patches)
        return supcon_loss(descriptors, labels, labelled=labelled)

    run = torch.compile(loss) if name == "compiled" else loss

    def step() -> None:
        torch.autograd.backward(run())
        optimizer.step()
        optimizer.zero_grad()

    results = {"step_ms": clock.median_ms(step, max(3, clock.round_steps // 4))}
    return results | ({"peak_allocated_gib": torch.cuda.max_memory_allocated(device) / GIB} if on_gpu else {})

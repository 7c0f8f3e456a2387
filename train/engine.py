"""How a network is run: on the fast path or as the plain reference, and in which precision."""

import os
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import Tensor

from patchmill.ingest.errors import PatchmillError
from patchmill.ingest.progress import log
from patchmill.pipeline.devices import resolve_device
from patchmill.train.network import DescriptorNet
from patchmill.train.settings import Placement
from patchmill.train.watchdog import Watchdog


@dataclass(frozen=True)
class Engine:
    net: DescriptorNet
    device: torch.device
    dtype: torch.dtype
    fast: bool

    def __call__(self, patches: Tensor) -> Tensor:
        if self.fast:
            from patchmill.train.kernels.forward import fast_forward  # imports Triton

            return fast_forward(self.net, patches, self.dtype)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            descriptors: Tensor = self.net(patches)
        return descriptors


def start_device(placement: Placement) -> torch.device:
    """Choose the device, and set torch's process-wide switches to match."""
    if placement.threads is not None:
        torch.set_num_threads(placement.threads)
    if placement.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.backends.cudnn.deterministic = True
    device = resolve_device(placement.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Triton launches on the current device
    return device


def choose_engine(net: DescriptorNet, device: torch.device, placement: Placement, watchdog: Watchdog) -> Engine:
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    precision = placement.precision if placement.precision != "auto" else "bf16" if has_bf16 else "fp32"
    if precision == "bf16" and device.type == "cuda" and not has_bf16:
        raise PatchmillError(f"{torch.cuda.get_device_name(device)} has no bf16; use --precision fp32")

    obstacle = (
        "--kernels reference asks for it" if placement.kernels == "reference" else _obstacle(net, device, precision)
    )
    failure = None if obstacle else _self_check(device, net.channels, watchdog)
    if placement.kernels == "fast" and (obstacle or failure):
        raise PatchmillError(f"--kernels fast cannot be had: {obstacle or failure}; leave the flag out to fall back")
    if failure:
        log.warning(f"FALLING BACK to the reference network, which is several times slower: {failure}")
    elif obstacle:
        log.info(f"running the reference network in {precision}: {obstacle}")
    else:
        log.info(
            "running the fast path in bf16 (folded convolutions, Triton kernels): it passed its check on this card"
        )

    fast = not (obstacle or failure)
    # cuDNN's search pays on the narrow layers of the reference, but may choose differently in each process.
    torch.backends.cudnn.benchmark = not fast and not placement.deterministic
    torch.backends.cudnn.allow_tf32 = precision != "fp32"
    return Engine(net.to(device), device, torch.bfloat16 if precision == "bf16" else torch.float32, fast)


def _obstacle(net: DescriptorNet, device: torch.device, precision: str) -> str | None:
    if device.type != "cuda":
        return "the fast path needs a GPU"
    if (net.width, net.size) != (32, (64, 64)):
        return "the fast path is for --width 32 on 64×64 patches"
    if precision != "bf16":
        return "the fast path computes in bf16"
    return None


def _self_check(device: torch.device, channels: int, watchdog: Watchdog) -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed"
    try:
        from patchmill.train.kernels.self_check import SelfCheck

        check = SelfCheck(device, torch.bfloat16, channels)
        if check.has_passed():
            return None
        with watchdog.phase("checking the fast path against the reference, once for this card and software"):
            return check.run()
    except Exception as error:  # a card that we have never seen may fail in any way, and the reference may still run
        return f"the fast path's check raised {type(error).__name__}: {error}"

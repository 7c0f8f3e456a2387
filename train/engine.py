"""How a network is run: on the fast path, compiled or as eager PyTorch, and in which precision."""

import ctypes
import logging
import os
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Self, cast

import pyarrow
import torch
from torch import Tensor

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.pipeline.devices import resolve_device
from patchmill.train.job.launch import Launch, threads_for
from patchmill.train.job.ranks import ALONE, Ranks
from patchmill.train.job.watchdog import phase, waiting_for
from patchmill.train.kernels.recognition import unrecognised
from patchmill.train.network.base import Network
from patchmill.train.network.descriptor_net import DescriptorNet
from patchmill.train.precision import convolutions
from patchmill.train.settings import Placement

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
WAYS = {"reference": "eager PyTorch", "fast": "the fast path", "compiled": "the network under torch.compile"}
COMPILING_SECONDS = 120
"""What `torch.compile` may well take. It says so itself, so the watchdog need not."""


@dataclass(frozen=True)
class Engine:
    net: Network
    device: torch.device
    dtype: torch.dtype
    fast: bool
    recompute: bool = False
    compiled: bool = False
    """In training, the trainer compiles the whole step around it."""

    @property
    def way(self) -> str:
        """As `--kernels` names it."""
        return "fast" if self.fast else "compiled" if self.compiled else "reference"

    @property
    def description(self) -> str:
        precision = next(name for name, dtype in DTYPES.items() if dtype == self.dtype)
        recomputing = ", recomputing activations to save memory" if self.recompute else ""
        return f"{WAYS[self.way]} in {precision}{recomputing}"

    def for_inference(self) -> Self:
        """Of a network that is in training. So little work would never repay compiling it."""
        dtype = torch.promote_types(self.dtype, torch.float32) if self.device.type == "cpu" else self.dtype
        return replace(self, compiled=False, dtype=dtype)

    @property
    def chunk(self) -> int:
        return chunk_size(self.device, self.net.size)

    def convolving(self) -> AbstractContextManager[None]:
        """Around its passes, so that float32 is not TF32."""
        return convolutions(tf32=self.dtype != torch.float32) if self.device.type == "cuda" else nullcontext()

    @cached_property
    def _compiled_net(self) -> Callable[[Tensor], Tensor]:
        from patchmill.train.kernels.compiled import compiled_for_inference  # imports the compiler

        return compiled_for_inference(self.net)

    def __call__(self, patches: Tensor) -> Tensor:
        # Our network takes one channel in the precision that it computes in. Any other gets that of its weights.
        if not (patches.dtype == self.dtype and patches.shape[1] == 1 and isinstance(self.net, DescriptorNet)):
            patches = patches.to(next(self.net.parameters()).dtype)
        if self.fast:
            from patchmill.train.kernels.forward import fast_forward  # imports Triton

            return fast_forward(cast(DescriptorNet, self.net), patches, self.dtype, self.recompute)
        forward = self._compiled_net if self.compiled and not self.net.training else self.net
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            descriptors: Tensor = forward(patches)
        return descriptors


def chunk_size(device: torch.device, shape: tuple[int, int]) -> int:
    """How many patches to describe at once: enough to fill a GPU, or few enough to stay in a CPU's cache."""
    return max(1, (2048 if device.type == "cuda" else 32) * 4096 // (shape[0] * shape[1]))


def start_device(placement: Placement, launch: Launch | None = None) -> torch.device:
    """Choose the device, and set torch's process-wide switches to match."""
    # Left alone, both libraries count the node's cores, and then fight over the few that the job has.
    torch.set_num_threads(placement.threads or threads_for(torch.get_num_threads()))
    pyarrow.set_cpu_count(threads_for(pyarrow.cpu_count()))
    if placement.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.backends.cudnn.deterministic = True
    device = resolve_device(placement.device, launch.local_rank if launch and launch.size > 1 else None)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Triton launches on the current device
        if not (os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF")):
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")  # so that it strands no memory
    else:
        keep_freed_memory()
    return device


def keep_freed_memory() -> None:
    """Have glibc keep what a step frees, so that the next need not fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 2**30)
        # Larger blocks still go back to the system, so that they cannot fragment the heap. Old glibc stops at 32 MiB.
        mallopt(mmap_threshold, 128 * 2**20) or mallopt(mmap_threshold, 32 * 2**20)


def choose_precision(device: torch.device, choice: str, training: bool = True) -> str:
    """A CPU with bf16 in hardware trains in it, but describes in float32, as the exported file will."""
    if device.type == "cpu":
        has_bf16 = training and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
    elif not (has_bf16 := torch.cuda.get_device_capability(device) >= (8, 0)) and choice == "bf16":
        raise PatchmillError(f"{torch.cuda.get_device_name(device)} has no bf16; use --precision fp32")
    return choice if choice != "auto" else "bf16" if has_bf16 else "fp32"


def choose_engine(
    net: Network, device: torch.device, placement: Placement, ranks: Ranks = ALONE, training: bool = True
) -> Engine:
    """Here `--kernels auto` is the fast path wherever it applies. For training, `race.py` asks the clock first."""
    precision = choose_precision(device, placement.precision, training)
    obstacle = obstacle_to_fast_path(net, device, precision, placement.kernels)
    failure = None if obstacle else _self_check(cast(DescriptorNet, net), device)
    # The two paths exchange different sums, so where one rank falls back, all do.
    with waiting_for("the other ranks to choose their kernels"):
        obstacle, failure = next(filter(any, ranks.everyones((obstacle, failure))), (None, None))
    if placement.kernels == "fast" and (obstacle or failure):
        raise PatchmillError(f"--kernels fast cannot be had: {obstacle or failure}")
    if failure:
        log.warning(f"FALLING BACK to eager PyTorch, which is several times slower: {failure}")
    elif obstacle:
        log.debug(f"not on the fast path: {obstacle}")
    fast = not (obstacle or failure)

    if training:  # cuDNN's search pays on eager PyTorch's narrow layers, but may choose differently in each process
        torch.backends.cudnn.benchmark = not fast and not placement.deterministic
    net.to(device, torch.promote_types(DTYPES[precision], torch.float32))
    return Engine(net, device, DTYPES[precision], fast, compiled=placement.kernels == "compiled")


def obstacle_to_fast_path(net: Network, device: torch.device, precision: str, kernels: str) -> str | None:
    if kernels in ("reference", "compiled"):
        return f"--kernels {kernels} asks for it"
    if device.type != "cuda":
        return "the fast path needs a GPU"
    return unrecognised(net) or ("the fast path computes in bf16" if precision != "bf16" else None)


def _self_check(net: DescriptorNet, device: torch.device) -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed"
    try:
        from patchmill.train.kernels.self_check import SelfCheck

        check = SelfCheck(device, torch.bfloat16, net.channels, net.wrap, net.head)
        if check.has_passed():
            return None
        with phase("checking the fast path against eager PyTorch, once for this GPU and software", level=logging.INFO):
            return check.run()
    except Exception as error:  # a GPU that we have never seen may fail in any way, and eager PyTorch may still run
        return f"the fast path's check raised {type(error).__name__}: {error}"

"""Choosing a device, and how much memory it has left."""

import resource

import psutil
import torch
from torch import Tensor

from patchmill.ingest.base.allocation import cgroup_headroom
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.pipeline.drivers import has_kernels_for, unusable_gpu

HOST = torch.device("cpu")


def resolve_device(choice: str | torch.device, local_rank: int | None = None) -> torch.device:
    """The ranks of a node take its GPUs in turn, unless `choice` names one."""
    kind, _, index = str(choice).partition(":")
    if choice != "auto" and (kind not in ("cpu", "cuda") or not (index or "0").isdecimal()):
        raise PatchmillError(f"the device cannot be {str(choice)!r}; choose from auto, cpu, cuda and cuda:N")
    if kind == "cpu":
        return HOST
    device = _gpu(int(index) if index else None, local_rank)
    if device is not None:
        if choice == "auto":
            log.info(f"device auto: chose cuda ({device_name(device)})")
        return device

    trouble = unusable_gpu()
    why = trouble or ("CUDA sees no GPU" if torch.version.cuda else f"torch {torch.__version__} was built without CUDA")
    if choice != "auto":
        raise PatchmillError(f"--device {choice} needs a GPU, but {why}. Otherwise use --device cpu")
    (log.warning if trouble else log.info)(f"device auto: chose cpu ({device_name(HOST)}), since {why}")
    return HOST


def _gpu(index: int | None, local_rank: int | None) -> torch.device | None:
    if not torch.cuda.is_available():
        return None
    if index is None:
        index = torch.cuda.current_device() if local_rank is None else local_rank % torch.cuda.device_count()
    elif index >= torch.cuda.device_count():
        raise PatchmillError(
            f"there is no cuda:{index}: this process sees {torch.cuda.device_count()} GPUs, from cuda:0"
        )
    return torch.device("cuda", index) if has_kernels_for(index) else None


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        unused, total = torch.cuda.mem_get_info(device)
        started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        cap = torch.cuda.get_per_process_memory_fraction(device) if started else 1
        return min(unused + torch.cuda.memory_reserved(device), int(cap * total)) - torch.cuda.memory_allocated(device)
    addresses, _ = resource.getrlimit(resource.RLIMIT_AS)  # ulimit -v
    limits = [psutil.virtual_memory().available, *cgroup_headroom()]
    if addresses != resource.RLIM_INFINITY:
        limits.append(addresses - psutil.Process().memory_info().vms)
    return int(min(limits))


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """By way of pinned memory, or the copy could wait for the GPU."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)

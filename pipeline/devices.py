"""Choosing a device, and how much memory it has left."""

import psutil
import torch

from patchmill.ingest.allocation import cgroup_headroom
from patchmill.ingest.errors import PatchmillError
from patchmill.ingest.progress import log


def resolve_device(choice: str | torch.device, local_rank: int | None = None) -> torch.device:
    """The ranks of a node take its GPUs in turn, unless `choice` names one."""
    if choice == "auto":
        device = resolve_device("cuda" if torch.cuda.is_available() else "cpu", local_rank)
        why = "" if device.type == "cuda" else f", since {_why_no_gpu()}"
        log.info(f"device auto: chose {device.type} ({device_name(device)}){why}")
        return device
    kind, _, index = str(choice).partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise PatchmillError(f"the device cannot be {str(choice)!r}; choose from auto, cpu, cuda and cuda:N")
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise PatchmillError(f"--device {choice} needs a GPU, but {_why_no_gpu()}; get one, or use --device cpu")
    if index and int(index) >= torch.cuda.device_count():
        raise PatchmillError(f"there is no {choice}: this process sees {torch.cuda.device_count()} GPUs, from cuda:0")
    usual = torch.cuda.current_device() if local_rank is None else local_rank % torch.cuda.device_count()
    return torch.device("cuda", int(index) if index else usual)


def _why_no_gpu() -> str:
    return "CUDA sees no GPU" if torch.version.cuda else f"torch {torch.__version__} was built without CUDA"


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return int(min([psutil.virtual_memory().available, *cgroup_headroom()]))

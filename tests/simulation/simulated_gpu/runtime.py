"""`torch.cuda`, NCCL, and the few places where torch's C++ would see the true device."""

from types import SimpleNamespace

import torch
import torch.distributed as dist

from simulated_gpu import GPUS, MEMORY, streams
from simulated_gpu.faults import MIXED_DEVICES, fault
from simulated_gpu.memory import gpu_of, usage, use
from simulated_gpu.streams import gpu_index, quiet, thread

NAME = "Pretend H100"


def _properties(device=None):
    identity = {"name": NAME, "uuid": f"card-{gpu_index(device)}", "major": 9, "minor": 0}
    return SimpleNamespace(**identity, multi_processor_count=1, total_memory=MEMORY)


CUDA = {
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "device_count": lambda: GPUS,
    "current_device": lambda: thread.gpu,
    "set_device": lambda device: setattr(thread, "gpu", gpu_index(device)),
    "device": streams.OnDevice,
    "get_device_properties": _properties,
    "get_device_name": lambda device=None: NAME,
    "get_device_capability": lambda device=None: (9, 0),
    "is_bf16_supported": lambda **_: True,
    # Streams
    "Stream": streams.Stream,
    "Event": streams.Event,
    "stream": streams.on_stream,
    "current_stream": streams.current_stream,
    "synchronize": streams.synchronize,
    "is_current_stream_capturing": lambda: False,
    "_sleep": lambda cycles: None,
    # Memory
    "mem_get_info": lambda device=None: (MEMORY - usage.now, MEMORY),
    "memory_allocated": lambda device=None: usage.now,
    "memory_reserved": lambda device=None: usage.now,
    "max_memory_allocated": lambda device=None: usage.peak,
    "max_memory_reserved": lambda device=None: usage.peak,
    "reset_peak_memory_stats": lambda device=None: setattr(usage, "peak", usage.now),
    "get_per_process_memory_fraction": lambda device=None: usage.fraction,
    "set_per_process_memory_fraction": lambda fraction, device=None: setattr(usage, "fraction", fraction),
    "empty_cache": lambda: None,
    # The GPU draws from the host's generator.
    "get_rng_state": lambda device=None: torch.zeros(0, dtype=torch.uint8),
    "set_rng_state": lambda state, device=None: None,
}


def patch_torch(_torch):
    for name, value in CUDA.items():
        setattr(torch.cuda, name, value)

    autocast = torch.autocast.__init__
    torch.autocast.__init__ = lambda self, device_type, *more, **keywords: autocast(
        self, "cpu" if device_type == "cuda" else device_type, *more, **keywords
    )
    group = torch._C._group_tensors_by_device_and_dtype
    torch._C._group_tensors_by_device_and_dtype = lambda *arguments: {
        (found[0][0][0].device, dtype): found for (_, dtype), found in group(*arguments).items()
    }
    torch.compile = lambda function, **_: function  # Inductor cannot build for a GPU that is not there
    _run_nccl_over_gloo()
    _profile_operators_as_kernels()


def _run_nccl_over_gloo():
    new_group, all_reduce = dist.new_group, dist.all_reduce

    def checked_all_reduce(tensor, op=dist.ReduceOp.SUM, group=None):
        if group is not None and gpu_of(tensor) != thread.gpu:
            fault(MIXED_DEVICES, "NCCL got a tensor that is not on this rank's GPU")
        if gpu_of(tensor) is not None:
            use(tensor, streams.current_stream())
        with quiet():
            return all_reduce(tensor, op, group)

    dist.new_group = lambda backend=None, **keywords: new_group(backend="gloo", **keywords)
    dist.all_reduce = checked_all_reduce


def _profile_operators_as_kernels():
    averages = torch.profiler.profile.key_averages

    def as_kernels(profile):
        for event in (events := averages(profile)):
            event.device_type, event.self_device_time_total = torch.autograd.DeviceType.CUDA, event.self_cpu_time_total
        return events

    torch.profiler.profile.key_averages = as_kernels

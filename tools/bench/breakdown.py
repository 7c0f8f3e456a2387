"""Where a step's time goes, the bytes that it moves, and the least time that it could take."""

import copy
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from patchmill.tools.bench.harness import Work, median_ms, seconds_of
from patchmill.train.network.base import Network

LISTED_KERNELS = 16
PROFILED_STEPS = 3
IDLE_OPERATORS = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"}
"""These touch no memory."""
PASSES = 5
"""The fewest over each convolution's output: it is written, and read each way; its gradient is written and read."""


def synchronizer(device: torch.device) -> Work:
    return partial(torch.get_device_module(device).synchronize, device)


def ms_by_kernel(step: Work, device: torch.device) -> dict[str, float]:
    """The costliest kernels of a step on a GPU, or its costliest operators on a CPU."""
    with torch.profiler.profile() as profile:
        seconds_of(step, PROFILED_STEPS, synchronizer(device))
    microseconds: Counter[str] = Counter()
    for event in profile.key_averages():
        if device.type == "cpu":
            microseconds[event.key] += event.self_cpu_time_total
        elif event.device_type.name == "CUDA" and not event.is_user_annotation:
            microseconds[event.key[:100]] += event.self_device_time_total
    costliest = dict(microseconds.most_common(LISTED_KERNELS))
    costliest["all others"] = microseconds.total() - sum(costliest.values())
    return {name: total / PROFILED_STEPS / 1e3 for name, total in costliest.items()}


def traffic(step: Work) -> dict[str, float]:
    """An eager step's operators, and the bytes of all that each takes and gives. A view moves nothing."""
    moved: list[int] = []

    class Counting(TorchDispatchMode):  # type: ignore[no-untyped-call]
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = operator(*args, **kwargs or {})
            if not operator.is_view and operator.overloadpacket.__name__ not in IDLE_OPERATORS:
                moved.append(sum(leaf.nbytes for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)))
            return result

    with Counting():  # type: ignore[no-untyped-call]
        step()
    return {"operators": len(moved), "moved_gb": sum(moved) / 1e9}


def floor(net: Network, patches: Tensor, dtype: torch.dtype) -> dict[str, float]:
    """The longer of two times: the network's arithmetic at a matrix product's rate, and its bytes at a copy's."""
    flop, activations = _work_of_a_patch(net)
    flop *= len(patches)
    least_bytes = patches.numel() + PASSES * len(patches) * activations * dtype.itemsize

    # The product and the copy are no larger than the step, so that timing them takes no longer.
    side = min(8192, max(256, int((flop / 2) ** (1 / 3)) // 256 * 256))
    matrix = torch.randn(side, side, device=patches.device, dtype=dtype)
    source, target = torch.ones(2, min(2**26, least_bytes // 8), device=patches.device)
    works = {"product": lambda: matrix @ matrix, "copy": lambda: target.copy_(source)}
    ms = median_ms(works, 3, synchronizer(patches.device))
    flop_a_ms, bytes_a_ms = 2 * side**3 / ms["product"], 2 * source.nbytes / ms["copy"]
    return {
        "step_tflop": flop / 1e12,
        "matrix_tflop_a_second": flop_a_ms / 1e9,
        "step_gb": least_bytes / 1e9,
        "copy_gb_a_second": bytes_a_ms / 1e6,
        "step_ms": max(flop / flop_a_ms, least_bytes / bytes_a_ms),
    }


def _work_of_a_patch(net: Network) -> tuple[int, int]:
    """The operations of its forward and backward passes, and the values that the convolutions give."""
    net = copy.deepcopy(net).cpu().float().eval()
    outputs: list[int] = []
    for module in net.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_hook(lambda _module, _inputs, output: outputs.append(output.numel()))
    with FlopCounterMode(display=False) as counter:
        torch.autograd.backward(net(torch.rand(1, net.channels, *net.size)).sum())
    return counter.get_total_flops(), sum(outputs)

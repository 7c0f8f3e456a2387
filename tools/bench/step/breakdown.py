"""Where a step's time goes, the bytes that it moves, and the least that it could take."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from patchmill.train.clock import Clock
from patchmill.train.memory import Footprint
from patchmill.train.network.making import new_network
from patchmill.train.settings import Settings

LISTED = 16
IDLE = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"}
"""Operators that touch no memory."""
PASSES = 5
"""The fewest over each convolution's output: it is written, and read each way; its gradient is written and read."""


def by_kernel(step: Callable[[], object], clock: Clock) -> dict[str, float]:
    """Milliseconds a step for the costliest kernels, or on a CPU operators."""
    steps = min(3, clock.round_steps)
    with torch.profiler.profile() as profile:
        clock.round_ms(step, steps)
    microseconds: Counter[str] = Counter()
    for event in profile.key_averages():
        if clock.device.type == "cpu":
            microseconds[event.key] += event.self_cpu_time_total
        elif event.device_type.name == "CUDA" and not event.is_user_annotation:
            microseconds[event.key[:100]] += event.self_device_time_total
    costliest = dict(microseconds.most_common(LISTED))
    costliest["all others"] = microseconds.total() - sum(costliest.values())
    return {name: time / steps / 1e3 for name, time in costliest.items()}


def traffic(step: Callable[[], object]) -> dict[str, float]:
    """An eager step's operators, and the bytes of all that each takes and gives. A view moves nothing."""
    moved: list[int] = []

    class Counting(TorchDispatchMode):  # type: ignore[no-untyped-call]
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = operator(*args, **kwargs or {})
            if not operator.is_view and operator.overloadpacket.__name__ not in IDLE:
                moved.append(sum(leaf.nbytes for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)))
            return result

    with Counting():  # type: ignore[no-untyped-call]
        step()
    return {"operators": len(moved), "moved_gb": sum(moved) / 1e9}


def floor(settings: Settings, shape: tuple[int, ...], dtype: torch.dtype, clock: Clock) -> dict[str, float]:
    """The longer of two times: the network's arithmetic at the rate of a large product, and its bytes at a copy's."""
    patch = shape[1], (shape[2], shape[3])
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        net = new_network(settings, *patch)
        torch.autograd.backward(net(torch.empty(shape[0], net.channels, *net.size)).sum())
    maps = sum(Footprint.of(new_network(settings, *patch)).maps) * shape[0] * dtype.itemsize
    work, least_bytes = counter.get_total_flops(), math.prod(shape) + PASSES * maps
    side = 256 if clock.brief else 8192 if clock.device.type == "cuda" else 1024
    rate, bandwidth = matrix_rate(clock, dtype, side), copy_rate(clock, 2**20 if clock.brief else 2**28)
    return {
        "step_tflop": work / 1e12,
        "matrix_tflop_a_second": rate / 1e12,
        "step_gb": least_bytes / 1e9,
        "copy_gb_a_second": bandwidth / 1e9,
        "step_ms": max(work / rate, least_bytes / bandwidth) * 1e3,
    }


def copy_rate(clock: Clock, size: int) -> float:
    """Bytes a second, read and written."""
    source, target = torch.ones(2, size // 4, device=clock.device)
    return 2 * size / clock.median_ms(lambda: target.copy_(source)) * 1e3


def matrix_rate(clock: Clock, dtype: torch.dtype, side: int) -> float:
    """Operations a second in a square matrix product."""
    matrix = torch.randn(side, side, device=clock.device, dtype=dtype)
    return 2 * side**3 / clock.median_ms(lambda: matrix @ matrix) * 1e3

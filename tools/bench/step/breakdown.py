"""Where a step's time goes, and the least that it could take."""

from collections import Counter
from collections.abc import Callable

import torch
from torch.utils.flop_counter import FlopCounterMode

from patchmill.tools.bench.clock import Clock
from patchmill.train.network.making import new_network
from patchmill.train.settings import Settings

LISTED = 16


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


def floor(settings: Settings, shape: tuple[int, ...], dtype: torch.dtype, clock: Clock) -> dict[str, float]:
    """The convolutions as they are written, forward and backward, at the rate of a large matrix product."""
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        torch.autograd.backward(new_network(settings, shape[1], (shape[2], shape[3]))(torch.empty(shape)).sum())
    side = 256 if clock.brief else 8192 if clock.device.type == "cuda" else 1024
    rate, work = matrix_rate(clock, dtype, side), counter.get_total_flops()
    return {"step_tflop": work / 1e12, "matrix_tflop_a_second": rate / 1e12, "step_ms": work / rate * 1e3}


def matrix_rate(clock: Clock, dtype: torch.dtype, side: int) -> float:
    """Operations a second in a square matrix product."""
    matrix = torch.randn(side, side, device=clock.device, dtype=dtype)
    return 2 * side**3 / clock.median_ms(lambda: matrix @ matrix) * 1e3

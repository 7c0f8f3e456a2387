"""Timing work that a GPU may finish later than the host."""

import statistics
import time
from collections.abc import Callable

import torch


def median_seconds(work: Callable[[], object], device: torch.device, rounds: int = 1, calls: int = 1) -> float:
    """Of one call. It is the median over so many `rounds` of so many `calls`, after a round for warming up."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    seconds = []
    for _ in range(1 + rounds):
        began = now()
        for _ in range(calls):
            work()
        seconds.append((now() - began) / calls)
    return statistics.median(seconds[1:])

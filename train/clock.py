"""Timing work that a GPU may finish later than the host."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Clock:
    device: torch.device
    rounds: int
    brief: bool = False
    """One step a round, to try a benchmark rather than to measure with it."""

    @property
    def round_steps(self) -> int:
        return 1 if self.brief else 20 if self.device.type == "cuda" else 3

    def round_ms(self, work: Callable[[], object], times: int | None = None) -> float:
        times = times or self.round_steps
        self._wait()
        began = time.perf_counter()
        for _ in range(times):
            work()
        self._wait()
        return (time.perf_counter() - began) / times * 1e3

    def median_ms(self, work: Callable[[], object], times: int | None = None) -> float:
        """The median over the rounds, after one for warming up."""
        return statistics.median([self.round_ms(work, times) for _ in range(self.rounds + 1)][1:])

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

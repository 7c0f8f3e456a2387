"""The training loop's clock. It tells the watchdog what a turn takes, and the ranks when to stop together."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from patchmill.pipeline import Batch
from patchmill.train.job.ranks import Ranks
from patchmill.train.job.stopping import Stopper
from patchmill.train.job.watchdog import expect, expect_work_on, phase, waiting_for, working_on

COMPILING_SECONDS = 120
"""What `torch.compile` may well take. It says so itself, so the watchdog need not."""
SLOW_SECONDS = 5
"""A step that takes longer is saved at once, so that Ctrl-C need not wait for the next."""


class Pacer:
    def __init__(self, stopper: Stopper, ranks: Ranks, device: torch.device, compiles: bool) -> None:
        self.stopper, self.ranks, self.device, self.compiles = stopper, ranks, device, compiles
        self._step, self._turns, self._is_last, self._began, self._longest = 0, 0, False, 0.0, 0.0
        self.step_was_slow = False
        expect_work_on(device.type)

    def turns(self, batches: Iterator[Batch], first: int, last: int) -> Iterator[tuple[int, Batch]]:
        """Each step's number, counted from 1, and its batch."""
        for step in range(first, last + 1):
            self._step, self._turns, self._is_last, self._began = step, self._turns + 1, step == last, time.monotonic()
            with waiting_for(f"the batch of step {step:,}, from the corpus's storage", "waiting for data"):
                batch = next(batches)
            yield step, batch

    @contextmanager
    def stepping(self, finish: Callable[[], None], is_saved: Callable[[], bool]) -> Iterator[None]:
        """The first step builds the kernels, so it is timed to its `finish`. `is_saved` speaks of the steps before."""
        began = time.monotonic()
        self.stopper.may_abandon_step = lambda: self.ranks.size == 1 and is_saved()
        if self._turns > 1:
            with working_on(f"step {self._step:,}, on {self.device}", "steps"):
                yield
        else:
            self.stopper.arm()
            with phase("the first step", COMPILING_SECONDS * self.compiles):
                yield
                finish()
        self.stopper.may_abandon_step = lambda: False
        self.step_was_slow = time.monotonic() - began > SLOW_SECONDS

    def reason_to_stop(self, saving_seconds: float) -> int:
        """Any rank's reason to end after this turn, or 0."""
        # The first step is a guide only until there has been a second.
        self._longest = max(time.monotonic() - self._began, self._longest if self._turns > 2 else 0)
        expect(self._longest)
        with working_on(f"the other ranks to finish step {self._step:,}", "steps"):
            return 0 if self._is_last else self.ranks.highest(self.stopper.reason(self._longest + saving_seconds))

"""Never silent, and never stuck: phases are logged with their times, and a long wait says what it is for.

A call that may wait wraps itself in `waiting_for`. That costs nothing unless it runs inside a `with Watchdog(...)`.
"""

import logging
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self

from patchmill.ingest.base.progress import log
from patchmill.train.job.stopping import Status, leave

LEAST_BUSY = 0.05
"""The share of a core that tells work from polling."""


@dataclass
class _Wait:
    what: str
    patience: float
    waited: float = 0.0
    """Counted in the watcher's ticks, so that a job's suspension is no stall."""
    computed: float = 0.0
    """The ticks in which the watched thread was at work."""


class Watchdog:
    """A wait is reported after `stall_seconds`, and ends the process after `timeout`, unless that is 0."""

    def __init__(self, stall_seconds: float, timeout: float = 0.0, prefix: str = "") -> None:
        self.stall_seconds, self.timeout, self._prefix = stall_seconds, timeout, prefix
        self.seconds: dict[str, float] = defaultdict(float)
        """Where the time has gone, by account."""
        self.computes_on_cpu = False
        """Then a thread that uses the CPU is getting on. One that waits for a GPU uses it too, by spinning."""
        self._wait: _Wait | None = None
        self._watched, self._done = threading.current_thread(), threading.Event()
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def _watch(self) -> None:
        tick, used = min(1.0, self.stall_seconds / 4), time.clock_gettime(self._cpu_clock)
        while not self._done.wait(tick):
            before, used = used, time.clock_gettime(self._cpu_clock)
            if (wait := self._wait) is None:
                continue
            if self.computes_on_cpu and used - before > LEAST_BUSY * tick:
                wait.computed += tick
                if wait.computed >= wait.patience:
                    wait.patience = 2 * wait.computed
                    log.info(f"{self._prefix}still computing {wait.what}, after {wait.computed:.0f} s")
                continue
            wait.waited += tick
            over = 0 < self.timeout <= wait.waited
            if over or wait.waited >= wait.patience:
                wait.patience = 2 * wait.waited
                log.error(f"{self._prefix}still waiting after {wait.waited:.0f} s for: {wait.what}\n{self._stacks()}")
            if over:
                leave(Status.STALLED, f"{self._prefix}gave up waiting for {wait.what}; --stall-timeout sets how long")

    def _stacks(self) -> str:
        frames, text = sys._current_frames(), ""
        for thread in threading.enumerate():
            if (thread is self._watched or thread.name.startswith("patchmill")) and thread.ident in frames:
                text += f"Stack of {thread.name}:\n" + "".join(traceback.format_stack(frames[thread.ident], limit=12))
        return text.rstrip()

    def __enter__(self) -> Self:
        self._thread.start()
        self._outer = _on_duty.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _on_duty.reset(self._outer)
        self._done.set()
        self._thread.join()


_on_duty: ContextVar[Watchdog | None] = ContextVar("watchdog", default=None)


@contextmanager
def waiting_for(what: str, account: str = "start-up", usual_seconds: float = 0.0) -> Iterator[None]:
    """The time goes to the `account` of the outermost wait. An inner one is at least as patient as that."""
    if (watchdog := _on_duty.get()) is None:
        yield
        return
    outer, began = watchdog._wait, time.monotonic()
    patience = max(outer.patience if outer else watchdog.stall_seconds, 3 * usual_seconds)
    watchdog._wait = _Wait(what, patience)
    try:
        yield
    finally:
        watchdog._wait = outer
        if outer is None:
            watchdog.seconds[account] += time.monotonic() - began


@contextmanager
def phase(what: str, usual_seconds: float = 0.0, level: int = logging.DEBUG) -> Iterator[None]:
    """A wait that is logged, and then its time. At the default `level`, only `--verbose` shows it."""
    log.log(level, f"{what} ...")
    began = time.monotonic()
    with waiting_for(what, usual_seconds=usual_seconds):
        yield
    log.debug(f"{what} took {time.monotonic() - began:.1f} s")


def expect_work_on(device_type: str) -> None:
    if watchdog := _on_duty.get():
        watchdog.computes_on_cpu = device_type == "cpu"


def seconds_spent() -> dict[str, float]:
    return dict(watchdog.seconds) if (watchdog := _on_duty.get()) else {}

"""How a run ends before its last step, and the exit status that tells a job script what to do next."""

import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NoReturn, Self

import psutil

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log

SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
TIME_IS_UP = 255
"""A reason to stop that is no signal's number."""
EXIT_SECONDS = 3.0
GRACE_SECONDS = 1.0
"""After Ctrl-C, a step gets this long to finish. One that would be all that is lost is then abandoned."""
ECHO_SECONDS = 1.0
"""A launcher may pass on a signal that this process also got itself. Only a later Ctrl-C is a person's second."""
INTERRUPTED = 128 + signal.SIGINT


class Status(IntEnum):
    CRASHED = 1
    REFUSED = 2
    DIVERGED = 3
    RANK_LOST = 69
    STOPPED = 75
    """Everything is saved, and the same command carries on: the only status to requeue on."""
    STALLED = 124


class RunError(PatchmillError):
    def __init__(self, message: str, status: Status) -> None:
        super().__init__(message)
        self.status = status


def leave(status: int, message: str | None) -> NoReturn:
    """End the process from any thread, without waiting for what may never return. A run survives that as a kill."""
    if message is not None:
        print(f"error: {message}", file=sys.stderr, flush=True)
    os._exit(status)


def name_of(reason: int) -> str:
    return "the time limit" if reason == TIME_IS_UP else signal.Signals(reason).name


def _stopped_early(number: int) -> Status:
    log.info(f"stopped by {name_of(number)} before the first step; the same command carries on")
    return Status.STOPPED


class Stopper:
    """Watches the clock and, inside a `with`, listens for the signals. The limit counts from `began`, a Unix time."""

    def __init__(self, time_limit: float | None = None, began: float | None = None) -> None:
        age = time.time() - (began or psutil.Process().create_time())
        self._deadline = None if time_limit is None else time.monotonic() + time_limit - age
        self._signal, self._signalled, self._armed = 0, 0.0, False
        self._may_abandon_step: Callable[[], bool] = lambda: False

    @contextmanager
    def stepping(self, may_abandon: Callable[[], bool]) -> Iterator[None]:
        """From the first step on there is progress to save, so a signal waits for the end of the step.

        Ctrl-C waits only a moment while `may_abandon` says that nothing else would be lost.
        """
        self._armed, self._may_abandon_step = True, may_abandon
        yield
        self._may_abandon_step = lambda: False

    def reason(self, seconds_needed: float) -> int:
        """Why to stop now, or 0. `seconds_needed` is what one more step and then a checkpoint may take."""
        if self._deadline is not None and time.monotonic() + 2 * seconds_needed + EXIT_SECONDS >= self._deadline:
            return self._signal or TIME_IS_UP
        return self._signal

    def _receive(self, number: int, _frame: object) -> None:
        insists = self._signal == number == signal.SIGINT and time.monotonic() - self._signalled > ECHO_SECONDS
        if insists or (number == signal.SIGINT and not self._armed):
            raise KeyboardInterrupt
        if not self._armed:
            self._signal = number  # so that a second one cannot cut the exit short
            raise SystemExit(Status.STOPPED)  # a handler must not log, since it may have interrupted a write
        self._signal, self._signalled = number, time.monotonic()

    def _overhear(self, pipe: int) -> None:
        """No handler runs while the main thread is inside torch, for a long step or a rank that has already left."""
        first_ctrl_c = None
        with open(pipe, "rb", buffering=0) as numbers:
            while heard := numbers.read(1):
                number = heard[0]
                if number in SIGNALS and not self._armed:
                    if not self._done.wait(EXIT_SECONDS) and not self._armed:
                        leave(INTERRUPTED if number == signal.SIGINT else _stopped_early(number), None)
                elif number != signal.SIGINT:
                    continue
                elif first_ctrl_c is None:
                    first_ctrl_c = time.monotonic()
                    log.info("stopping as soon as the work so far is saved; press Ctrl-C again to leave at once")
                    threading.Thread(target=self._abandon_slow_step, name="stopper", daemon=True).start()
                elif time.monotonic() - first_ctrl_c > ECHO_SECONDS:
                    self._leave_unless_done_in(0.2)

    def _abandon_slow_step(self) -> None:
        while not self._done.wait(GRACE_SECONDS):
            if self._may_abandon_step():
                self._leave_unless_done_in(0)

    def _leave_unless_done_in(self, seconds: float) -> None:
        if not self._done.wait(seconds):
            log.info("interrupted; the same command carries on from what was saved")
            leave(INTERRUPTED, None)

    def __enter__(self) -> Self:
        pipe, self._wakeup = os.pipe()
        os.set_blocking(self._wakeup, False)
        self._usual_wakeup, self._done = signal.set_wakeup_fd(self._wakeup), threading.Event()
        threading.Thread(target=self._overhear, args=[pipe], name="stopper", daemon=True).start()
        self._usual = {number: signal.signal(number, self._receive) for number in SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._signal and not self._armed:
            _stopped_early(self._signal)
        signal.set_wakeup_fd(self._usual_wakeup)
        os.close(self._wakeup)
        for number, handler in self._usual.items():
            # The run is saved. A signal that reaches this rank late must not change its exit status.
            signal.signal(number, signal.SIG_IGN if self._signal and number != signal.SIGINT else handler)
        for number in signal.SIGTERM, signal.SIGUSR1:  # nor may a first one, in the second that torch takes to unload
            atexit.register(signal.signal, number, signal.SIG_IGN)

"""Never silent: phases are announced with their times, and a long wait says what it is waiting for."""

import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from patchmill.ingest.progress import log


@dataclass
class _Wait:
    what: str
    began: float
    patience: float


class Watchdog:
    def __init__(self, stall_seconds: float) -> None:
        self.stall_seconds = stall_seconds
        self._wait: _Wait | None = None
        self._watched, self._done = threading.current_thread(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    @contextmanager
    def phase(self, what: str) -> Iterator[None]:
        log.info(f"{what} ...")
        began = time.monotonic()
        with self.waiting_for(what):
            yield
        log.info(f"{what} took {time.monotonic() - began:.1f} s")

    @contextmanager
    def waiting_for(self, what: str, usual_seconds: float = 0.0) -> Iterator[None]:
        outer, self._wait = self._wait, _Wait(what, time.monotonic(), max(self.stall_seconds, 3 * usual_seconds))
        try:
            yield
        finally:
            self._wait = outer

    def _watch(self) -> None:
        while not self._done.wait(min(1.0, self.stall_seconds / 4)):
            if (wait := self._wait) is not None and (waited := time.monotonic() - wait.began) >= wait.patience:
                wait.patience = 2 * waited
                log.warning(f"still waiting after {waited:.0f} s for: {wait.what}\n{self._stacks()}")

    def _stacks(self) -> str:
        frames, text = sys._current_frames(), ""
        for thread in threading.enumerate():
            if (thread is self._watched or thread.name.startswith("patchmill")) and thread.ident in frames:
                text += f"Stack of {thread.name}:\n" + "".join(traceback.format_stack(frames[thread.ident], limit=12))
        return text.rstrip()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

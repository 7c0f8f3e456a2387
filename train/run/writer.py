"""Rank 0's writing during a run. A sync on a cluster's disk can take many steps, so training goes on meanwhile."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from patchmill.train.job.watchdog import seconds_spent
from patchmill.train.run.checkpoint import Checkpoint
from patchmill.train.run.folder import RunFolder
from patchmill.train.run.metrics import MetricsLog


class Writer:
    def __init__(self, run: RunFolder, step: int) -> None:
        self.run, self.metrics, self.slowest_seconds = run, MetricsLog(run.path, step), 0.0
        self._earlier_seconds = run.timing() if step else {}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="patchmill-checkpoints")
        self._written: Future[None] | None = None

    @property
    def is_busy(self) -> bool:
        written = self._written
        return written is not None and not written.done()

    def save_best(self, checkpoint: Checkpoint) -> None:
        data = checkpoint.to_bytes()
        self._in_background(lambda: self.run.save_best(data))

    def save_last(self, checkpoint: Checkpoint) -> None:
        self.metrics.flush()
        data = checkpoint.to_bytes()
        earlier = self._earlier_seconds
        timing = earlier | {name: earlier.get(name, 0) + more for name, more in seconds_spent().items()}

        def save() -> None:
            self.metrics.sync()  # a checkpoint must never be ahead of the log
            self.run.save_last(data)
            self.run.save_timing(timing)

        self._in_background(save)

    def wait(self) -> None:
        """Return once everything is on the disk, or raise what kept it off."""
        written, self._written = self._written, None
        if written is not None:
            written.result()

    def close(self) -> None:
        self._thread.shutdown()
        self.metrics.close()

    def _in_background(self, write: Callable[[], None]) -> None:
        def timed() -> None:
            began = time.monotonic()
            write()
            self.slowest_seconds = max(self.slowest_seconds, time.monotonic() - began)

        self.wait()
        self._written = self._thread.submit(timed)

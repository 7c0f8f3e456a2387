"""Rank 0's writing during a run. A sync on a cluster's disk can take many steps, so training goes on meanwhile."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from patchmill.train.run.checkpoint import Checkpoint
from patchmill.train.run.folder import RunFolder
from patchmill.train.run.metrics import Journal


class Scribe:
    def __init__(self, run: RunFolder, step: int, seconds: Mapping[str, float]) -> None:
        """`seconds` is where this process's time goes, which adds to that of the run's earlier ones."""
        self.run, self.journal, self.slowest_seconds = run, Journal(run.path, step), 0.0
        self._seconds, self._earlier = seconds, run.timing() if step else {}
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="patchmill-checkpoints")
        self._written: Future[None] | None = None

    def save_best(self, checkpoint: Checkpoint) -> None:
        data = checkpoint.to_bytes()
        self._in_background(lambda: self.run.save_best(data))

    def save_last(self, checkpoint: Checkpoint) -> None:
        self.journal.flush()
        data = checkpoint.to_bytes()
        timing = self._earlier | {name: self._earlier.get(name, 0) + more for name, more in self._seconds.items()}

        def save() -> None:
            self.journal.sync()  # a checkpoint must never be ahead of the journal
            self.run.save_last(data)
            self.run.save_timing(timing)

        self._in_background(save)

    def wait(self) -> None:
        """Return once everything is on the disk, or raise what kept it off."""
        written, self._written = self._written, None
        if written is not None:
            written.result()

    def close(self) -> None:
        self._writer.shutdown()
        self.journal.close()

    def _in_background(self, write: Callable[[], None]) -> None:
        def timed() -> None:
            began = time.monotonic()
            write()
            self.slowest_seconds = max(self.slowest_seconds, time.monotonic() - began)

        self.wait()
        self._written = self._writer.submit(timed)

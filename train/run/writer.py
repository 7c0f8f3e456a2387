"""The one writer to a run's folder. A sync on a cluster's disk can take many steps, so training goes on meanwhile."""

import json
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from patchmill.ingest.base.durable import atomic_write, write_atomically
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.corpus.runs import note_run
from patchmill.train.job.lease import Lease
from patchmill.train.job.watchdog import seconds_spent
from patchmill.train.run.checkpoint import BEST, LAST, PREVIOUS, Checkpoint, if_whole
from patchmill.train.run.folder import FORMAT, MANIFEST, RUN, SETTINGS, TIMING, VERSION, RunFolder
from patchmill.train.run.metrics import MetricsLog
from patchmill.train.settings import Settings


class Writer:
    """It begins the run, or carries it on after `step`."""

    def __init__(self, run: RunFolder, lease: Lease, settings: Settings, corpus: Corpus, step: int = 0) -> None:
        self.path, self._run, self._lease = run.path, run, lease
        RunFolder(run.path).refuse_foreign_files()  # again, since starting may have taken minutes
        about = {"format": FORMAT, "version": VERSION, "corpus": corpus.location}
        lease.confirm()
        write_atomically(self.path / RUN, json.dumps(about).encode() + b"\n")
        write_atomically(self.path / SETTINGS, settings.to_toml().encode())
        write_atomically(self.path / MANIFEST, corpus.manifest.to_bytes())
        note_run(corpus.path, self.path, corpus.manifest)

        self.metrics, self.slowest_seconds = MetricsLog(self.path, step), 0.0
        self._earlier_seconds = run.timing() if step else {}
        self._last_is_whole = if_whole(self.path / LAST) is not None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="patchmill-checkpoints")
        self._written: Future[None] | None = None

    @property
    def is_busy(self) -> bool:
        written = self._written
        return written is not None and not written.done()

    def save_best(self, checkpoint: Checkpoint) -> None:
        data = checkpoint.to_bytes()

        def save() -> None:
            self._lease.confirm()
            self._run.refuse_foreign_checkpoints(BEST)
            write_atomically(self.path / BEST, data)

        self._in_background(save)

    def save_last(self, checkpoint: Checkpoint) -> None:
        self.metrics.flush()
        data, earlier = checkpoint.to_bytes(), self._earlier_seconds
        timing = earlier | {name: earlier.get(name, 0) + more for name, more in seconds_spent().items()}

        def save() -> None:
            self.metrics.sync()  # a checkpoint must never be ahead of the log
            self._lease.confirm()
            self._run.refuse_foreign_checkpoints(LAST, PREVIOUS)
            # A damaged last checkpoint must not push out the good previous one.
            previous = self.path / PREVIOUS if self._last_is_whole else None
            with atomic_write(self.path / LAST, keep_old_as=previous) as file:
                file.write(data)
            self._last_is_whole = True
            write_atomically(self.path / TIMING, json.dumps(timing).encode() + b"\n")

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

"""`metrics.jsonl` and its mirror for TensorBoard."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from patchmill.ingest.base.durable import write_atomically

METRICS = "metrics.jsonl"
FLUSH_SECONDS = 1.0


class MetricsLog:
    """It has no thread of its own, as TensorBoard's writer has, so that a full disk is an error like any other."""

    def __init__(self, run: Path, step: int) -> None:
        """Carry on after `step`, dropping what a killed process wrote past its last checkpoint."""
        self._path, kept = run / METRICS, []
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with suppress(ValueError, KeyError, TypeError):
                if json.loads(line)["step"] <= step:
                    kept.append(line + b"\n")
        write_atomically(self._path, b"".join(kept))
        self._lines, self._flushed = self._path.open("ab"), 0.0
        # TensorBoard reads the files in the order of their names.
        self._events = (run / f"events.out.tfevents.{time.time():017.6f}").open("xb")
        self._add_event(file_version="brain.Event:2")
        # This tells it to drop those steps too.
        self._add_event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, **values: float | None) -> None:
        with _naming(self._lines):
            self._lines.write(json.dumps({"step": step, **values}, allow_nan=False).encode() + b"\n")
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items() if value is not None]
        self._add_event(step=step, summary=Summary(value=scalars))
        if time.monotonic() - self._flushed >= FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        for file in self._lines, self._events:
            with _naming(file):
                file.flush()
        self._flushed = time.monotonic()

    def sync(self) -> None:
        """Put what has been flushed on the disk. Another thread may do this."""
        with _naming(self._lines):
            os.fsync(self._lines.fileno())

    def close(self) -> None:
        with _naming(self._events), self._events, _naming(self._lines), self._lines:
            pass

    def _add_event(self, **content: Any) -> None:
        with _naming(self._events):
            RecordWriter(self._events).write(Event(wall_time=time.time(), **content).SerializeToString())


@contextmanager
def _naming(file: BinaryIO) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.filename = error.filename or file.name
        raise

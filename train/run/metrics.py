"""A run's `metrics.jsonl`, and a copy of it for TensorBoard where that is installed."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

from patchmill.ingest.base.durable import write_atomically

METRICS = "metrics.jsonl"
FLUSH_SECONDS = 1.0


class MetricsLog:
    """It writes TensorBoard's records itself, since TensorBoard's writer has a thread that would hide a full disk."""

    def __init__(self, run: Path, step: int) -> None:
        """Carry on after `step`, dropping what a killed process wrote past its last checkpoint."""
        path, kept = run / METRICS, []
        for line in path.read_bytes().splitlines() if step and path.exists() else ():
            with suppress(ValueError, KeyError, TypeError):
                if json.loads(line)["step"] <= step:
                    kept.append(line + b"\n")
        write_atomically(path, b"".join(kept))
        self._lines, self._flushed = path.open("ab"), 0.0
        self._events: BinaryIO | None = None
        if find_spec("tensorboard"):
            # TensorBoard reads the files in the order of their names.
            self._events = (run / f"events.out.tfevents.{time.time():017.6f}").open("xb")
            _write_event(self._events, file_version="brain.Event:2")
            # So that it drops those steps too.
            _write_event(self._events, step=step + 1 if step else 0, session_log={"status": "START"})

    def write(self, step: int, **values: float | None) -> None:
        with _naming(self._lines):
            self._lines.write(json.dumps({"step": step, **values}, allow_nan=False).encode() + b"\n")
        if self._events:
            scalars = [{"tag": name, "simple_value": value} for name, value in values.items() if value is not None]
            _write_event(self._events, step=step, summary={"value": scalars})
        if time.monotonic() - self._flushed >= FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        for file in filter(None, [self._lines, self._events]):
            with _naming(file):
                file.flush()
        self._flushed = time.monotonic()

    def sync(self) -> None:
        """Put what has been flushed on the disk. Another thread may do this."""
        with _naming(self._lines):
            os.fsync(self._lines.fileno())

    def close(self) -> None:
        try:
            with _naming(self._lines):
                self._lines.close()
        finally:
            if self._events:
                with _naming(self._events):
                    self._events.close()


def _write_event(file: BinaryIO, **content: Any) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    with _naming(file):
        RecordWriter(file).write(Event(wall_time=time.time(), **content).SerializeToString())


@contextmanager
def _naming(file: BinaryIO) -> Iterator[None]:
    """An error in writing to an open file does not say which file that is."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or file.name
        raise

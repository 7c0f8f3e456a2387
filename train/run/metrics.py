"""`metrics.jsonl` and its mirror for TensorBoard."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from patchmill.ingest.base.durable import write_atomically

METRICS = "metrics.jsonl"
FLUSH_SECONDS = 1.0


class MetricsLog:
    def __init__(self, run: Path, step: int) -> None:
        """Carry on after `step`, dropping what a killed process wrote past its last checkpoint."""
        path, kept = run / METRICS, []
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError, KeyError, TypeError):
                if json.loads(line)["step"] <= step:
                    kept.append(line + b"\n")
        write_atomically(path, b"".join(kept))
        self._file, self._flushed = path.open("a"), 0.0
        self._events = EventFileWriter(str(run), flush_secs=5)
        # This tells TensorBoard to drop those steps too.
        self._events.add_event(
            Event(wall_time=time.time(), step=step + 1, session_log=SessionLog(status=SessionLog.START))
        )

    def write(self, step: int, **values: float | None) -> None:
        self._file.write(json.dumps({"step": step, **values}, allow_nan=False) + "\n")
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items() if value is not None]
        self._events.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=scalars)))
        if time.monotonic() - self._flushed >= FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        self._file.flush()
        self._flushed = time.monotonic()

    def sync(self) -> None:
        """Put what has been flushed on the disk. Another thread may do this."""
        os.fsync(self._file.fileno())
        self._events.flush()

    def close(self) -> None:
        self._events.close()
        self._file.close()

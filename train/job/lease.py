"""One writer to a run's folder, even where the file system's locks do not reach from node to node.

The holder keeps changing a small file. Another node takes over only once it has watched that file stand still, so no
two clocks are compared; and a holder that was merely frozen finds out before it writes again.
"""

import errno
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from patchmill.ingest.base.durable import sole_writer
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log

BEAT_SECONDS, STALE_SECONDS = 2.0, 20.0


class Lease:
    def __init__(self, folder: Path) -> None:
        self.folder, self.path, self._beats = folder, folder / ".lease", 0
        self._holder: dict[str, Any] = {"node": socket.gethostname(), "pid": os.getpid(), "token": uuid.uuid4().hex}

    def take(self) -> None:
        seen = self._read()
        if seen is not None and not self._is_alive(seen):
            self.path.unlink(missing_ok=True)
        try:
            with suppress(FileExistsError), self.path.open("xb") as file:
                file.write(self._next_beat())
        except OSError as error:  # a full disk leaves an empty file, which the next job would have to wait out
            self.path.unlink(missing_ok=True)
            error.filename = str(self.folder)
            raise
        self.confirm()

    def confirm(self) -> None:
        seen = self._read() or {}
        if seen.get("token") != self._holder["token"]:
            raise PatchmillError(
                f"another training run is writing to {self.folder} (process {seen.get('pid', '?')} on "
                f"{seen.get('node', 'some node')}); wait for it, or choose another folder"
            )

    def renew(self, until: threading.Event) -> None:
        """A lease that has been lost is left alone, for the next checkpoint to report."""
        while not until.wait(BEAT_SECONDS):
            # Opened once for both, so that a successor's new file is never overwritten. On NFS, closing publishes it.
            with suppress(OSError), self.path.open("r+b") as file:
                if self._holder["token"].encode() in file.read():
                    file.seek(0)
                    file.write(self._next_beat())

    def _is_alive(self, holder: dict[str, Any]) -> bool:
        if holder.get("node") == self._holder["node"] and not psutil.pid_exists(holder["pid"]):
            return False
        log.info(f"another job has held {self.folder}; watching {STALE_SECONDS:.0f} s for a sign of life")
        deadline = time.monotonic() + STALE_SECONDS
        while (seen := self._read()) == holder and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
        return seen not in (None, holder)

    def _read(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self.path.read_bytes()))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):  # the second is NFS's word for "removed by another node"
                return None
            raise
        except (ValueError, TypeError):  # its writer died before the first byte
            return {}

    def _next_beat(self) -> bytes:
        """Always the same length, or a reader could get the new text cut to the old size."""
        self._beats += 1
        return json.dumps(self._holder | {"beat": f"{self._beats:012}"}).encode()


@contextmanager
def leased(folder: Path) -> Iterator[Lease]:
    with _removed_if_unused(folder), sole_writer(folder, "training run", has_fallback=True):
        lease, done = Lease(folder), threading.Event()
        lease.take()
        beating = threading.Thread(target=lease.renew, args=[done], name="lease", daemon=True)
        beating.start()
        try:
            yield lease
        finally:
            done.set()
            beating.join()
            with suppress(PatchmillError, OSError):
                lease.confirm()
                lease.path.unlink()


@contextmanager
def _removed_if_unused(folder: Path) -> Iterator[None]:
    """A run that is refused leaves no empty folders."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        yield
    finally:
        with suppress(OSError):
            for path in new:
                path.rmdir()

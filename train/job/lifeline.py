"""One rank's failure ends all ranks, even those that wait inside a collective which will never finish.

Each rank beats in the job's key-value store, and listens for its neighbour's beat and for a posted failure.
"""

import json
import threading
import time
import traceback
from contextlib import suppress
from typing import Any, NoReturn, Self

from torch.distributed import DistError

from patchmill.ingest.base.errors import PatchmillError
from patchmill.train.job.stopping import RunError, Status, leave

BEAT_SECONDS = 0.5
MISSED_BEATS = 120
"""Counted, not timed, so that a job which was suspended as a whole wakes unharmed."""
UNANSWERED_SECONDS = 60


class Lifeline:
    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.store, self.rank, self.neighbour = store, rank, (rank + 1) % size
        self._done, self._leaving = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._listen, name="lifeline", daemon=True)
        self._unanswered = 0

    def _listen(self) -> None:
        heard, missed = 0, 0
        while not self._done.wait(BEAT_SECONDS):
            try:
                self.store.add(f"beat/{self.rank}", 1)
                before, heard = heard, self.store.add(f"beat/{self.neighbour}", 0)
                missed, self._unanswered = missed + 1 if heard == before else 0, 0
                if missed >= MISSED_BEATS or self.store.check(["failure"]):
                    self._fail(Status.RANK_LOST, f"rank {self.neighbour} has died or cannot be reached")
            except RuntimeError:
                if not self._done.wait(2 * BEAT_SECONDS):  # rank 0 may just have finished a moment before this one
                    self._fail(Status.RANK_LOST, "rank 0 has died or cannot be reached")

    def _watch_the_store(self) -> None:
        """A store whose node has frozen or lost its network neither answers nor hangs up."""
        while self._thread.is_alive():
            if self._unanswered >= UNANSWERED_SECONDS:
                leave(Status.RANK_LOST, f"rank {self.rank}: rank 0 has died or cannot be reached")
            self._unanswered += 1
            self._thread.join(1)

    def _fail(self, status: int, message: str) -> NoReturn:
        """The first failure to be posted is the cause, and every rank leaves with its status."""
        self._leaving.acquire()
        rank = self.rank
        with suppress(RuntimeError):
            rank, status, message = json.loads(
                self.store.compare_set("failure", "", json.dumps([rank, status, message]))
            )
        if self.rank == 0:
            time.sleep(3 * BEAT_SECONDS)  # the store may live in this process, and the others have yet to read it
        leave(status, f"rank {rank}: {message}" if self.rank in (0, rank) else None)

    def __enter__(self) -> Self:
        self._thread.start()
        threading.Thread(target=self._watch_the_store, name="lifeline's store", daemon=True).start()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        match error:
            case None:
                self._done.set()
                self._thread.join()
            case PatchmillError() | OSError():
                self._fail(error.status if isinstance(error, RunError) else Status.REFUSED, str(error))
            case SystemExit() | KeyboardInterrupt():
                self._fail(Status.STOPPED, "stopped by a signal; the same command carries on")
            case RuntimeError() if isinstance(error, DistError) or "gloo" in str(error):  # gloo has no type of its own
                self._fail(Status.RANK_LOST, f"another rank has died or cannot be reached ({error})")
            case _:
                traceback.print_exception(error)
                self._fail(Status.CRASHED, f"{type(error).__name__}: {error}")

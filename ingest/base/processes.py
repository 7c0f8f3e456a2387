"""Work spread over forked processes, where threads would wait for the GIL. Only a command may fork."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_work: Callable[[int], Any]
"""In a worker. It comes with the fork, so only numbers and results are pickled."""


def forked_map(work: Callable[[Item], Result], items: Sequence[Item], workers: int) -> Generator[Result, None, None]:
    """The results in order. What fails in a worker is done again here, and so raises as it would without them."""
    done = 0
    if (workers := min(workers, len(items))) > 1:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _begin, (lambda n: work(items[n]),))
        try:
            with suppress(BrokenExecutor):  # a worker was killed, as for want of memory
                for results in pool.map(_attempt, range(len(items))):
                    yield results[0] if results else work(items[done])
                    done += 1
        finally:
            pool.shutdown(cancel_futures=True)
    yield from map(work, items[done:])


def _begin(work: Callable[[int], Any]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    """An orphan would wait for work for ever, and hold its parent's locks."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _attempt(number: int) -> list[Any]:
    try:
        return [_work(number)]
    except Exception:
        return []

"""Work spread over forked processes, where threads would wait for the GIL. Only a command may fork."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from typing import TypeVar

Item = TypeVar("Item")

_work: Callable[[int], object]
"""In a worker. It comes with the fork, so nothing but numbers is pickled."""


def prepared(prepare: Callable[[Item], object], items: Sequence[Item], workers: int) -> Generator[Item, None, None]:
    """Each item, once another process has tried to `prepare` it into a file.

    The caller does whatever it then finds undone, and so meets any error itself.
    """
    done = 0
    if (workers := min(workers, len(items))) > 1:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _begin, (lambda n: prepare(items[n]),))
        try:
            with suppress(BrokenExecutor):  # a worker was killed, as for want of memory
                for _ in pool.map(_attempt, range(len(items))):
                    yield items[done]
                    done += 1
        finally:
            pool.shutdown(cancel_futures=True)
    yield from items[done:]


def _begin(work: Callable[[int], object]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    """An orphan would wait for work for ever, and hold its parent's locks."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _attempt(number: int) -> None:
    with suppress(Exception):
        _work(number)

"""Work spread over threads, with results in order and a bound on how far it runs ahead."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from patchmill.ingest.base.allocation import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")


def default_workers(most: int = 4) -> int:
    """Beyond `most`, threads would only wait for the GIL."""
    return min(most, usable_cores())


def ordered_map(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int, ahead: int = 0
) -> Generator[Result, None, None]:
    """`ahead` more items may wait for a thread, which evens out their coming."""
    pool = ThreadPoolExecutor(workers, thread_name_prefix="patchmill")
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > workers + ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)

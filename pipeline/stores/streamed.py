"""Patches gathered from a rolling window of whole shards, for a corpus larger than memory or on slow storage."""

import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from patchmill.ingest.corpus.reading import Indices
from patchmill.pipeline.decoders.staging import Staged
from patchmill.pipeline.sampling.sampler import Sampler
from patchmill.pipeline.stores.mapped import MappedStore
from patchmill.pipeline.stores.shard_reading import ShardReader
from patchmill.pipeline.stores.store import Decoder, Parcel, Result, Store
from patchmill.pipeline.stores.window import Booking, Window

FETCHERS = 2
"""The same on every machine, so that a window that fitted its budget on one fits it on the next."""


class StreamedStore(Store):
    """`capacities` are the window's, and `shared` says that other ranks on this node read the same shards.

    `decoder` and `optional` are as for the mapped store.
    """

    def __init__(
        self,
        sampler: Sampler,
        device: torch.device,
        capacities: Sequence[int],
        decoder: str = "torch",
        shared: bool = False,
        optional: bool = False,
    ) -> None:
        self.corpus, self.device = sampler.corpus, device
        self.window = Window(ShardReader(sampler.corpus, shared), sampler.dealers, capacities)
        self._inside = MappedStore(self.window.corpus, device, decoder, optional)
        self._outside = MappedStore(sampler.corpus, device)
        weakref.finalize(self, self.window.stop)  # or the threads of a store that is never closed would keep its memory

    @property
    def decoder(self) -> Decoder:  # type: ignore[override]
        return self._inside.decoder

    def fetch(self, samples: Indices, views: Indices) -> Parcel:
        """Under `stream` a step's patches are in the window. Any others are read at random from the files."""
        with self.window.hold_if_in(np.unique(self.corpus.shard_of[samples]).tolist()) as held:
            store = self._inside if held else self._outside
            if self.device.type == "cuda":  # torch recycles pinned buffers
                return store.fetch(samples, views)
            # glibc reuses NumPy's arrays, but leaves holes between torch's aligned ones: twenty batches' worth.
            rows = store.corpus.gather(samples, views)
        return store.decoder.send(Staged([torch.from_numpy(array) for array in rows if array is not None]))

    def stream(self, work: Callable[[int], Result], steps: Iterable[int]) -> Generator[Result, None, None]:
        """Each step's shards are in the window while `work` is on that step."""

        def held(booking: Booking) -> Result:
            with self.window.hold(booking):
                return work(booking.step)

        pool = ThreadPoolExecutor(FETCHERS, thread_name_prefix="patchmill-fetch")
        bookings: deque[Booking] = deque(maxlen=FETCHERS + 1)
        pending: deque[Future[Result]] = deque()
        try:
            for step in steps:
                bookings.append(self.window.book(step))  # here and not on the threads, which start in any order
                pending.append(pool.submit(held, bookings[-1]))
                if len(pending) > FETCHERS:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            self.window.withdraw(bookings)  # first, or a thread might wait behind a step that will never come
            pool.shutdown(cancel_futures=True)

    def close(self) -> None:
        self.window.close()
        self._inside.close()
        self._outside.close()

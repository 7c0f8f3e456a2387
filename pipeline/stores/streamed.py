"""Patches gathered from a rolling window of whole shards, for a corpus larger than memory or on slow storage.

Steps queue for the window in the order that they were booked, and it follows the first in the queue. A step starts once
all of its shards are in, and a shard in use is never replaced, so the queue always moves.
"""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.corpus.sample import Bytes
from patchmill.pipeline.sampling.dealing import Dealer
from patchmill.pipeline.sampling.sampler import Sampler
from patchmill.pipeline.stores.mapped import MappedStore, Result
from patchmill.pipeline.stores.shard_reading import ShardReader, new_buffer

FETCHERS = 2
"""The same on every machine, so that a window that fitted its budget on one fits it on the next."""
READERS = 2
"""One keeps the disk busy while the other is between requests."""
PARTING_SECONDS = 2.5
"""How long closing waits for a read, which on a stalled server may go on for minutes."""


class StreamedStore(MappedStore):
    """It fetches only within `stream`. `shared` says that other ranks on this node read the same shards.

    `capacities` are how many shards to hold for each dealer: its span, and any that are read ahead.
    """

    def __init__(
        self,
        sampler: Sampler,
        device: torch.device,
        capacities: Sequence[int],
        decoder: str = "torch",
        optional: bool = False,
        shared: bool = False,
    ) -> None:
        self.window = Window(ShardReader(sampler.corpus, shared), sampler.dealers, capacities)
        weakref.finalize(self, self.window.stop)  # or the threads of a store that is never closed would keep its memory
        super().__init__(self.window.corpus, device, decoder, optional)

    def stream(self, work: Callable[[int], Result], steps: Iterable[int]) -> Generator[Result, None, None]:
        bookings: deque[_Booking] = deque(maxlen=FETCHERS + 1)

        def book(step: int) -> _Booking:  # here and not on the threads, which start in any order
            bookings.append(self.window.book(step))
            return bookings[-1]

        with closing(ordered_map(partial(self.window.serve, work), map(book, steps), FETCHERS)) as results:
            try:
                for result in results:  # noqa: UP028 (`yield from` would wait for the threads before they are woken)
                    yield result
            finally:
                self.window.withdraw(bookings)

    def close(self) -> None:
        self.window.close()
        super().close()


@dataclass(eq=False)
class _Booking:
    step: int
    shards: list[int]


@dataclass(eq=False)
class _Slot:
    buffer: Bytes
    shard: int | None = None
    reading: bool = False
    failure: Exception | None = None


class Window:
    def __init__(self, reader: ShardReader, dealers: Sequence[Dealer], capacities: Sequence[int]) -> None:
        held: dict[int, _Slot] = {}
        self._reader, self._dealers, self._held = reader, dealers, held
        self.corpus = reader.corpus.served_from(lambda shard: held[shard].buffer)
        sizes = [max(map(reader.corpus.shard_size, dealer.stock.shards.tolist())) for dealer in dealers]
        self._slots = [[_Slot(new_buffer(size)) for _ in range(n)] for size, n in zip(sizes, capacities, strict=True)]
        self._queue: list[_Booking] = []
        self._running: list[_Booking] = []
        self._next_step: int | None = None
        self._changed, self._closed = threading.Condition(), False
        self._threads = [
            threading.Thread(target=self._read, name="patchmill-window", daemon=True) for _ in range(READERS)
        ]
        for thread in self._threads:
            thread.start()

    def book(self, step: int) -> _Booking:
        """A place in the queue, which must then be either served or withdrawn."""
        booking = _Booking(step, [shard for dealer in self._dealers for shard in dealer.needs(step)])
        with self._changed:
            self._queue.append(booking)
            self._next_step = step + 1
            self._changed.notify_all()
        return booking

    def withdraw(self, bookings: Sequence[_Booking]) -> None:
        """Threads that wait for these get an error."""
        with self._changed:
            self._queue = [booking for booking in self._queue if booking not in bookings]
            self._changed.notify_all()

    def serve(self, work: Callable[[int], Result], booking: _Booking) -> Result:
        """Wait for a step's shards, and keep them in place during its work."""
        with self._changed:
            try:
                self._changed.wait_for(lambda: self._is_ready(booking))
            finally:
                self.withdraw([booking])
            self._running.append(booking)
        try:
            return work(booking.step)
        finally:
            with self._changed:
                self._running.remove(booking)
                self._changed.notify_all()

    def stop(self) -> None:
        """Let the threads end, without waiting for them."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def close(self) -> None:
        self.stop()
        for thread in self._threads:
            thread.join(PARTING_SECONDS)
        with self._changed:
            self._changed.wait_for(lambda: not self._running, PARTING_SECONDS)
            while self._held:
                self._reader.forget(self._held.popitem()[0])
            self._slots = []

    def _is_ready(self, booking: _Booking) -> bool:
        if self._closed or booking not in self._queue:
            raise PatchmillError(f"the stream was closed before step {booking.step}; open another to go on")
        slots = [self._held.get(shard) for shard in booking.shards]
        for slot in slots:  # a shard that could not be read ahead stops only the steps that need it
            if slot and slot.failure:
                raise slot.failure
        return all(slot and not slot.reading for slot in slots)

    def _read(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or any(self._tasks()))
                if self._closed:
                    return
                _, shard, slot = min(self._tasks(), key=lambda task: task[0])
                if slot.shard is not None:
                    del self._held[slot.shard]
                    self._reader.forget(slot.shard)
                slot.shard, slot.reading, slot.failure, self._held[shard] = shard, True, None, slot
            try:
                self._reader.read(shard, slot.buffer)
                self.corpus.distrust(shard)
            except Exception as error:
                slot.failure = error
            with self._changed:
                slot.reading = False
                self._changed.notify_all()

    def _tasks(self) -> Iterator[tuple[int, int, _Slot]]:
        """For each dealer with a shard to read and room for it: how far ahead that is, the shard, and the room."""
        step = self._queue[0].step if self._queue else self._next_step
        if step is None:
            return
        in_use = {shard for booking in self._running for shard in booking.shards}
        for dealer, slots in zip(self._dealers, self._slots, strict=True):
            # A shard is upcoming twice at most: in this epoch, and in the next.
            wanted = list(dict.fromkeys(itertools.islice(dealer.upcoming(step), 2 * len(slots))))[: len(slots)]
            kept = in_use.union(wanted)
            missing = [shard for shard in wanted if shard not in self._held]
            spare = [slot for slot in slots if slot.shard not in kept and not slot.reading]
            if missing and spare:
                yield wanted.index(missing[0]) - len(dealer.needs(step)), missing[0], spare[0]

"""The shards that the coming steps need, held in a fixed number of buffers and read ahead on threads.

Steps queue for the window in the order that they were booked, and it follows the first in the queue. A step takes all
of its shards at once or none, and a shard in use is never replaced, so the queue always moves.
"""

import itertools
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.corpus.sample import Bytes
from patchmill.pipeline.sampling.dealing import Dealer
from patchmill.pipeline.stores.shard_reading import ShardReader, new_buffer

READERS = 2
"""One keeps the disk busy while the other is between requests."""
PARTING_SECONDS = 5.0
"""How long closing waits for a read, which on a stalled server may go on for minutes."""


@dataclass(eq=False)
class Booking:
    step: int
    shards: list[int]


@dataclass(eq=False)
class _Slot:
    buffer: Bytes
    shard: int | None = None
    reading: bool = False
    users: int = 0
    failure: Exception | None = None


class Window:
    """`capacities` are how many shards to hold for each dealer: its span, and any that are read ahead."""

    def __init__(self, reader: ShardReader, dealers: Sequence[Dealer], capacities: Sequence[int]) -> None:
        self._reader, self._dealers = reader, dealers
        held: dict[int, _Slot] = {}
        self._held, self.corpus = held, reader.corpus.served_from(lambda shard: held[shard].buffer)
        """`corpus` serves the shards that the caller is holding."""
        self.bytes_read = 0
        sizes = [max(map(reader.corpus.shard_size, dealer.stock.shards.tolist())) for dealer in dealers]
        self._slots = [[_Slot(new_buffer(size)) for _ in range(n)] for size, n in zip(sizes, capacities, strict=True)]
        self._queue: list[Booking] = []
        self._next_step: int | None = None
        self._changed, self._closed = threading.Condition(), False
        self._threads: list[threading.Thread] = []

    def book(self, step: int) -> Booking:
        """A place in the queue, which must then be either held or withdrawn."""
        booking = Booking(step, [shard for dealer in self._dealers for shard in dealer.needs(step)])
        with self._changed:
            self._queue.append(booking)
            self._next_step = step + 1
            self._start_readers()
            self._changed.notify_all()
        return booking

    def withdraw(self, bookings: Iterable[Booking]) -> None:
        """Threads that wait for these get an error."""
        with self._changed:
            withdrawn = set(bookings)
            self._queue = [booking for booking in self._queue if booking not in withdrawn]
            self._changed.notify_all()

    @contextmanager
    def hold(self, booking: Booking) -> Iterator[None]:
        """Wait for a step's shards, and keep them in place meanwhile."""
        with self._changed:
            try:
                while not self._is_ready(booking):
                    self._changed.wait()
            finally:
                self.withdraw([booking])
            slots = self._pin(booking.shards)
        try:
            yield
        finally:
            self._unpin(slots)

    @contextmanager
    def hold_if_in(self, shards: Sequence[int]) -> Iterator[bool]:
        """Whether these shards are all in the window. If so, they stay meanwhile."""
        with self._changed:
            held = all(map(self._is_in, shards))
            slots = self._pin(shards if held else [])
        try:
            yield held
        finally:
            self._unpin(slots)

    def stop(self) -> None:
        """Let the threads end, without waiting for them."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def close(self) -> None:
        self.stop()
        deadline = time.monotonic() + PARTING_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        with self._changed:
            self._changed.wait_for(lambda: not any(slot.users for slot in self._held.values()), PARTING_SECONDS)
            while self._held:
                self._reader.forget(self._held.popitem()[0])
            self._slots = []

    def _is_in(self, shard: int) -> bool:
        slot = self._held.get(shard)
        return slot is not None and not slot.reading and slot.failure is None

    def _is_ready(self, booking: Booking) -> bool:
        if self._closed or booking not in self._queue:
            raise PatchmillError(f"the stream was closed before step {booking.step}; open another to go on")
        for shard in booking.shards:  # a shard that could not be read ahead stops only the steps that need it
            if shard in self._held and (failure := self._held[shard].failure):
                raise failure
        return all(map(self._is_in, booking.shards))

    def _pin(self, shards: Sequence[int]) -> list[_Slot]:
        slots = [self._held[shard] for shard in shards]
        for slot in slots:
            slot.users += 1
        return slots

    def _unpin(self, slots: list[_Slot]) -> None:
        with self._changed:
            for slot in slots:
                slot.users -= 1
            self._changed.notify_all()

    def _start_readers(self) -> None:
        while len(self._threads) < READERS and not self._closed:
            name = f"patchmill-window-{len(self._threads)}"
            self._threads.append(threading.Thread(target=self._read_on, name=name, daemon=True))
            self._threads[-1].start()

    def _read_on(self) -> None:
        while task := self._await_task():
            shard, slot = task
            failure = None
            try:
                self._reader.read(shard, slot.buffer)
                self.corpus.distrust(shard)
            except Exception as error:
                failure = error
            with self._changed:
                slot.reading, slot.failure = False, failure
                self.bytes_read += 0 if failure else self.corpus.shard_size(shard)
                self._changed.notify_all()

    def _await_task(self) -> tuple[int, _Slot] | None:
        with self._changed:
            while not self._closed:
                if tasks := list(self._tasks()):
                    _, shard, slot = min(tasks, key=lambda task: task[0])
                    if slot.shard is not None:
                        del self._held[slot.shard]
                        self._reader.forget(slot.shard)
                    slot.shard, slot.reading, slot.failure, self._held[shard] = shard, True, None, slot
                    return shard, slot
                self._changed.wait()
        return None

    def _tasks(self) -> Iterator[tuple[int, int, _Slot]]:
        """For each dealer with a shard to read and room for it: how far ahead that is, the shard, and the room."""
        step = self._queue[0].step if self._queue else self._next_step
        assert step is not None
        for dealer, slots in zip(self._dealers, self._slots, strict=True):
            wanted = dict.fromkeys(itertools.islice(_distinct(dealer.upcoming(step)), len(slots)))
            missing = next(((place, shard) for place, shard in enumerate(wanted) if shard not in self._held), None)
            spare = next((s for s in slots if s.shard not in wanted and not s.reading and not s.users), None)
            if missing and spare:
                yield missing[0] - len(dealer.needs(step)), missing[1], spare


def _distinct(shards: Iterable[int]) -> Iterator[int]:
    seen = set()
    for shard in shards:
        if shard not in seen:
            seen.add(shard)
            yield shard

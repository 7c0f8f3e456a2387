"""Dealing things that lie in shards: each once an epoch, a hand a step, from all the shards or from a few at a time.

The things are numbered through the shards, one shard after another. They are identities, or confusers.
"""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from patchmill.ingest.corpus.reading import Indices
from patchmill.pipeline.sampling import chance


class Stock(NamedTuple):
    name: str
    shards: Indices
    """Positions in the manifest."""
    counts: Indices
    """How many things each of those shards has: one or more."""
    hand: int


@lru_cache(maxsize=8)
def _shuffled(seed: int, what: str, epoch: int, count: int) -> Indices:
    return chance.permutation(chance.key(seed, what, epoch), count)


class WholeDealer:
    """An epoch is one shuffle of everything. Its last hand is filled up from its first."""

    def __init__(self, stock: Stock, seed: int) -> None:
        self.stock, self.span, self._seed, self._count = stock, len(stock.shards), seed, int(stock.counts.sum())

    def deal(self, step: int) -> Indices:
        hand, count = self.stock.hand, self._count
        epoch, turn = divmod(step, math.ceil(count / hand))
        return _shuffled(self._seed, self.stock.name, epoch, count)[np.arange(turn * hand, (turn + 1) * hand) % count]

    def needs(self, step: int) -> list[int]:
        return list(self.upcoming(step))

    def upcoming(self, step: int) -> Iterator[int]:
        return map(int, self.stock.shards)


class _Epoch(NamedTuple):
    order: Indices
    """The stock's shards, shuffled."""
    bounds: Indices
    """Where each of them starts in the line, and where the line ends."""
    starts: Indices
    """How many things are dealt before each stretch, and in all."""


class RollingDealer:
    """An epoch lines the things up, shard after shard, and deals them in rounds. For a window of 3:

        shard A   a a a . . . .     Round r takes every third thing of the shards r - 2, r - 1 and r.
        shard B   . b b b . . .     So a shard is used up in three rounds, each time in other company,
        shard C   . . c c c . .     and the window empties at an epoch's end as the next one's fills.
        shard D   . . . d d d .
        shard E   . . . . e e e
        round     0 1 2 3 4 5 6

    A stretch is what is shuffled together: a round, or the first or last two, of which one has a single shard.
    The last hand is filled up from the one before it.
    """

    def __init__(self, stock: Stock, seed: int, window: int) -> None:
        self.stock, self.window, self._seed = stock, min(window, len(stock.shards)), seed
        self._firsts, self._count = np.cumsum(stock.counts) - stock.counts, int(stock.counts.sum())
        rounds = len(stock.shards) + self.window - 1
        self._edges = np.arange(rounds + 1) if self.window == 1 else np.r_[0, 2 : rounds - 1, rounds]
        """Each stretch's first round, and the number of rounds."""
        self.span = self._span()
        self._epoch, self._stretch = lru_cache(4)(self._line_up), lru_cache(4)(self._shuffle_stretch)
        self._shard = lru_cache(self.span + 1)(self._shuffle_shard)

    def deal(self, step: int) -> Indices:
        epoch, start, stretches, repeats = self._locate(step)
        things = np.concatenate([self._stretch(epoch, stretch) for stretch in stretches])
        return np.roll(things[start - self._epoch(epoch).starts[stretches[0]] :][: self.stock.hand], -repeats)

    def needs(self, step: int) -> list[int]:
        """The shards that a step's things may come from. There are `span` at most."""
        epoch, _, stretches, _ = self._locate(step)
        places = self._in_window(self._edges[stretches[0]], self._edges[stretches[-1] + 1] - 1)
        return [int(shard) for shard in self.stock.shards[self._epoch(epoch).order[places]]]

    def upcoming(self, step: int) -> Iterator[int]:
        """Those, and then the shards that later steps need, soonest first, until every one has been named."""
        epoch, _, stretches, _ = self._locate(step)
        oldest = max(0, self._edges[stretches[0]] - self.window + 1)
        places = itertools.chain(self._epoch(epoch).order[oldest:], self._epoch(epoch + 1).order)
        return (int(self.stock.shards[place]) for place in places)

    def _span(self) -> int:
        """The window, and a shard for each edge between rounds that a hand may cross, in the worst order of shards."""
        smallest, window = np.sort(self.stock.counts), self.window
        # Each is a floor under what 1, 2, ... rounds in a row hold, while the window is full.
        evenly = smallest[:window].sum() // window * np.arange(1, len(smallest) + 1)
        fewest = np.maximum(evenly, np.cumsum(smallest - 1))
        crossed = 1 + int((fewest <= self.stock.hand - 2).sum()) if self.stock.hand > 1 else 0
        return min(window + crossed, len(smallest))

    def _locate(self, step: int) -> tuple[int, int, range, int]:
        """A step's epoch, where in that its hand starts, the stretches that it touches, and how many are repeats."""
        hand = self.stock.hand
        epoch, turn = divmod(step, math.ceil(self._count / hand))
        start = min(turn * hand, self._count - hand)
        first, stop = np.searchsorted(self._epoch(epoch).starts, [start, start + hand - 1], "right")
        return epoch, start, range(first - 1, stop), turn * hand - start

    def _in_window(self, first_round: int, last_round: int) -> Indices:
        """The places in an epoch's order that these rounds take from."""
        return np.arange(max(0, first_round - self.window + 1), min(last_round + 1, len(self.stock.shards)))

    def _line_up(self, epoch: int) -> _Epoch:
        order = chance.permutation(chance.key(self._seed, self.stock.name, "shards", epoch), len(self.stock.shards))
        bounds, rounds = np.r_[0, np.cumsum(self.stock.counts[order])], np.arange(self._edges[-1])
        low, high = bounds[np.maximum(rounds - self.window + 1, 0)], bounds[np.minimum(rounds + 1, len(order))]
        sizes = (rounds - low) // self.window - (rounds - high) // self.window
        return _Epoch(order, bounds, np.r_[0, np.cumsum(sizes)][self._edges])

    def _shuffle_stretch(self, epoch: int, stretch: int) -> Indices:
        order, bounds, _ = self._epoch(epoch)
        things = np.concatenate(
            [
                self._shard(epoch, order[place])[(round_ - bounds[place]) % self.window :: self.window]
                for round_ in range(self._edges[stretch], self._edges[stretch + 1])
                for place in self._in_window(round_, round_).tolist()
            ]
        )
        key = chance.key(self._seed, self.stock.name, "stretch", epoch, stretch)
        return things[chance.permutation(key, len(things))]

    def _shuffle_shard(self, epoch: int, which: int) -> Indices:
        key = chance.key(self._seed, self.stock.name, "shard", epoch, int(which))
        things: Indices = self._firsts[which] + chance.permutation(key, self.stock.counts[which])
        return things


Dealer = WholeDealer | RollingDealer

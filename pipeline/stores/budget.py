"""The host memory that streaming takes: the window, the shards read ahead, the batches on their way and the order."""

import math

import torch

from patchmill.pipeline.sampling.dealing import Dealer, WholeDealer
from patchmill.pipeline.sampling.sampler import Sampler
from patchmill.pipeline.stores.shard_reading import buffer_bytes
from patchmill.pipeline.stores.streamed import FETCHERS

READ_AHEAD = 2
"""Shards of identities: one for each reading thread."""
INDEX_BYTES = 128
"""For each sample of the corpus, in the arrays of the index and of the sampler."""
SCRATCH_BYTES = 8 * 2**20
"""At most, for the pieces in which patches are copied and inflated."""
HEAP_BYTES = 32 * 2**20
"""glibc may keep freed blocks up to this size, and always gives larger ones back."""


def shard_bytes(sampler: Sampler) -> int:
    """The size of the shards that a sampler draws from."""
    return sum(sampler.corpus.shard_size(shard) for d in sampler.dealers for shard in d.stock.shards.tolist())


class Footprint:
    """What one rank needs to stream a sampler's batches. Each shard that it holds counts `copies` times."""

    def __init__(self, sampler: Sampler, device: torch.device, copies: float = 1) -> None:
        self._sampler, corpus = sampler, sampler.corpus
        largest = [max(map(corpus.shard_size, dealer.stock.shards.tolist())) for dealer in sampler.dealers]
        self._buffers = [math.ceil(copies * buffer_bytes(size)) for size in largest]
        index = INDEX_BYTES * len(corpus)
        if corpus.remote:  # a local index is mapped
            index += int(corpus.index.nbytes)
        self._fixed = index + _batches_bytes(sampler, device)

    def least(self, window: int | None, ahead: int = 0) -> int:
        dealers = self._sampler.with_window(window).dealers
        capacities = [dealer.span for dealer in dealers]
        capacities[0] = min(capacities[0] + ahead, self._sampler.identity_shards)
        return self._total(dealers, capacities)

    def largest_window(self, budget: int) -> int:
        """1 if none fits. Reading ahead comes before a wider window, once shards mix at all."""
        for window in range(min(self._sampler.identity_shards, budget // self._buffers[0]), 1, -1):
            if self.least(window, READ_AHEAD if window > 2 else 0) <= budget:
                return window
        return 1

    def capacities(self, budget: int) -> list[int]:
        """How many shards each dealer holds: those it needs, and what the budget leaves for reading ahead."""
        dealers = self._sampler.dealers
        capacities = [dealer.span for dealer in dealers]
        for n in [0] * READ_AHEAD + [*range(len(dealers))][::-1] * READ_AHEAD:
            more = [count + (m == n) for m, count in enumerate(capacities)]
            if more[n] <= len(dealers[n].stock.shards) and self._total(dealers, more) <= budget:
                capacities = more
        return capacities

    def _total(self, dealers: list[Dealer], capacities: list[int]) -> int:
        shards = sum(count * size for count, size in zip(capacities, self._buffers, strict=True))
        return self._fixed + shards + sum(map(_order_bytes, dealers))


def _order_bytes(dealer: Dealer) -> int:
    """The shuffles that a dealer remembers, and those that the threads are making."""
    counts = dealer.stock.counts
    return 8 * int(12 * counts.sum() if isinstance(dealer, WholeDealer) else (dealer.span + 20) * counts.max())


def _batches_bytes(sampler: Sampler, device: torch.device) -> int:
    encoding, rows = sampler.corpus.manifest.encoding, sampler.rows
    pixels = math.prod(encoding.shape)
    staged = rows * (encoding.patch_bytes + pixels * (encoding.channels - 1)) * (FETCHERS + 2)
    scratch = min(staged, SCRATCH_BYTES)
    if device.type == "cuda":
        return 2 * staged + scratch  # pinned blocks are rounded up to a power of two
    # Here the floats are the host's too: the batch in use, the next one, and the arithmetic between.
    floats = 4 * rows * pixels
    return staged + scratch + floats * (3 * encoding.channels + 3 * (floats <= HEAP_BYTES))

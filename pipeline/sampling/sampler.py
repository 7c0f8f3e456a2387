"""Which patches make the batch of a step: a pure function of the corpus, the settings, the seed and the step."""

import copy
import math
from collections.abc import Iterable
from numbers import Integral
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.labels import CONFUSER
from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.reading import Corpus, Indices
from patchmill.pipeline.sampling import chance
from patchmill.pipeline.sampling.dealing import Dealer, RollingDealer, Stock, WholeDealer
from patchmill.pipeline.sampling.references import References


class Draw(NamedTuple):
    """For each row of a batch: its sample in the corpus, its view within that sample, and its label."""

    samples: Indices
    views: Indices
    labels: Indices


def drawable(corpus: Corpus, split: str) -> Indices:
    """A split's identities that can make a positive pair."""
    identities = corpus.identities(split)
    return identities[corpus.views[identities] >= 2]


def patches_of(corpus: Corpus, samples: Indices, positions: Indices) -> tuple[Indices, Indices]:
    """The sample and the view at each position, counting through the views of `samples` one after another."""
    starts = np.cumsum(corpus.views[samples]) - corpus.views[samples]
    which = np.searchsorted(starts, positions, "right") - 1
    return samples[which], positions - starts[which]


def join(identities: tuple[Indices, Indices], confusers: tuple[Indices, Indices]) -> Draw:
    """Labelled (samples, views) first, then confusers. An identity's label is its sample's number."""
    labels = np.concatenate([identities[0], np.full(len(confusers[0]), CONFUSER)])
    return Draw(np.concatenate([identities[0], confusers[0]]), np.concatenate([identities[1], confusers[1]]), labels)


def _stock(name: str, corpus: Corpus, samples: Indices, counts: Indices, hand: int) -> Stock:
    shards, firsts = np.unique(corpus.shard_of[samples], return_index=True)
    return Stock(name, shards, np.add.reduceat(counts, firsts), hand)


def _numbers(identities: Iterable[int]) -> Indices:
    given = np.asarray(identities.cpu() if isinstance(identities, Tensor) else list(identities))
    if given.size and not (given.dtype.kind in "iu" or (given.dtype.kind == "f" and (given == given.round()).all())):
        remedy = "; np.flatnonzero(mask) gives those of a mask" if given.dtype.kind == "b" else ""
        raise PatchmillError(f"exclude takes identities' numbers, as in batch.labels, not {given.dtype} values{remedy}")
    return given.astype(np.int64)


def _with_references(references: References, pool: Indices, where: str, views: int) -> Indices:
    if views < 2:
        raise PatchmillError("with references a batch needs two views or more: the reference, and an image patch")
    if len(paired := references.paired(pool)) == 0:
        raise PatchmillError(
            f"{where} has no identity with both a reference and an image patch. References come from a .tracks file, "
            "or from refs/ in the frames/ layout; without them, use --loss supcon"
        )
    if lacking := np.count_nonzero(references.corpus.reference_view[pool] < 0):
        log.warning(f"{lacking:,} identities in {where} have no reference, and are never drawn")
    return paired


class Sampler:
    """`window` is how many shards of identities are drawn from at a time, or None for the whole corpus.

    With `references`, an identity's first row is its reference, and references with no tracks join the confusers.
    """

    def __init__(
        self,
        corpus: Corpus,
        *,
        identities: int,
        views: int,
        confusers: int,
        seed: int,
        split: str = "train",
        exclude: Iterable[int] = (),
        window: int | None = None,
        references: bool = False,
    ) -> None:
        if identities < 1 or views < 1 or confusers < 0:
            raise PatchmillError(f"a batch cannot have {identities} identities × {views} views + {confusers} confusers")
        self.corpus, self.seed, self.views = corpus, seed, views
        exclude = _numbers(exclude)
        self.pool = np.setdiff1d(drawable(corpus, split), exclude)
        self.blocks = corpus.confuser_blocks(split)
        self._references = References(corpus) if references else None
        if self._references is not None:
            self.pool = _with_references(self._references, self.pool, f"the {split} split of {corpus.path}", views)
            untracked = np.setdiff1d(self._references.untracked(corpus.identities(split)), exclude)
            self.blocks = np.union1d(self.blocks, untracked)
        if len(self.pool) == 0:
            raise PatchmillError(
                f"the {split} split of {corpus.path} has no identity with two views or more; "
                "`patchmill inspect` shows how its patches are labelled"
            )
        self._all_confusers = int(corpus.views[self.blocks].sum())
        self.identities, self.confusers = min(identities, len(self.pool)), min(confusers, self._all_confusers)
        if (self.identities, self.confusers) != (identities, confusers):
            log.warning(
                f"the {split} split offers {len(self.pool):,} identities with two views or more and "
                f"{self._all_confusers:,} confusers, so a batch is {self}, smaller than the "
                f"{identities} × {views} + {confusers} asked for"
            )
        self._stocks = [_stock("identities", corpus, self.pool, np.ones_like(self.pool), self.identities)]
        if self.confusers:
            self._stocks.append(_stock("confusers", corpus, self.blocks, corpus.views[self.blocks], self.confusers))
        self.window, self.dealers = window, self._dealers(window)

    def __str__(self) -> str:
        return f"{self.identities} identities × {self.views} views + {self.confusers} confusers"

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.pool) / self.identities)

    @property
    def samples(self) -> Indices:
        """Every sample that a draw may touch."""
        return np.concatenate([self.pool, self.blocks]) if self.confusers else self.pool

    @property
    def identity_shards(self) -> int:
        return len(self._stocks[0].shards)

    def with_window(self, window: int | None) -> Self:
        other = copy.copy(self)
        other.window, other.dealers = window, self._dealers(window)
        return other

    def draw(self, step: int) -> Draw:
        """The rows of the batch that follows `step` earlier ones."""
        identities = self.pool[self.dealers[0].deal(step)]
        key = chance.key(self.seed, "views", step)
        if self._references is None:
            views = chance.choose(key, self.corpus.views[identities], self.views)
        else:
            views = self._references.choose(key, identities, self.views)
        confusers = self.dealers[1].deal(step) if self.confusers else np.empty(0, np.int64)
        return join((identities.repeat(self.views), views.ravel()), patches_of(self.corpus, self.blocks, confusers))

    def _dealers(self, window: int | None) -> list[Dealer]:
        """The identities', and the confusers' if a batch has any."""
        if window is None:
            return [WholeDealer(stock, self.seed) for stock in self._stocks]
        if not isinstance(window, Integral) or window < 1:
            raise PatchmillError(f"the window cannot be {window!r}; give a count of shards, 1 or more")
        # Confusers get the same share of their shards, but never more shards than the identities.
        shares = (math.ceil(window * len(stock.shards) / self.identity_shards) for stock in self._stocks)
        pairs = zip(self._stocks, shares, strict=True)
        return [RollingDealer(stock, self.seed, min(window, share)) for stock, share in pairs]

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
        raise PatchmillError(f"exclude takes identities' numbers, as in batch.labels, not {given.dtype} values")
    return given.astype(np.int64)


class References:
    """Drawing views so that each identity brings its reference. An image patch is any view that is no reference."""

    def __init__(self, corpus: Corpus) -> None:
        self.corpus, patches = corpus, np.arange(corpus.views.sum())
        self._images = patches[~corpus.is_reference(*corpus.locate(patches))]
        self._first = np.searchsorted(self._images, corpus.first_patch[: len(corpus)])
        self.image_patches: Indices = np.diff(self._first, append=len(self._images))
        """How many each sample has."""

    def paired(self, identities: Indices) -> Indices:
        """Those that have both a reference and an image patch."""
        return identities[(self.corpus.reference_view[identities] >= 0) & (self.image_patches[identities] > 0)]

    def untracked(self, identities: Indices) -> Indices:
        """Those that have only references."""
        return identities[np.equal(self.image_patches[identities], 0)]

    def choose(self, key: int, identities: Indices, count: int) -> Indices:
        """For each paired identity, `count` views: its reference, and then image patches."""
        picks = self._first[identities, None] + chance.choose(key, self.image_patches[identities], count - 1)
        images = self._images[picks] - self.corpus.first_patch[identities, None]
        return np.column_stack([self.corpus.reference_view[identities], images])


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
    """With `references`, an identity's first row is its reference, and references with no tracks join the confusers."""

    window: int | None = None
    """How many shards of identities are drawn from at a time, or None for the whole corpus."""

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
        all_confusers = int(corpus.views[self.blocks].sum())
        self.identities, self.confusers = min(identities, len(self.pool)), min(confusers, all_confusers)
        if (self.identities, self.confusers) != (identities, confusers):
            log.warning(
                f"the {split} split offers {len(self.pool):,} identities with two views or more and "
                f"{all_confusers:,} confusers, so a batch is {self}, smaller than the "
                f"{identities} × {views} + {confusers} asked for"
            )
        self._stocks = [_stock("identities", corpus, self.pool, np.ones_like(self.pool), self.identities)]
        if self.confusers:
            self._stocks.append(_stock("confusers", corpus, self.blocks, corpus.views[self.blocks], self.confusers))
        self.dealers: list[Dealer] = [WholeDealer(stock, seed) for stock in self._stocks]
        """The identities', and the confusers' if a batch has any."""
        self.rows, self.identity_shards = self.identities * views + self.confusers, len(self._stocks[0].shards)
        self.steps_per_epoch = math.ceil(len(self.pool) / self.identities)
        self.samples = np.concatenate([self.pool, self.blocks]) if self.confusers else self.pool
        """Every sample that a draw may touch."""

    def __str__(self) -> str:
        return f"{self.identities} identities × {self.views} views + {self.confusers} confusers"

    def with_window(self, window: int | None) -> Self:
        """None leaves it as it is."""
        if window is None:
            return self
        if not isinstance(window, Integral) or window < 1:
            raise PatchmillError(f"the window cannot be {window!r}; give a count of shards, 1 or more")
        other = copy.copy(self)
        other.window, other.dealers = window, []
        for stock in self._stocks:  # confusers get the same share of their shards, but never more than the identities
            share = math.ceil(window * len(stock.shards) / self.identity_shards)
            other.dealers.append(RollingDealer(stock, self.seed, min(window, share)))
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

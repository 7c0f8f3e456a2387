"""Which patches make the batch of a step: a pure function of the corpus, the settings, the seed and the step."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from patchmill.ingest.corpus import Corpus, Indices
from patchmill.ingest.errors import PatchmillError
from patchmill.ingest.progress import log
from patchmill.ingest.source import CONFUSER
from patchmill.pipeline import chance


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


@lru_cache(maxsize=8)
def _shuffled(seed: int, what: str, epoch: int, count: int) -> Indices:
    return chance.permutation(chance.key(seed, what, epoch), count)


def _deal(seed: int, what: str, step: int, count: int, hand: int) -> Indices:
    """Each of `count` things once an epoch, `hand` at a time. The epoch's last hand is filled up from its first."""
    if hand == 0:
        return np.empty(0, np.int64)
    epoch, turn = divmod(step, math.ceil(count / hand))
    return _shuffled(seed, what, epoch, count)[np.arange(turn * hand, (turn + 1) * hand) % count]


class Sampler:
    def __init__(
        self,
        corpus: Corpus,
        *,
        identities: int,
        views: int,
        confusers: int,
        seed: int,
        split: str = "train",
        exclude: Sequence[int] | Indices = (),
    ) -> None:
        if identities < 1 or views < 1 or confusers < 0:
            raise PatchmillError(f"a batch cannot have {identities} identities × {views} views + {confusers} confusers")
        self.corpus, self.seed, self.views = corpus, seed, views
        self.pool = np.setdiff1d(drawable(corpus, split), np.asarray(exclude, np.int64))
        self.blocks = corpus.confuser_blocks(split)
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

    def __str__(self) -> str:
        return f"{self.identities} identities × {self.views} views + {self.confusers} confusers"

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.pool) / self.identities)

    @property
    def samples(self) -> Indices:
        """Every sample that a draw may touch."""
        return np.concatenate([self.pool, self.blocks]) if self.confusers else self.pool

    def draw(self, step: int) -> Draw:
        """The rows of the batch that follows `step` earlier ones."""
        identities = self.pool[_deal(self.seed, "identities", step, len(self.pool), self.identities)]
        views = chance.choose(chance.key(self.seed, "views", step), self.corpus.views[identities], self.views)
        confusers = _deal(self.seed, "confusers", step, self._all_confusers, self.confusers)
        return join((identities.repeat(self.views), views.ravel()), patches_of(self.corpus, self.blocks, confusers))

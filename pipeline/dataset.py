"""A split as a `webdataset` pipeline, for a `DataLoader` of one's own.

Samples are found by the corpus's index and not by walking the tars, so that each is checksummed, and so that ranks and
workers get even shares however few the shards are.
"""

import os
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from patchmill.ingest.corpus.reading import Corpus, Indices
from patchmill.ingest.corpus.sample import VALID
from patchmill.pipeline.sampling.chance import bits, key

if TYPE_CHECKING:
    import webdataset


def web_dataset(
    corpus: Corpus | str | os.PathLike[str], split: str = "train", *, seed: int | None = None
) -> "webdataset.FluidWrapper":
    """One epoch of `split`, in which each identity and each block of confusers comes once, to one worker of one rank.

    A sample has `patches`, float32 (views, channels, height, width), and `labels`, int64 (views,), both as in `Batch`.
    `seed` shuffles the shards and the samples within each. Give all ranks the same one, and each epoch another.
    """
    import webdataset

    corpus = corpus if isinstance(corpus, Corpus) else Corpus(corpus)
    identities, blocks = corpus.identities(split), corpus.confuser_blocks(split)
    if seed is not None:
        identities, blocks = _shuffled(corpus, identities, seed), _shuffled(corpus, blocks, seed)
    return webdataset.FluidWrapper(_Epoch(corpus, identities, blocks))


def _shuffled(corpus: Corpus, samples: Indices, seed: int) -> Indices:
    """A shard's samples stay together, so that a reader needs each shard once."""
    shards = bits(key(seed, "shards"), len(corpus.manifest.shards))[corpus.shard_of[samples]]
    return samples[np.lexsort((bits(key(seed, "samples"), len(samples)), shards))]


@dataclass
class _Epoch:
    """The pipeline's first stage. It yields the share of whichever rank and worker calls it."""

    corpus: Corpus
    identities: Indices
    blocks: Indices
    rank: int = 0
    ranks: int = 1

    def __call__(self) -> Iterator[dict[str, Any]]:
        identities, blocks = self.identities, self.blocks
        for part, parts in self._place():  # leftovers go to opposite ends, so that shares differ by one at most
            identities, blocks = np.array_split(identities, parts)[part], np.array_split(blocks, parts)[-1 - part]
        readers = self._read(identities, confusers=False), self._read(blocks, confusers=True)
        turns = np.concatenate([(np.arange(len(kind)) + 0.5) / len(kind) for kind in (identities, blocks)])
        for turn in np.argsort(turns, kind="stable").tolist():  # confusers are spread evenly among the identities
            yield next(readers[turn >= len(identities)])

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has no process group to ask, so the rank travels with it."""
        (rank, ranks), _ = self._place()
        return vars(self) | {"rank": rank, "ranks": ranks}

    def _place(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """This process's rank and how many there are, and the same of its loader's workers."""
        from webdataset.utils import pytorch_worker_info

        rank, ranks, worker, workers = pytorch_worker_info()
        return (rank, ranks) if ranks > 1 else (self.rank, self.ranks), (worker, workers)

    def _read(self, numbers: Indices, confusers: bool) -> Iterator[dict[str, Any]]:
        corpus = self.corpus
        for tar, within in groupby(numbers.tolist(), lambda n: corpus.manifest.shards[corpus.shard_of[n]].tar):
            path = corpus.path / tar
            # Held open, a cached shard is safe from the other workers' evictions.
            with corpus.folder.open(tar) if corpus.remote else nullcontext():
                for number in within:
                    sample = corpus[number]
                    patches = np.ones((len(sample), corpus.channels, *corpus.shape), np.float32)
                    patches[:, 0] = sample.patches
                    if sample.mask is not None:
                        patches[:, 1] = sample.mask * np.float32(1 / VALID)
                    labels = np.full(len(sample), -1 if confusers else number, np.int64)
                    yield {"__key__": sample.key, "__url__": str(path), "patches": patches, "labels": labels}

"""Which photos look alike, by VLAD over their local descriptors (Arandjelović and Zisserman, All about VLAD, 2013)."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from patchmill.features.pairs.neighbours import as_vectors, unit
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import Progress
from patchmill.ingest.base.text import printable

Read = Callable[[str], NDArray[Any]]
"""From a photo's name to its descriptors, (N, length)."""
Vectors = NDArray[np.float32]
Summaries = NDArray[np.int8]
"""A global descriptor for each photo. Whole numbers are small, and their products are the same on any machine."""

LENGTH, FEWEST_WORDS, MOST_WORDS = 4096, 16, 64
SAMPLED_PHOTOS, SAMPLED_KEYPOINTS, STEPS = 32, 256, 3
NORM = 2000
BLOCK = 128


class Vocabulary:
    """A few steps of k-means from a fixed start.

    The sample goes by a hash of the names, so added photos change the words little, and most pairs are chosen again.
    """

    def __init__(self, names: Sequence[str], read: Read) -> None:
        shuffled = sorted(names, key=lambda name: xxhash.xxh3_64_intdigest(printable(name).encode()))
        photos = islice(filter(len, map(read, shuffled)), SAMPLED_PHOTOS)
        some = [found[:: math.ceil(len(found) / SAMPLED_KEYPOINTS)].copy() for found in photos]
        if len({found.shape[1] for found in some}) > 1:
            raise PatchmillError("the photos' descriptors differ in length; describe them all with one model")
        sample = as_vectors(np.concatenate(some or [np.zeros((1, 1))]))
        self.mean, length = sample.mean(0), sample.shape[1]
        count = np.clip(LENGTH // length, FEWEST_WORDS, MOST_WORDS)
        self.words = unit(np.random.default_rng(0).standard_normal((count, length), np.float32))
        for _ in range(STEPS):
            sums, counts = self._sums(sample)
            self.words = unit(np.where(counts > 0, sums, self.words))
        sums, counts = self._sums(sample)
        self.centres = (sums / counts.clip(1)).astype(np.float32)

    def summarise(self, names: Sequence[str], read: Read) -> Summaries:
        """A photo without keypoints gets zeros."""
        summaries = np.zeros((len(names), self.words.size), np.int8)
        with Progress("choosing pairs", len(names), "photos") as progress:
            for summary, name in zip(summaries, names, strict=True):
                vectors = as_vectors(read(name))
                if len(vectors) and vectors.shape[1] == len(self.mean):
                    sums, counts = self._sums(vectors)
                    residuals = unit(sums - counts * self.centres).reshape(1, -1)
                    summary[:] = np.clip(NORM * unit(residuals)[0], -127, 127).round()
                progress.advance()
        return summaries

    def _sums(self, vectors: Vectors) -> tuple[Vectors, Vectors]:
        """For each word, the sum and the number of the vectors that are nearest to it."""
        centred = vectors - self.mean
        members = np.eye(len(self.words), dtype=np.float32)[(centred @ self.words.T).argmax(1)].T
        return members @ centred, members.sum(1, keepdims=True)


def similarities(queries: Summaries, among: Summaries) -> Iterator[Vectors]:
    """A row for each query. Only a block of them is held at a time."""
    for start in range(0, len(queries), BLOCK):
        some = queries[start : start + BLOCK].astype(np.float32)
        blocks = (among[at : at + BLOCK].astype(np.float32) for at in range(0, len(among), BLOCK))
        yield from np.hstack([some @ block.T for block in blocks])

"""What gives a corpus's patches their descriptors: a network, a function, a table of them, or the raw pixels."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import Progress
from patchmill.ingest.corpus.reading import Corpus, Indices
from patchmill.pipeline.sampling.sampler import Draw
from patchmill.pipeline.stores.mapped import MappedStore
from patchmill.train.engine import Engine, chunk_size
from patchmill.train.evaluate.gallery import Gallery, keep, pieces
from patchmill.train.evaluate.validation import describe
from patchmill.train.network.operations import standardise, with_channels
from patchmill.train.user_code import blamed

DIVERGED = "its training diverged; try the other --checkpoint, or train with a lower --learning-rate"


@dataclass(frozen=True)
class Describer:
    corpus: Corpus
    describe: Callable[[Indices, Indices], Tensor]
    """From samples and views."""
    length: int
    chunk: int
    device: torch.device
    if_not_finite: str = "it cannot be scored"

    @classmethod
    def network(cls, engine: Engine, corpus: Corpus, masks: bool = True) -> Self:
        """Without `masks`, it gets what an exported file of one channel gets."""
        of_views = _fetching(
            lambda patches: describe(engine, patches if masks else patches[:, :1]), corpus, engine.device
        )
        return cls(corpus, of_views, engine.net.descriptor_length, engine.chunk, engine.device, DIVERGED)

    @classmethod
    def function(
        cls,
        function: Callable[[Tensor], Any],
        corpus: Corpus,
        device: torch.device,
        channels: int,
        name: str = "the model",
    ) -> Self:
        """Of patches with so many channels."""

        def checked(patches: Tensor) -> Tensor:
            patches = with_channels(patches, channels).contiguous()
            with blamed(f"{name}, given patches of shape {tuple(patches.shape)},"), torch.no_grad():
                found = torch.as_tensor(function(patches), device=device)
            if found.ndim < 2 or len(found) != len(patches):
                raise PatchmillError(f"{name} must give a row for each of {len(patches)} patches, not {found.shape}")
            return found.flatten(1).float()

        length = checked(torch.zeros(2, channels, *corpus.shape, device=device)).shape[1]
        return cls(corpus, _fetching(checked, corpus, device), length, chunk_size(device, corpus.shape), device)

    @classmethod
    def pixels(cls, corpus: Corpus, device: torch.device) -> Self:
        """Their cosine is the patches' normalised cross-correlation. Invalid pixels count as the mean."""
        of_views, length = (
            _fetching(lambda x: standardise(x).prod(1).flatten(1), corpus, device),
            math.prod(corpus.shape),
        )
        return cls(corpus, of_views, length, max(1, 2**20 // length), device)

    def gallery(self, draw: Draw) -> Gallery:
        """Patches are read in the draw's order."""
        count = len(draw.labels)
        descriptors = keep(self._chunks(draw), count, self.length, self.device)
        return Gallery(descriptors, np.arange(count), draw.labels, self.device)

    def _chunks(self, draw: Draw) -> Iterator[Tensor]:
        broken = torch.zeros((), dtype=torch.int64, device=self.device)
        with Progress("describing", len(draw.labels)) as progress:
            for some in pieces(0, len(draw.labels), self.chunk):
                descriptors = self.describe(draw.samples[some], draw.views[some])
                broken += (~descriptors.isfinite().all(1)).sum()  # read only at the end, so that a GPU never waits
                yield descriptors
                progress.advance(len(descriptors))
        if broken:
            raise PatchmillError(
                f"the model gives {int(broken):,} of {len(draw.labels):,} patches descriptors that are not finite, so "
                f"{self.if_not_finite}"
            )


def _fetching(
    function: Callable[[Tensor], Tensor], corpus: Corpus, device: torch.device
) -> Callable[[Indices, Indices], Tensor]:
    store = MappedStore(corpus, device)
    return lambda samples, views: function(store.fetch(samples, views).decode())

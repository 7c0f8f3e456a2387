"""What gives a corpus's patches their descriptors: a network, a user's function, or the raw pixels as a baseline."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import Progress
from patchmill.ingest.corpus.reading import Corpus
from patchmill.pipeline.sampling.sampler import Draw
from patchmill.pipeline.stores.mapped import MappedStore
from patchmill.train.engine import Engine, chunk_size
from patchmill.train.evaluate.gallery import Gallery, keep, pieces
from patchmill.train.evaluate.validation import describe, notice_masks
from patchmill.train.network.operations import standardise, with_channels
from patchmill.train.user_code import blamed


@dataclass(frozen=True)
class Describer:
    corpus: Corpus
    describe: Callable[[Tensor], Tensor]
    length: int
    chunk: int
    device: torch.device

    @classmethod
    def network(cls, engine: Engine, corpus: Corpus) -> Self:
        notice_masks(engine, corpus.channels == 2)
        return cls(corpus, partial(describe, engine), engine.net.descriptor_length, engine.chunk, engine.device)

    @classmethod
    def function(cls, describe: Callable[[Tensor], Any], corpus: Corpus, device: torch.device, channels: int) -> Self:
        """A user's own, of patches with so many channels."""

        def checked(patches: Tensor) -> Tensor:
            patches = with_channels(patches, channels).contiguous()
            with blamed(f"the model, given patches of shape {tuple(patches.shape)},"), torch.no_grad():
                found = torch.as_tensor(describe(patches), device=device)
            if found.ndim < 2 or len(found) != len(patches):
                raise PatchmillError(f"the model must give a row for each of {len(patches)} patches, not {found.shape}")
            return found.flatten(1).float()

        length = checked(torch.zeros(2, channels, *corpus.shape, device=device)).shape[1]
        return cls(corpus, checked, length, chunk_size(device, corpus.shape), device)

    @classmethod
    def pixels(cls, corpus: Corpus, device: torch.device) -> Self:
        length = math.prod(corpus.shape)
        return cls(corpus, _raw_pixels, length, max(1, 2**20 // length), device)

    def gallery(self, draw: Draw) -> Gallery:
        """Patches are read in the draw's order."""
        count = len(draw.labels)
        descriptors = keep(self._chunks(draw), count, self.length, self.device)
        return Gallery(descriptors, np.arange(count), draw.labels, self.device)

    def _chunks(self, draw: Draw) -> Iterator[Tensor]:
        store, broken = MappedStore(self.corpus, self.device), torch.zeros((), dtype=torch.int64, device=self.device)
        with Progress("describing", len(draw.labels)) as progress:
            for some in pieces(0, len(draw.labels), self.chunk):
                descriptors = self.describe(store.fetch(draw.samples[some], draw.views[some]).decode())
                broken += (~descriptors.isfinite().all(1)).sum()  # read only at the end, so that a GPU never waits
                yield descriptors
                progress.advance(len(descriptors))
        if broken:
            raise PatchmillError(
                f"the model gives {int(broken):,} of {len(draw.labels):,} patches descriptors that are not finite, so "
                "its training diverged; try the other --checkpoint, or train with a lower --learning-rate"
            )


def _raw_pixels(patches: Tensor) -> Tensor:
    """Their cosine is the patches' normalised cross-correlation. Invalid pixels count as the mean."""
    return standardise(patches).prod(1).flatten(1)

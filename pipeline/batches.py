"""The stream of batches, prepared on threads a few steps ahead."""

import itertools
import os
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.patch_kind import PatchKind
from patchmill.pipeline.augment import AUGMENTATIONS, Augmenter, check_augmentation
from patchmill.pipeline.devices import resolve_device, upload
from patchmill.pipeline.sampling.sampler import Sampler
from patchmill.pipeline.stores.choice import Storage
from patchmill.pipeline.stores.decoding import Parcel
from patchmill.pipeline.stores.mapped import MappedStore


@dataclass(frozen=True, kw_only=True)
class Batch:
    patches: Tensor
    """float32 (N, channels, height, width). An identity's views are adjacent, and confusers come last."""
    labels: Tensor
    """int64 (N,): the identity's sample number in the corpus, or -1 for a confuser."""
    step: int
    """How many batches come before this one."""
    references: Tensor | None = None
    """bool (N,): which rows are references. Every batch that Patchmill makes has it."""


def stream_batches(
    sampler: Sampler, store: MappedStore, start: int, stop: int | None, rows: slice = slice(None)
) -> Generator[Batch, None, None]:
    """A sampler's draws, brought by a store. A rank takes only its `rows` of the patches, and all of the labels."""

    def fetch(step: int) -> tuple[int, Tensor, Tensor, Parcel]:
        draw = sampler.draw(step)
        references = sampler.corpus.is_reference(draw.samples, draw.views)
        parcel = store.fetch(draw.samples[rows], draw.views[rows])
        return step, torch.from_numpy(draw.labels), torch.from_numpy(references), parcel

    with closing(store.stream(fetch, itertools.count(start) if stop is None else range(start, stop))) as fetched:
        for step, labels, references, parcel in fetched:
            patches = parcel.decode()
            labels, references = upload(labels, patches.device), upload(references, patches.device)
            yield Batch(patches=patches, labels=labels, step=step, references=references)


class Batches:
    """The batches of steps `start` to `steps` − 1, or without end, on `device`. `batches[step]` is any one of them.

    A batch depends on the corpus, the batch's shape, `split`, `exclude`, `window`, `augment`, `seed` and its step
    alone. `exclude` lists identities, by their numbers in `batch.labels`, that are never drawn. `store` is "resident",
    "mapped", "streamed", or "auto" to choose by free memory. `memory` is the budget for streaming, in bytes or like
    "4GB". `window` is how many shards are drawn from at a time: None for all, or "auto" for as many as fit.
    `augment` names the random other views that training with that setting sees, such as "log-polar".
    With `references`, each identity's first row is its reference, and references with no tracks join the confusers.
    A corpus too small for the batch gets a smaller one, and a warning.
    """

    def __init__(
        self,
        corpus: Corpus | str | os.PathLike[str],
        *,
        identities: int = 384,
        views: int = 10,
        confusers: int = 2048,
        seed: int = 0,
        split: str = "train",
        exclude: Iterable[int] = (),
        start: int = 0,
        steps: int | None = None,
        device: str | torch.device = "auto",
        store: str = "auto",
        decoder: str = "auto",
        window: int | Literal["auto"] | None = "auto",
        memory: int | str | None = None,
        augment: str = "none",
        references: bool = False,
    ) -> None:
        check_augmentation(augment, "augment")
        self.corpus = corpus = corpus if isinstance(corpus, Corpus) else Corpus(corpus)
        if augment != "none":
            suited = PatchKind(log_polar=AUGMENTATIONS[augment].log_polar)
            suited.check_corpus(f"the augmentation {augment}", corpus, "choose another")
        sampler = Sampler(
            corpus,
            identities=identities,
            views=views,
            confusers=confusers,
            seed=seed,
            split=split,
            exclude=exclude,
            references=references,
        )
        self.identities, self.views, self.confusers = sampler.identities, sampler.views, sampler.confusers
        self.steps_per_epoch, self.device = sampler.steps_per_epoch, resolve_device(device)
        storage = Storage(self.device, store, decoder, memory)
        self.window = storage.widest_window(sampler) if window == "auto" else window
        self._sampler = sampler.with_window(self.window)
        self._store = storage.open(self._sampler)
        self._steps, self._seed, self._augmenter = (start, steps), seed, None
        if augment != "none":
            self._augmenter = Augmenter(AUGMENTATIONS[augment], corpus.shape, self.device, corpus.radii, self.views)

    def __iter__(self) -> Generator[Batch, None, None]:
        return self._stream(*self._steps)

    def __len__(self) -> int:
        start, stop = self._steps
        if stop is None:
            raise TypeError("these batches have no end; give steps=N")
        return max(0, stop - start)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, step: int) -> Batch:
        if step < 0:
            raise IndexError("steps count from 0")
        (batch,) = self._stream(step, step + 1)
        return batch

    def _stream(self, start: int, stop: int | None) -> Generator[Batch, None, None]:
        with closing(stream_batches(self._sampler, self._store, start, stop)) as batches:
            for batch in batches:
                if self._augmenter is not None:
                    batch = replace(batch, patches=self._augmenter(batch.patches, self._seed, batch.step))
                yield batch

    def close(self) -> None:
        """Stop loading, and give back the memory."""
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

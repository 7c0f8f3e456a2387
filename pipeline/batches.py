"""The stream of batches, prepared on threads a few steps ahead."""

import itertools
import os
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from patchmill.ingest.corpus import Corpus, Indices
from patchmill.ingest.errors import PatchmillError
from patchmill.ingest.progress import format_bytes, log
from patchmill.ingest.threads import default_workers, ordered_map
from patchmill.pipeline.devices import free_memory, resolve_device
from patchmill.pipeline.mapped_store import MappedStore
from patchmill.pipeline.resident_store import ResidentStore, resident_bytes
from patchmill.pipeline.sampler import Sampler
from patchmill.pipeline.store import Parcel, Store


@dataclass(frozen=True, kw_only=True)
class Batch:
    patches: Tensor
    """float32 (N, channels, height, width). An identity's views are adjacent, and confusers come last."""
    labels: Tensor
    """int64 (N,): the identity's sample number in the corpus, or -1 for a confuser."""
    step: int
    """How many batches come before this one."""


def open_store(
    sampler: Sampler, device: torch.device, choice: str, reserve: int | None = None, decoder: str = "torch"
) -> Store:
    """`reserve` is the memory to leave for the model: by default, half of what is free."""
    if choice not in ("auto", "resident", "mapped"):
        raise PatchmillError(f"the store cannot be {choice!r}; choose from auto, resident and mapped")
    size, free = resident_bytes(sampler.corpus, sampler.samples), free_memory(device)
    room = max(0, free - (free // 2 if reserve is None else reserve))
    sizes = f"the patches take {format_bytes(size)}, and {format_bytes(room)} is free beside the model"
    if choice == "resident" and size > room:
        raise PatchmillError(f"the resident store does not fit on {device}: {sizes}; use --store mapped")
    if choice == "auto":
        choice = "resident" if device.type == "cuda" and size <= room else "mapped"
        log.info(f"store auto: chose {choice}; {sizes if device.type == 'cuda' else 'the page cache serves a CPU'}")
    if choice == "resident":
        return ResidentStore(sampler.corpus, device, sampler.samples)
    return MappedStore(sampler.corpus, device, decoder)


class Feed:
    """A sampler's draws, brought by a store. A rank takes only its `rows` of the patches, and all of the labels."""

    def __init__(self, sampler: Sampler, store: Store, rows: slice = slice(None)) -> None:
        self.sampler, self.store, self.rows = sampler, store, rows

    def stream(self, start: int, stop: int | None) -> Generator[Batch, None, None]:
        steps = itertools.count(start) if stop is None else range(start, stop)
        with closing(ordered_map(self._fetch, steps, default_workers())) as fetched:
            for step, labels, parcel in fetched:
                patches = parcel.decode()
                labels = labels.pin_memory() if patches.is_cuda else labels  # or the copy would wait for the GPU
                yield Batch(patches=patches, labels=labels.to(patches.device, non_blocking=True), step=step)

    def _fetch(self, step: int) -> tuple[int, Tensor, Parcel]:
        draw = self.sampler.draw(step)
        return step, torch.from_numpy(draw.labels), self.store.fetch(draw.samples[self.rows], draw.views[self.rows])


class Batches:
    """The batches of steps `start` to `steps` − 1, or without end, on `device`. `batches[step]` is any one of them.

    A batch depends on the corpus, the batch's shape, `split`, `exclude`, `seed` and its step, and on nothing else.
    `exclude` lists identities, by their numbers in `batch.labels`, that are never drawn. `store` is "resident",
    "mapped", or "auto" to choose by free memory. A corpus too small for the batch gets a smaller one, and a notice.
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
        exclude: Sequence[int] | Indices = (),
        start: int = 0,
        steps: int | None = None,
        device: str | torch.device = "auto",
        store: str = "auto",
        decoder: str = "auto",
    ) -> None:
        self.corpus = corpus = corpus if isinstance(corpus, Corpus) else Corpus(corpus)
        sampler = Sampler(
            corpus, identities=identities, views=views, confusers=confusers, seed=seed, split=split, exclude=exclude
        )
        self.identities, self.views, self.confusers = sampler.identities, sampler.views, sampler.confusers
        self.steps_per_epoch, self.device = sampler.steps_per_epoch, resolve_device(device)
        self._feed = Feed(sampler, open_store(sampler, self.device, store, decoder=decoder))
        self._steps = start, steps

    def __iter__(self) -> Generator[Batch, None, None]:
        return self._feed.stream(*self._steps)

    def __getitem__(self, step: int) -> Batch:
        if step < 0:
            raise IndexError("steps count from 0")
        (batch,) = self._feed.stream(step, step + 1)
        return batch

    def close(self) -> None:
        """Stop loading, and give back the device's memory."""
        self._feed.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

"""Patches gathered from the memory-mapped shards into pinned memory, and copied over on a side stream."""

from collections.abc import Callable

import torch
from torch import Tensor

from patchmill.ingest.corpus import Corpus, Indices, Rows
from patchmill.pipeline.store import Parcel


def empty_rows(corpus: Corpus, count: int, device: torch.device | None = None, pinned: bool = False) -> list[Tensor]:
    kinds = [(corpus.shape, getattr(torch, corpus.manifest.encoding.pixels)), ((2,), torch.float32)]
    kinds += [(corpus.shape, torch.uint8)] * (corpus.channels - 1)
    return [torch.empty(count, *shape, dtype=dtype, device=device, pin_memory=pinned) for shape, dtype in kinds]


class MappedStore:
    def __init__(self, corpus: Corpus, device: torch.device) -> None:
        self.corpus, self.device = corpus, device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def fetch(self, samples: Indices, views: Indices) -> Parcel:
        staged = self.stage(samples, views)
        return self.aside(lambda: [tensor.to(self.device, non_blocking=True) for tensor in staged])

    def stage(self, samples: Indices, views: Indices) -> list[Tensor]:
        """The patches in host memory. torch recycles a pinned buffer only once its copy has finished."""
        staged = empty_rows(self.corpus, len(samples), pinned=self._stream is not None)
        pixels, ranges, *mask = (tensor.numpy() for tensor in staged)
        self.corpus.gather(samples, views, Rows(pixels, ranges, mask[0] if mask else None))
        return staged

    def aside(self, transfer: Callable[[], list[Tensor]]) -> Parcel:
        """Run `transfer` on the side stream, where it overlaps with training."""
        if self._stream is None:
            return Parcel(transfer(), None)
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            return Parcel(transfer(), self._stream.record_event())

    def close(self) -> None:
        pass

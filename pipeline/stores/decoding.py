"""Stored bytes to floats on the device: gathered on the host, copied on a side stream, and decoded on the caller's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from patchmill.ingest.corpus.lz4_blocks import block_bound
from patchmill.ingest.corpus.manifest import Encoding
from patchmill.ingest.corpus.reading import Corpus, Indices, Rows
from patchmill.ingest.corpus.sample import VALID


class Parcel(NamedTuple):
    """Patches on the device, or on their way there."""

    decode: Callable[[], Tensor]
    """Gives float32 (N, channels, height, width), ready for the caller's stream. It may be called again."""


class Staged(NamedTuple):
    tensors: list[Tensor]
    """Pixels, ranges and, if the corpus has them, masks."""
    block_sizes: Indices | None = None
    """If given, each row of the pixels is bytes that begin with an LZ4 block of this size."""


def empty_rows(
    encoding: Encoding, count: int, device: torch.device | None = None, pinned: bool = False, blocks: bool = False
) -> list[Tensor]:
    slot = (block_bound(encoding.patch_bytes),), torch.uint8
    kinds = [slot if blocks else (encoding.shape, getattr(torch, encoding.pixels)), ((2,), torch.float32)]
    if encoding.channels == 2:
        kinds.append((encoding.shape, torch.uint8))
    return [torch.empty(count, *shape, dtype=dtype, device=device, pin_memory=pinned) for shape, dtype in kinds]


def stage(corpus: Corpus, samples: Indices, views: Indices, device: torch.device, blocks: bool = False) -> Staged:
    """Pinned, if they are bound for a GPU. `blocks` leaves the patches of an LZ4 corpus compressed."""
    if device.type != "cuda" and not blocks:  # glibc reuses NumPy's arrays, but leaves holes between torch's
        return Staged([torch.from_numpy(array) for array in corpus.gather(samples, views) if array is not None])
    tensors = empty_rows(corpus.manifest.encoding, len(samples), pinned=device.type == "cuda", blocks=blocks)
    pixels, ranges, *mask = (tensor.numpy() for tensor in tensors)
    rows = Rows(pixels, ranges, mask[0] if mask else None)
    if blocks:
        return Staged(tensors, corpus.gather_blocks(samples, views, pixels.reshape(-1), rows))
    corpus.gather(samples, views, rows)
    return Staged(tensors)


def decoded(tensors: list[Tensor], arrived: torch.cuda.Event | None = None) -> Tensor:
    pixels, ranges, *mask = tensors
    if arrived is not None:
        stream = torch.cuda.current_stream(pixels.device)
        stream.wait_event(arrived)
        for tensor in tensors:
            tensor.record_stream(stream)
    # A product and then a sum, never fused, so that every device rounds alike.
    values = (pixels * ranges[:, 1, None, None]).add_(ranges[:, 0, None, None])
    return torch.stack([values, mask[0] * (1 / VALID)], 1) if mask else values[:, None]


class TorchDecoder:
    """Patches stay as small as they are stored until their parcel is decoded."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def send(self, staged: Staged) -> Parcel:
        with self.on_side_stream():  # torch recycles a pinned buffer only once its copy has finished
            return self.parcel([tensor.to(self.device, non_blocking=True) for tensor in staged.tensors])

    @contextmanager
    def on_side_stream(self) -> Iterator[None]:
        """There, copies overlap with training."""
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield

    def parcel(self, tensors: list[Tensor]) -> Parcel:
        """Of tensors that the side stream is filling."""
        return Parcel(partial(decoded, tensors, None if self._stream is None else self._stream.record_event()))

"""Patches as stored, gathered into host memory for a decoder."""

from typing import NamedTuple

import torch
from torch import Tensor

from patchmill.ingest.corpus.lz4_blocks import block_bound
from patchmill.ingest.corpus.manifest import Encoding
from patchmill.ingest.corpus.reading import Corpus, Indices, Rows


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
    tensors = empty_rows(corpus.manifest.encoding, len(samples), pinned=device.type == "cuda", blocks=blocks)
    pixels, ranges, *mask = (tensor.numpy() for tensor in tensors)
    rows = Rows(pixels, ranges, mask[0] if mask else None)
    if blocks and len(samples):
        return Staged(tensors, corpus.gather_blocks(samples, views, pixels.reshape(-1), rows))
    corpus.gather(samples, views, rows)
    return Staged(tensors)

"""A synthetic source: boards of blobs, each seen many times, in shuffled rows."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from patchmill.ingest.sources.source import BadRows, Block, Labels, Part, Source
from patchmill.pipeline.sampling import chance
from patchmill.tools.synth.blobs import EASY, HARD, PATTERN, SIDE, Camera

BLOBS_A_BOARD = 50
BLOCK_ROWS = 256


def synthetic_source(
    identities: int, views: int, confusers: int, seed: int, device: torch.device, hard: bool = False
) -> Source:
    camera, path = Camera(device, HARD if hard else EASY), Path(f"synthetic-{seed}")
    codes = (chance.permutation(chance.key(seed, "rows"), identities * views) % identities).astype(np.int32)
    names = [(f"{seed:x}-{n // BLOBS_A_BOARD:04x}", n % BLOBS_A_BOARD + 1) for n in range(identities)]
    known = _patterns(chance.key(seed, "identities"), identities)

    def part(key: str, labels: Labels, patterns: Callable[[int, int], Tensor]) -> Part:
        read = partial(_render, camera, patterns, len(labels.codes), chance.key(seed, key))
        return Part(
            file=path, key=key, rows=len(labels.codes), labels=labels, shape=(SIDE, SIDE), read=read, split="train"
        )

    parts = [
        part("patches", Labels(names, codes), lambda start, stop: known[codes[start:stop]]),
        part(
            "confusers",
            Labels.confusers(confusers),
            lambda start, stop: _patterns(chance.key(seed, start), stop - start),
        ),
    ]
    return Source(path=path, format=f"rendered on {device.type}", parts=[p for p in parts if p.rows], log_polar=True)


def _patterns(seed: int, count: int) -> Tensor:
    return torch.rand(count, *PATTERN, generator=torch.Generator().manual_seed(seed))


def _render(
    camera: Camera, patterns: Callable[[int, int], Tensor], rows: int, seed: int, start: int
) -> Iterator[Block | BadRows]:
    """Chunks begin at fixed rows, so that a resumed ingest sees the same pixels."""
    on_gpu = camera.device.type == "cuda"
    chunk = 4096 if on_gpu else 32
    for first in range(start - start % chunk, rows, chunk):
        views = camera.photograph(patterns(first, min(first + chunk, rows)), chance.key(seed, first))
        pixels = torch.empty(views.shape, pin_memory=on_gpu).copy_(views).numpy()[max(0, start - first) :]
        yield from (Block(pixels[n : n + BLOCK_ROWS]) for n in range(0, len(pixels), BLOCK_ROWS))

"""Descriptors to be scored, and their cosine similarities, a tile at a time.

Similarities are whole numbers, `ONE` standing for 1. They are exact, so a pair has the same one in any tile and on
any device, and rounding never breaks a tie.
"""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import format_bytes
from patchmill.ingest.corpus.reading import Indices
from patchmill.pipeline.devices import free_memory
from patchmill.train.network.operations import unit_length

ONE = 2**24
NO_PAIR = -2 * ONE
"""Below every similarity."""

TILES = {"cpu": (512, 4096), "cuda": (8192, 4096)}
"""The rows and columns of similarities that are held at once."""
LOWEST_STRIP = 32
"""With fewer rows, fetching the columns would cost more than the products."""
HELD_BYTES = 2**28
"""More descriptors than this go to a temporary file, unless a GPU has room for them."""


def keep(chunks: Iterable[Tensor], count: int, length: int, device: torch.device) -> Tensor:
    """Descriptors as a gallery needs them: of unit length, and in steps of 1 / ONE, whose products fit float64."""
    size, folder, row = 4 * count * length, tempfile.gettempdir(), 0
    if size <= (free_memory(device) // 4 if device.type == "cuda" else HELD_BYTES):
        kept = torch.empty(count, length, device=device)
    elif size > shutil.disk_usage(folder).free:
        raise PatchmillError(f"{folder} has no room for {format_bytes(size)} of descriptors; set TMPDIR or --patches")
    else:
        with tempfile.TemporaryFile() as file:  # it has no name, so even a kill leaves nothing behind
            os.posix_fallocate(file.fileno(), 0, size)
            kept = torch.from_numpy(np.memmap(file, np.float32, "r+", shape=(count, length)))
    for chunk in chunks:
        kept[row : row + len(chunk)] = (unit_length(chunk.double()) * ONE).round().div(ONE).float().to(kept.device)
        row += len(chunk)
    return kept


def pieces(start: int, stop: int, length: int) -> Iterator[slice]:
    return (slice(n, min(n + length, stop)) for n in range(start, stop, length))


@dataclass(frozen=True)
class Gallery:
    descriptors: Tensor
    """As `keep` gives them."""
    rows: Indices
    """Each patch's row of `descriptors`."""
    labels: Indices
    """An identity's views are adjacent. Confusers are negative, and come last."""
    device: torch.device

    def __len__(self) -> int:
        return len(self.labels)

    def only(self, patches: Indices | NDArray[np.bool_]) -> "Gallery":
        return replace(self, rows=self.rows[patches], labels=self.labels[patches])

    @cached_property
    def labelled(self) -> int:
        return int(np.count_nonzero(self.labels >= 0))

    @cached_property
    def starts(self) -> Indices:
        """Each identity's first patch."""
        return np.flatnonzero(np.diff(self.labels[: self.labelled], prepend=-1))

    @cached_property
    def views(self) -> Indices:
        return np.diff(self.starts, append=self.labelled)

    @cached_property
    def identity(self) -> Indices:
        """For each labelled patch, counting from 0."""
        return np.repeat(np.arange(len(self.views)), self.views)

    @cached_property
    def device_labels(self) -> Tensor:
        return torch.from_numpy(self.labels).to(self.device)

    @cached_property
    def _rows(self) -> Tensor:
        return torch.from_numpy(self.rows).to(self.descriptors.device)

    def vectors(self, patches: slice) -> Tensor:
        return self.descriptors[self._rows[patches]].to(self.device).double()

    def similarities(self, queries: Tensor, patches: slice) -> Tensor:
        tiles = list(self.tiles(patches.start, patches.stop)) or [patches]
        parts = [(queries * ONE @ self.vectors(tile).T).int() for tile in tiles]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def tiles(self, start: int, stop: int) -> Iterator[slice]:
        return pieces(start, stop, TILES[self.device.type][1])

    def strips(self) -> Iterator[slice]:
        """The labelled patches. A large identity has strips of its own, so low that their matching pairs fit a tile."""
        (rows, columns), start = TILES[self.device.type], 0
        for large in np.flatnonzero(4 * self.views > columns).tolist():
            first, views = int(self.starts[large]), int(self.views[large])
            yield from pieces(start, first, rows)
            start = first + views
            yield from pieces(first, start, min(rows, max(LOWEST_STRIP, rows * columns // (4 * views))))
        yield from pieces(start, self.labelled, rows)

"""Descriptors to be scored, and their cosine similarities, a tile at a time.

Similarities are whole numbers, `ONE` standing for 1. They are exact, so a pair has the same one in any tile and on
any device, and rounding never breaks a tie.
"""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import format_bytes, log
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

_BITS = 13
_DIGIT = 2**_BITS


def keep(chunks: Iterable[Tensor], count: int, length: int, device: torch.device) -> Tensor:
    """Descriptors as a gallery needs them: of unit length, and in steps of 1 / ONE, whose products fit float64."""
    rounded = ((unit_length(chunk.double()) * ONE).round().div(ONE).float() for chunk in chunks)
    size = 4 * count * length
    if size <= (free_memory(device) // 4 if device.type == "cuda" else HELD_BYTES):
        kept, row = torch.empty(count, length, device=device), 0
        for chunk in rounded:
            kept[row : row + len(chunk)] = chunk
            row += len(chunk)
        return kept
    folder = tempfile.gettempdir()
    if size > (free := shutil.disk_usage(folder).free):
        raise PatchmillError(
            f"the descriptors need {format_bytes(size)}, but {folder} has {format_bytes(free)} free; "
            "set TMPDIR to a larger disk, or score a sample with --patches N"
        )
    log.info(f"keeping {format_bytes(size)} of descriptors in a temporary file in {folder}")
    with tempfile.TemporaryFile() as file:  # it has no name, so even a kill leaves nothing behind
        for chunk in rounded:
            file.write(chunk.cpu().numpy().tobytes())
        file.flush()
        return torch.from_numpy(np.memmap(file, np.float32, "r+", shape=(count, length)))


def rank_of(recall: ArrayLike, pairs: ArrayLike) -> NDArray[np.float64]:
    """The threshold for a recall is the similarity of the matching pair of this rank, counting from the most alike."""
    ranks: NDArray[np.float64] = np.ceil(np.multiply(recall, pairs)).clip(1, np.maximum(pairs, 1))
    return ranks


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

    def only(self, patches: Indices) -> "Gallery":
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

    @property
    def pairs_by_identity(self) -> Indices:
        return self.views * (self.views - 1) // 2

    @property
    def matching_pairs(self) -> int:
        return int(self.pairs_by_identity.sum())

    def vectors(self, patches: slice | Indices) -> Tensor:
        return self.descriptors[self._rows[patches]].to(self.device).double()

    @cached_property
    def _rows(self) -> Tensor:
        return torch.from_numpy(self.rows).to(self.descriptors.device)

    def similarities(self, queries: Tensor, patches: slice | Indices) -> Tensor:
        return (queries * ONE @ self.vectors(patches).T).int()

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

    def across(self, queries: Tensor, patches: slice) -> Tensor:
        """Similarities to any number of patches."""
        parts = [self.similarities(queries, tile) for tile in self.tiles(patches.start, patches.stop)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def span(self, strip: slice) -> slice:
        """A strip, widened to whole identities."""
        first, last = self.identity[strip][[0, -1]]
        return slice(int(self.starts[first]), int(self.starts[last] + self.views[last]))

    def matching(self, strip: slice) -> Tensor:
        """Each patch's similarity to view 0, 1, ... of its identity. Itself, and views that it lacks, are NO_PAIR."""
        span, queries, identity = self.span(strip), self.vectors(strip), self.identity[strip]
        block = self.across(queries, span)
        block.diagonal(strip.start - span.start).fill_(NO_PAIR)
        if identity[0] == identity[-1]:
            return block
        first, views = (torch.from_numpy(n[identity, None]).to(self.device) for n in (self.starts, self.views))
        view = torch.arange(int(self.views[identity].max()), device=self.device)
        return block.gather(1, first - span.start + view % views).masked_fill_(view >= views, NO_PAIR)

    def thresholds(self, recalls: Iterable[float]) -> Indices:
        """For each recall, the highest similarity that so many of the matching pairs reach.

        The pairs may be too many to hold, so one histogram finds its high digit, and a second its low digit.
        """

        def shortfalls() -> Iterator[Tensor]:
            """NO_PAIR falls short by more than any pair, so no rank reaches it."""
            return (ONE + _DIGIT - self.matching(strip).flatten() for strip in self.strips())

        pairs, digits = self.matching_pairs, (ONE - NO_PAIR) // _DIGIT + 2
        ranks = 2 * rank_of(np.array(list(recalls)), pairs)  # a pair is met from both its ends
        coarse = _histogram((values >> _BITS for values in shortfalls()), digits)
        high = np.searchsorted(coarse.cumsum(), ranks)
        wanted, slots = np.unique(high, return_inverse=True)
        slot_of = np.full(digits, len(wanted))
        slot_of[wanted] = np.arange(len(wanted))
        start_of = torch.from_numpy(slot_of * _DIGIT).to(self.device, torch.int32)
        fine = _histogram(
            (start_of.index_select(0, v >> _BITS) + (v & _DIGIT - 1) for v in shortfalls()), (len(wanted) + 1) * _DIGIT
        )
        within = ranks - (coarse.cumsum() - coarse)[high]
        low = (fine.reshape(-1, _DIGIT).cumsum(1)[slots] < within[:, None]).sum(1)
        found: Indices = ONE + _DIGIT - (high * _DIGIT + low)
        return found


def _histogram(chunks: Iterator[Tensor], bins: int) -> Indices:
    counts = torch.bincount(next(chunks), minlength=bins)
    for chunk in chunks:
        counts += torch.bincount(chunk, minlength=bins)
    return counts.cpu().numpy()

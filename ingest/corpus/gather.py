"""Copying chosen patches out of one tar, in a few array operations however many they are."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.corpus.lz4_blocks import inflate
from patchmill.ingest.corpus.sample import VALID, Bytes

Indices = NDArray[np.int64]

PIECE_BYTES = 2**18
"""Indexing copies through a temporary array. One of this size stays in the processor's cache."""


class Rows(NamedTuple):
    """Patches as stored: pixels, each one's (low, step), and masks if the corpus has any."""

    pixels: NDArray[Any]
    range: NDArray[np.float32]
    mask: Bytes | None


class Picks(NamedTuple):
    """Some patches of one tar, whose samples have been verified, and the rows that they go to."""

    tar: Bytes
    columns: dict[str, Indices]
    """The sample index's `views` and offsets."""
    samples: Indices
    views: Indices
    rows: Indices
    range_starts: Indices
    pixel_starts: Indices
    """Meaningless for compressed patches."""

    def copy_ranges_and_masks(self, out: Rows) -> None:
        _copy_rows(self.tar, self.range_starts, _bytes(out.range), self.rows)
        if out.mask is not None:
            offsets = self.columns["mask_offset"][self.samples]
            stored, starts = offsets >= 0, offsets + self.views * out.mask[0].nbytes
            out.mask[self.rows[~stored]] = VALID
            _copy_rows(self.tar, starts[stored], _bytes(out.mask), self.rows[stored])

    def copy_pixels(self, pixels: NDArray[Any]) -> None:
        _copy_rows(self.tar, self.pixel_starts, _bytes(pixels), self.rows)

    def inflate_pixels(self, pixels: NDArray[Any]) -> None:
        (starts, sizes), out = self._blocks(), _bytes(pixels)
        for some in _pieces(len(starts), out.shape[1]):
            out[self.rows[some]] = inflate(self.tar, starts[some], sizes[some], out.shape[1])

    def copy_blocks(self, slots: Bytes) -> Indices:
        """Returns the blocks' sizes. All are copied at the longest one's length, so padding is arbitrary."""
        starts, sizes = self._blocks()
        longest = int(sizes.max())
        edge = len(self.tar) - longest
        inside = starts <= edge
        _copy_rows(self.tar, starts[inside], slots[:, :longest], self.rows[inside])
        if not inside.all():
            tail = np.pad(self.tar[edge:], (0, longest))
            _copy_rows(tail, starts[~inside] - edge, slots[:, :longest], self.rows[~inside])
        return sizes

    def _blocks(self) -> tuple[Indices, Indices]:
        """Where each patch's LZ4 block starts, and its size: from the samples' lists of sizes, laid end to end."""
        distinct, which = np.unique(self.samples, return_inverse=True)
        counts = self.columns["views"][distinct]
        firsts = np.cumsum(counts) - counts
        words = np.repeat(self.columns["sizes_offset"][distinct] // 4 - firsts, counts) + np.arange(counts.sum())
        sizes = self.tar.view("<u4")[words].astype(np.int64)
        before, first = np.cumsum(sizes) - sizes, firsts[which]
        within = before[first + self.views] - before[first]
        return self.columns["pixels_offset"][self.samples] + within, sizes[first + self.views]


def _bytes(array: NDArray[Any]) -> Bytes:
    return array.reshape(len(array), -1).view(np.uint8)


def _pieces(count: int, size: int) -> list[slice]:
    step = max(1, PIECE_BYTES // size)
    return [slice(start, start + step) for start in range(0, count, step)]


def _copy_rows(tar: Bytes, starts: Indices, out: Bytes, rows: Indices) -> None:
    """Seen as rows that begin at every byte, a tar serves patches of any size in one indexing."""
    size = out.shape[1]
    row = np.dtype((np.void, size))  # as single items, rows take NumPy's quickest way of indexing
    every_row, items = np.ndarray(len(tar) - size + 1, row, tar.data, strides=(1,)), out.view(row)[:, 0]
    for some in _pieces(len(starts), size):
        items[rows[some]] = every_row[starts[some]]

"""The pairs of patches that are scored, and the similarities that their matching ones reach."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from patchmill.ingest.corpus.reading import Indices
from patchmill.train.evaluate.gallery import NO_PAIR, ONE, Gallery

_BITS = 13
_DIGIT = 2**_BITS


def rank_of(recall: ArrayLike, pairs: ArrayLike) -> NDArray[np.float64]:
    """The threshold for a recall is the similarity of the matching pair of this rank, counting from the most alike."""
    ranks: NDArray[np.float64] = np.ceil(np.multiply(recall, pairs)).clip(1, np.maximum(pairs, 1))
    return ranks


class Pairs:
    """Each labelled patch of `rows` with each patch of `columns`, which are the queries.

    Both are the whole gallery, so that a pair is met from two `ends`. Given `is_reference`, the rows are the references
    and the columns are the other patches, since a detection is matched against the board's rendering.
    """

    def __init__(self, gallery: Gallery, is_reference: NDArray[np.bool_] | None = None) -> None:
        in_rows = in_columns = np.ones(len(gallery), bool)
        self.ends = 2
        if is_reference is not None:
            in_rows, in_columns, self.ends = is_reference, ~is_reference, 1
        self.rows, self.columns = gallery.only(in_rows), gallery.only(in_columns)
        before = np.r_[0, in_rows.cumsum()].tolist()
        self.strips = [slice(before[some.start], before[some.stop]) for some in gallery.strips() if in_rows[some].any()]

        ours, theirs = (gallery.identity[side[: gallery.labelled]] for side in (in_rows, in_columns))
        self.identity = np.searchsorted(np.unique(ours), theirs)  # each column's, as the rows number them
        self._first, self._stop = np.searchsorted(theirs, ours), np.searchsorted(theirs, ours, "right")
        self.partners = self._stop - self._first - (self.ends - 1)  # each row's matching columns, without itself
        self.matching_pairs = int(self.partners.sum()) // self.ends

    def __len__(self) -> int:
        return self.rows.labelled * len(self.columns)

    def same_identity(self, strip: slice, columns: slice) -> Tensor:
        return self.rows.device_labels[strip, None] == self.columns.device_labels[columns]

    def matching(self, strip: slice) -> tuple[slice, Tensor]:
        """The columns of a strip's identities, and its similarities to them. Pairs that do not match are NO_PAIR."""
        span = slice(int(self._first[strip.start]), int(self._stop[strip.stop - 1]))
        block = self.columns.similarities(self.rows.vectors(strip), span)
        if self.ends == 2:
            block.diagonal(strip.start - span.start).fill_(NO_PAIR)
        return span, block.masked_fill_(~self.same_identity(strip, span), NO_PAIR)

    def thresholds(self, recalls: ArrayLike) -> Indices:
        """For each recall, the highest similarity that so many of the matching pairs reach.

        The pairs may be too many to hold, so one histogram finds its high digit, and a second its low digit.
        """

        def shortfalls() -> Iterator[Tensor]:
            for _, block in map(self.matching, self.strips):
                yield ONE + _DIGIT - block[block != NO_PAIR]

        ranks, digits = self.ends * rank_of(recalls, self.matching_pairs), (ONE - NO_PAIR) // _DIGIT
        coarse = _histogram((values >> _BITS for values in shortfalls()), digits)
        high = np.searchsorted(coarse.cumsum(), ranks)
        wanted, slots = np.unique(high, return_inverse=True)
        slot_of = np.full(digits, len(wanted))
        slot_of[wanted] = np.arange(len(wanted))
        start_of = torch.from_numpy(slot_of * _DIGIT).to(self.rows.device, torch.int32)
        fine = _histogram((start_of[v >> _BITS] + v % _DIGIT for v in shortfalls()), (len(wanted) + 1) * _DIGIT)
        within = ranks - (coarse.cumsum() - coarse)[high]
        low = (fine.reshape(-1, _DIGIT).cumsum(1)[slots] < within[:, None]).sum(1)
        found: Indices = ONE + _DIGIT - (high * _DIGIT + low)
        return found


def _histogram(chunks: Iterator[Tensor], bins: int) -> Indices:
    counts = torch.bincount(next(chunks), minlength=bins)
    for chunk in chunks:
        counts += torch.bincount(chunk, minlength=bins)
    return counts.cpu().numpy()

"""The pairs that have exactly one reference end, since a detection is matched against the board's rendering."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from patchmill.ingest.base.progress import Progress
from patchmill.ingest.corpus.reading import Indices
from patchmill.train.evaluate.gallery import NO_PAIR, ONE, TILES, Gallery, pieces, rank_of
from patchmill.train.evaluate.tally import POOLS, Tally, reaching, sorted_rows


@dataclass(frozen=True)
class ReferencePairs:
    """Every reference against every image patch and confuser. An image patch is a query among the references."""

    references: Gallery
    images: Gallery
    """The labelled image patches, and then the confusers."""

    @classmethod
    def of(cls, gallery: Gallery, is_reference: NDArray[np.bool_]) -> Self:
        return cls(gallery.only(np.flatnonzero(is_reference)), gallery.only(np.flatnonzero(~is_reference)))

    def only(self, images: Indices) -> Self:
        return replace(self, images=self.images.only(images))

    @cached_property
    def identity(self) -> Indices:
        """For each labelled image patch, counting through the references' identities; -1 if it has no reference."""
        names, labels = self.references.labels[self.references.starts], self.images.labels[: self.images.labelled]
        order = np.argsort(names)
        found = order[np.searchsorted(names, labels, sorter=order).clip(max=len(names) - 1)] if len(names) else labels
        return np.where(np.isin(labels, names), found, -1)

    @cached_property
    def pairs_by_identity(self) -> Indices:
        images = np.bincount(self.identity[self.identity >= 0], minlength=len(self.references.views))
        return images * self.references.views

    @cached_property
    def _matching(self) -> tuple[Indices, Indices]:
        """Each matching pair's image patch, and its similarity."""
        counts = np.where(self.identity >= 0, self.references.views[self.identity], 0)
        images = np.arange(len(counts)).repeat(counts)
        views = np.arange(len(images)) - (counts.cumsum() - counts)[images]
        own = self.references.starts[self.identity[images]] + views
        products = (
            (self.images.vectors(images[some]) * self.references.vectors(own[some])).sum(1)
            for some in self.images.tiles(0, len(images))
        )
        return images, (torch.cat(list(products)) * ONE).long().cpu().numpy()

    def thresholds(self, recalls: Iterable[float]) -> Indices:
        ranked = np.sort(self._matching[1])
        return ranked[-rank_of(np.array(list(recalls)), len(ranked)).astype(np.int64)]

    def tally(self, levels: Indices, progress: Progress | None = None, wrong_pairs: bool = True) -> Tally:
        """Its `nearest_right` and `nearest_wrong` are of `images`. Pairs count twice, as in any tally."""
        levels, (images, similarities), device = np.union1d(levels, NO_PAIR + 1), self._matching, self.images.device
        pools, known = min(POOLS, len(self.references.views)), self.images.labelled
        matching = np.zeros((pools, len(levels)), np.int64)
        np.add.at(matching, (self.identity[images] % POOLS, np.searchsorted(levels, similarities, "right") - 1), 2)
        right = np.full(known, NO_PAIR, np.int32)
        np.maximum.at(right, images, similarities)

        marks = torch.from_numpy(levels).to(device, torch.int32)
        ours, theirs = (torch.from_numpy(identity).to(device) for identity in (self.references.identity, self.identity))
        counts = torch.zeros(2, pools, len(levels), dtype=torch.int64, device=device)
        wrong = torch.full((len(self.images),), NO_PAIR, dtype=torch.int32, device=device)
        for strip in pieces(0, len(self.references), TILES[device.type][0]) if wrong_pairs else ():
            vectors = self.references.vectors(strip)
            for tile in (*self.images.tiles(0, known), *self.images.tiles(known, len(self.images))):
                similarity, confusers = self.images.similarities(vectors, tile), tile.start >= known
                if not confusers:
                    similarity.masked_fill_(ours[strip, None] == theirs[tile], NO_PAIR)
                wrong[tile] = torch.maximum(wrong[tile], similarity.amax(0))
                reached = reaching(sorted_rows(similarity), marks.repeat(len(similarity), 1))
                counts[int(confusers)].index_add_(0, ours[strip] % POOLS, 2 * reached)
                if progress is not None:
                    progress.advance(similarity.numel())
        at_least, (non_matching, confusing) = matching[:, ::-1].cumsum(1)[:, ::-1], counts.cpu().numpy()
        return Tally(levels, at_least, non_matching, confusing, np.empty(0), right, wrong.cpu().numpy())

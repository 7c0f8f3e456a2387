"""A model's worst false matches and misses, pictured with where each patch came from."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from patchmill.ingest.base.handing_on import inner_path
from patchmill.ingest.base.wording import Report, origin, written
from patchmill.ingest.corpus.reading import Corpus
from patchmill.pipeline.sampling.sampler import Draw
from patchmill.tools.inspect.contact_sheet import tiles_of
from patchmill.train.evaluate.gallery import NO_PAIR, ONE, Gallery
from patchmill.train.evaluate.tally import Tally


@dataclass(frozen=True)
class Mistakes:
    corpus: Corpus
    draw: Draw
    gallery: Gallery
    tally: Tally
    threshold: float
    octaves: float

    def false_matches(self) -> Iterator[list[Report]]:
        """Wrong pairs that reach the threshold, the most similar first. An identity is looked up only once."""
        nearest, labels, seen = self.tally.nearest_wrong[: self.gallery.labelled], self.gallery.labels, set()
        for patch in np.argsort(-nearest, kind="stable")[: np.count_nonzero(nearest / ONE >= self.threshold)]:
            if labels[patch] not in seen:
                _, wrong = self._neighbours(patch)
                seen |= {labels[patch], labels[wrong]}
                yield [self._pictured(patch, "this patch"), self._pictured(wrong, f"match: {nearest[patch] / ONE:.3f}")]

    def misses(self) -> Iterator[list[Report]]:
        """Patches that reach none of their other views or prefer a wrong patch, the least like their own first."""
        right, labels, seen = self.tally.nearest_right, self.gallery.labels, set()
        wrong = self.tally.nearest_wrong[: len(right)]
        missed = np.flatnonzero((right != NO_PAIR) & ((right / ONE < self.threshold) | (right <= wrong)))
        for patch in missed[np.lexsort((-wrong[missed], right[missed]))]:
            if labels[patch] not in seen:
                seen.add(labels[patch])
                own, other = self._neighbours(patch)
                yield [
                    self._pictured(patch, "this patch"),
                    self._pictured(own, f"own view: {right[patch] / ONE:.3f}"),
                    self._pictured(other, f"other: {wrong[patch] / ONE:.3f}"),
                ]

    def _neighbours(self, patch: int) -> tuple[int, int]:
        """The nearest other view of its identity, and the nearest wrong patch."""
        gallery, query = self.gallery, self.gallery.vectors(slice(patch, patch + 1))
        row = torch.cat([gallery.similarities(query, tile)[0] for tile in gallery.tiles(0, len(gallery))]).cpu().numpy()
        row[patch], same = NO_PAIR, gallery.labels == gallery.labels[patch]
        return int(np.where(same, row, NO_PAIR).argmax()), int(np.where(same, NO_PAIR, row).argmax())

    def _pictured(self, patch: int, role: str) -> Report:
        corpus, samples, views = self.corpus, self.draw.samples[[patch]], self.draw.views[[patch]]
        label, rows, pngs = corpus.label(samples[0]), corpus.gather(samples, views), []
        for octaves in (None, self.octaves) if corpus.log_polar else (None,):
            (tile,), png = tiles_of(rows, octaves), io.BytesIO()
            tile.thumbnail((128, 128))
            (tile.convert("L") if rows.mask is None else tile).save(png, "PNG")
            pngs.append(base64.b64encode(png.getvalue()).decode())
        (place,) = corpus.patch_index.slice(int(corpus.first_patch[samples[0]] + views[0]), 1).to_pylist()
        place |= {name: inner_path(place[name]) for name in ("file", "key")}  # a list may name files anywhere
        name = "a confuser" if label is None else written(label)
        return {"role": role, "pngs": pngs, "name": name, "origin": origin(place)}

"""A model's worst false matches and misses, pictured with where each patch came from."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from patchmill.ingest.corpus.reading import Corpus, Indices
from patchmill.pipeline.sampling.sampler import Draw
from patchmill.tools.inspect.contact_sheet import tiles_of
from patchmill.tools.report.markup import Markup, tag
from patchmill.tools.wording import written
from patchmill.train.evaluate.gallery import NO_PAIR, ONE, Gallery
from patchmill.train.evaluate.tally import Tally

DISC = 104


@dataclass(frozen=True)
class Mistakes:
    corpus: Corpus
    draw: Draw
    gallery: Gallery
    tally: Tally
    threshold: float
    octaves: float

    def false_matches(self) -> Iterator[Markup]:
        """Wrong pairs that reach the threshold, the most similar first. An identity is looked up only once."""
        nearest, labels, seen = self.tally.nearest_wrong[: self.gallery.labelled], self.gallery.labels, set()
        for patch in np.argsort(-nearest, kind="stable")[: np.count_nonzero(nearest / ONE >= self.threshold)]:
            if labels[patch] not in seen:
                _, wrong = self._neighbours(patch)
                seen |= {labels[patch], labels[wrong]}
                yield _card(self._figure(patch, "this patch"), self._figure(wrong, "matches", nearest[patch]))

    def misses(self) -> Iterator[Markup]:
        """Patches that reach none of their other views or prefer a wrong patch, the least like their own first."""
        right, labels, seen = self.tally.nearest_right, self.gallery.labels, set()
        wrong = self.tally.nearest_wrong[: len(right)]
        missed = np.flatnonzero((right != NO_PAIR) & ((right / ONE < self.threshold) | (right <= wrong)))
        for patch in missed[np.lexsort((-wrong[missed], right[missed]))]:
            if labels[patch] not in seen:
                seen.add(labels[patch])
                own, other = self._neighbours(patch)
                yield _card(
                    self._figure(patch, "this patch"),
                    self._figure(own, "its nearest view", right[patch]),
                    self._figure(other, "nearest other", wrong[patch]),
                )

    def _neighbours(self, patch: int) -> tuple[int, int]:
        """The nearest other view of its identity, and the nearest wrong patch."""
        gallery, query = self.gallery, self.gallery.vectors(slice(patch, patch + 1))
        row = torch.cat([gallery.similarities(query, tile)[0] for tile in gallery.tiles(0, len(gallery))]).cpu().numpy()
        row[patch], same = NO_PAIR, gallery.labels == gallery.labels[patch]
        return int(np.where(same, row, NO_PAIR).argmax()), int(np.where(same, NO_PAIR, row).argmax())

    def _figure(self, patch: int, role: str, similarity: int | None = None) -> Markup:
        corpus, samples, views = self.corpus, self.draw.samples[[patch]], self.draw.views[[patch]]
        label = corpus.label(samples[0])
        name = "confuser" if label is None else written(label)
        (origin,) = corpus.patch_index.slice(int(corpus.first_patch[samples[0]] + views[0]), 1).to_pylist()
        within = (f"{part}, " for part in (origin["file"], origin["key"]) if part)
        place = tag("small", within, tag("span", f"row {origin['row']}", class_="row"))
        return tag(
            "figure",
            tag("span", role, "" if similarity is None else tag("b", f" {similarity / ONE:.3f}"), class_="role"),
            tag("div", self._pictures(samples, views, name)),
            tag("figcaption", tag("b", name, class_="confuser" if label is None else "label"), place),
        )

    def _pictures(self, samples: Indices, views: Indices, name: str) -> Iterator[Markup]:
        rows, (height, width) = self.corpus.gather(samples, views), self.corpus.shape
        shrink = max(1, max(height, width) // 128)
        yield self._image(next(tiles_of(rows, (-(-width // shrink), -(-height // shrink)), None)), "patch", name)
        if self.corpus.log_polar:
            yield self._image(next(tiles_of(rows, (DISC, DISC), self.octaves)), "disc", f"{name}, unwarped")

    def _image(self, image: Image.Image, kind: str, name: str) -> Markup:
        png = io.BytesIO()
        (image if self.corpus.channels == 2 else image.convert("L")).save(png, "PNG")
        return tag(
            "img", src=f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}", alt=name, class_=kind
        )


def _card(*figures: Markup) -> Markup:
    return tag("li", figures)

"""One model's scores on some patches, as `eval --json` has them, and how they differ from another's."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from patchmill.ingest.base.labels import CONFUSER
from patchmill.ingest.base.progress import Progress
from patchmill.ingest.corpus.reading import Corpus, Indices, groups
from patchmill.pipeline.sampling.sampler import Draw
from patchmill.train.evaluate.gallery import Gallery
from patchmill.train.evaluate.references import ReferencePairs
from patchmill.train.evaluate.scores import Estimates, estimate_scores, reference_scores

SCORES = "fpr95", "top1", "map", "threshold", "confusers_accepted", "confuser_fpr95"
BOARD_SCORES = "fpr95", "top1", "map", "threshold"
BAND_SCORES = "fpr95", "top1", "threshold"
REFERENCE_SCORES = tuple(name for name in SCORES if name != "map")
AT_THRESHOLD = "recall_at_threshold", "false_accepts_at_threshold", "confusers_accepted_at_threshold"
BAND_DEGREES = 10

Json = dict[str, Any]


@dataclass(frozen=True)
class Assessment:
    scores: Json
    _all_pairs: Estimates
    _reference: Estimates

    @classmethod
    def of(cls, corpus: Corpus, draw: Draw, gallery: Gallery, threshold: float | None = None) -> Self:
        """`threshold` is a user's own, at which to count recall and false accepts too."""
        boards = _boards(corpus, gallery)
        asked = () if threshold is None else AT_THRESHOLD
        whole, by_board = estimate_scores(gallery, boards, threshold)
        scores = _flat(whole, SCORES + asked) | _counts(gallery.labels)
        scores["boards"] = {
            name: _flat(by_board[name], BOARD_SCORES) | _counts(gallery.labels[rows]) for name, rows in boards.items()
        }
        is_reference, reference = corpus.is_reference(draw.samples, draw.views), {}
        if is_reference.any():
            pairs = ReferencePairs.of(gallery, is_reference)
            with Progress("comparing with references", len(pairs.references) * len(pairs.images), "pairs") as progress:
                reference = reference_scores(pairs, threshold, progress)
        if reference:
            counts = {"references": len(pairs.references), "patches": pairs.images.labelled}
            scores["reference"] = _flat(reference, REFERENCE_SCORES + asked) | counts
            if bands := _bands(corpus.angles_of(draw.samples, draw.views)[~is_reference]):
                names = BAND_SCORES + asked[:2]  # a band has no confusers
                scores["angles"] = {
                    band: _flat(reference_scores(pairs.only(images), threshold), names) | {"patches": len(images)}
                    for band, images in bands.items()
                }
        if threshold is not None:
            scores["given_threshold"] = threshold
        return cls(scores, whole, reference)

    def minus(self, other: Self) -> Json:
        """Each score's difference, with an interval from the same resamples of the same identities for both.

        One threshold means something else to each model, so nothing that depends on one is compared.
        """

        def differences(ours: Estimates, theirs: Estimates) -> Json:
            names = tuple(name for name in SCORES if name in ours and name != "threshold")
            return _flat({name: ours[name] - theirs[name] for name in names}, names)

        reference = {"reference": differences(self._reference, other._reference)} if self._reference else {}
        return differences(self._all_pairs, other._all_pairs) | reference


def _bands(radians: Any) -> dict[str, Indices]:
    """An angle of exactly 10°, stored in float32, must not slip into the band below."""
    known = np.flatnonzero(np.isfinite(radians))
    degrees = np.degrees(np.abs(radians[known], dtype=np.float64)).round(4)
    bands = groups((degrees // BAND_DEGREES).astype(np.int64)) if len(known) else ()
    return {f"{n * BAND_DEGREES}-{(n + 1) * BAND_DEGREES}": np.sort(known[among]) for n, among in bands}


def _boards(corpus: Corpus, gallery: Gallery) -> dict[str, Indices]:
    names = corpus.index["board"].take(gallery.labels[gallery.starts]).combine_chunks().dictionary_encode()
    members = groups(names.indices.fill_null(-1).to_numpy()[gallery.identity])
    return dict(sorted((names.dictionary[code].as_py(), patches) for code, patches in members if code >= 0))


def _counts(labels: Indices) -> dict[str, int]:
    known = labels[labels != CONFUSER]
    return {"patches": len(known), "identities": len(np.unique(known)), "confusers": len(labels) - len(known)}


def _flat(estimates: Estimates, names: tuple[str, ...]) -> Json:
    intervals = {name: [estimates[name].low, estimates[name].high] for name in names if name in estimates}
    return {name: estimates[name].value if name in estimates else None for name in names} | {"intervals": intervals}

"""One model's scores on some patches, as `eval --json` has them, and how they differ from another's."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from patchmill.ingest.base.labels import CONFUSER
from patchmill.ingest.base.wording import Report
from patchmill.ingest.corpus.reading import Corpus, Indices, groups
from patchmill.pipeline.sampling.sampler import Draw
from patchmill.train.evaluate.gallery import Gallery
from patchmill.train.evaluate.pairs import Pairs
from patchmill.train.evaluate.scores import Estimates, estimate_scores, interval, reference_scores

SCORES = "fpr95", "top1", "map", "threshold", "confusers_accepted", "confuser_fpr95"
BOARD_SCORES = "fpr95", "top1", "map", "threshold"
BAND_SCORES = "fpr95", "top1", "threshold"
REFERENCE_SCORES = tuple(name for name in SCORES if name != "map")
AT_THRESHOLD = "recall_at_threshold", "false_accepts_at_threshold", "confusers_accepted_at_threshold"
BAND_DEGREES = 10


@dataclass(frozen=True)
class Assessment:
    scores: Report
    _all_pairs: Estimates
    _reference: Estimates

    @classmethod
    def of(cls, corpus: Corpus, draw: Draw, gallery: Gallery, threshold: float | None = None) -> Self:
        """`threshold` is a user's own, at which to count recall and false accepts too."""
        boards = _boards(corpus, gallery)
        asked = () if threshold is None else AT_THRESHOLD
        whole, by_board = estimate_scores(gallery, boards, threshold)
        scores: Report = _flat(whole, SCORES + asked) | _counts(gallery.labels)
        scores["boards"] = {
            name: _flat(by_board[name], BOARD_SCORES) | _counts(gallery.labels[rows]) for name, rows in boards.items()
        }
        is_reference = corpus.is_reference(draw.samples, draw.views)
        pairs = Pairs(gallery, is_reference)
        if reference := reference_scores(pairs, threshold):
            counts = {"references": len(pairs.rows), "patches": pairs.columns.labelled}
            scores["reference"] = _flat(reference, REFERENCE_SCORES + asked) | counts
            # An angle of exactly 10°, stored in float32, must not slip into the band below.
            degrees = np.degrees(np.abs(corpus.angles_of(draw.samples, draw.views), dtype=np.float64)).round(4)
            starts = np.where(is_reference, np.nan, np.floor(degrees / BAND_DEGREES) * BAND_DEGREES)
            for start in np.unique(starts[np.isfinite(starts)]):
                among = is_reference | (starts == start)
                band = Pairs(gallery.only(among), is_reference[among])
                found = _flat(reference_scores(band, threshold), BAND_SCORES + asked[:2])  # a band has no confusers
                name = f"{start:.0f}-{start + BAND_DEGREES:.0f}"
                scores.setdefault("angles", {})[name] = found | {"patches": len(band.columns)}
        if threshold is not None:
            scores["given_threshold"] = threshold
        return cls(scores, whole, reference)

    def minus(self, other: Self) -> Report:
        """Each score's difference, with an interval from the same resamples of the same identities for both.

        One threshold means something else to each model, so nothing that depends on one is compared.
        """

        def differences(ours: Estimates, theirs: Estimates) -> Report:
            names = tuple(name for name in SCORES if name in ours and name != "threshold")
            return _flat({name: ours[name] - theirs[name] for name in names}, names)

        reference = {"reference": differences(self._reference, other._reference)} if self._reference else {}
        return differences(self._all_pairs, other._all_pairs) | reference


def _boards(corpus: Corpus, gallery: Gallery) -> dict[str, Indices]:
    names = corpus.index["board"].take(gallery.labels[gallery.starts]).combine_chunks().dictionary_encode()
    members = groups(names.indices.fill_null(-1).to_numpy()[gallery.identity])
    return dict(sorted((names.dictionary[code].as_py(), patches) for code, patches in members if code >= 0))


def _counts(labels: Indices) -> dict[str, int]:
    known = labels[labels != CONFUSER]
    return {"patches": len(known), "identities": len(np.unique(known)), "confusers": len(labels) - len(known)}


def _flat(estimates: Estimates, names: tuple[str, ...]) -> Report:
    values = {name: float(estimates[name][0]) if name in estimates else None for name in names}
    return values | {"intervals": {name: interval(estimates[name]) for name in names if name in estimates}}

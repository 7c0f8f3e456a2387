"""The field's benchmarks, by their own protocols: PhotoTour's pair lists and HPatches' matching task."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from patchmill.ingest.corpus.pairs import pairs_of
from patchmill.ingest.corpus.reading import Corpus, Indices, groups
from patchmill.train.evaluate.gallery import NO_PAIR, ONE, Gallery, pieces, rank_of
from patchmill.train.evaluate.scores import RECALL

NOISES = {"e": "easy", "h": "hard", "t": "tough"}


@dataclass(frozen=True)
class Benchmarks:
    """Patches are named by their rows of the corpus's `patch_index`."""

    pair_lists: dict[str, Indices]
    sequences: list[dict[str, Indices]]
    """Each HPatches sequence's strips, by name."""

    @classmethod
    def within(cls, corpus: Corpus, identities: Indices) -> Self:
        """The lists and sequences that these identities hold whole. A part of one would give a figure of its own."""
        chosen = np.isin(np.arange(len(corpus)), identities).repeat(corpus.views)
        return cls(
            {name: pairs for name, pairs in pairs_of(corpus).items() if len(pairs) and chosen[pairs].all()},
            [
                strips
                for strips in _sequences(corpus)
                if "ref" in strips and len(strips) > 1 and all(chosen[strip].all() for strip in strips.values())
            ],
        )

    @property
    def patches(self) -> Indices:
        strips = (strip for sequence in self.sequences for strip in sequence.values())
        return np.unique(np.concatenate([np.empty(0, np.int64), *self.pair_lists.values(), *strips], axis=None))

    def scores(self, gallery: Gallery, patches: Indices) -> dict[str, Any]:
        """`patches` are those that the gallery holds, ascending."""

        def among(wanted: Indices) -> Gallery:
            return gallery.only(np.searchsorted(patches, wanted))

        lists = {name: _verification(among(pairs[:, 0]), among(pairs[:, 1])) for name, pairs in self.pair_lists.items()}
        precisions = defaultdict(list)
        for strips in self.sequences:
            for name in sorted(strips.keys() - {"ref"}):
                precisions[name[0]].append(_matching(among(strips["ref"]), among(strips[name])))
        means = {noise: float(np.mean(precisions[letter])) for letter, noise in NOISES.items() if letter in precisions}
        counts = {"sequences": len(self.sequences), "image_pairs": sum(map(len, precisions.values()))}
        hpatches = means | {"mean": float(np.mean(list(means.values())))} | counts if means else None
        return {"pair_lists": lists, "hpatches": hpatches}


def _sequences(corpus: Corpus) -> list[dict[str, Indices]]:
    sequences: dict[tuple[int, str], dict[str, Indices]] = defaultdict(dict)
    for number, source in enumerate(corpus.manifest.sources):
        if source.format == "HPatches":
            patches = np.flatnonzero(corpus.patch_index["source"].to_numpy() == number)
            files = corpus.patch_index["file"].take(patches).cast(pa.string()).combine_chunks().dictionary_encode()
            for code, among in groups(files.indices.to_numpy()):
                folder, _, name = files.dictionary[code].as_py().rpartition("/")
                sequences[number, folder][name.lower().removesuffix(".png")] = patches[among]
    return list(sequences.values())


def _verification(left: Gallery, right: Gallery) -> dict[str, float | None]:
    """FPR95 on the listed pairs alone (Brown, Hua and Winder 2011)."""
    products = ((left.vectors(some) * right.vectors(some)).sum(1) for some in left.tiles(0, len(left)))
    similarity = (torch.cat(list(products)) * ONE).int().cpu().numpy()
    same = left.labels == right.labels
    if same.all() or not same.any():
        return {"pairs": len(same), "fpr95": None, "threshold": None}
    threshold = np.sort(similarity[same])[-int(rank_of(RECALL, same.sum()))]
    fpr95 = np.mean(similarity[~same] >= threshold)
    return {"pairs": len(same), "fpr95": float(fpr95), "threshold": min(1.0, float(threshold / ONE))}


def _matching(reference: Gallery, target: Gallery) -> float:
    """Each reference patch is matched to its nearest target. This is the average precision of those matches."""
    right, wrong = np.empty((2, len(reference)), np.int64)
    for some in pieces(0, len(reference), max(1, 2**21 // len(target))):
        similarity = target.similarities(reference.vectors(some), slice(None))
        same = torch.from_numpy(reference.labels[some, None] == target.labels).to(target.device)
        right[some], wrong[some] = (similarity.where(kind, NO_PAIR).amax(1).cpu().numpy() for kind in (same, ~same))
    return _area(np.maximum(right, wrong), right > wrong)


def _area(similarity: Indices, correct: NDArray[np.bool_]) -> float:
    """As the benchmark's own code has it: by trapezoids, and with every reference patch counted as one to be found."""
    found = np.cumsum(correct[np.lexsort((correct, -similarity))])  # among ties, wrong matches come first
    precision = found / np.arange(1, len(found) + 1)
    return float(np.trapezoid(np.r_[1, precision], np.r_[0, found] / len(found)))

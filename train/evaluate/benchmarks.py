"""The field's benchmarks, by their own protocols: PhotoTour's pair lists and HPatches' matching task."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import torch

from patchmill.ingest.base.progress import log
from patchmill.ingest.base.wording import Report
from patchmill.ingest.corpus.reading import Corpus, Indices, groups
from patchmill.ingest.corpus.source_order import pairs_of
from patchmill.pipeline.sampling.sampler import join
from patchmill.train.evaluate.describing import Describe
from patchmill.train.evaluate.gallery import NO_PAIR, ONE, Gallery, pieces
from patchmill.train.evaluate.pairs import rank_of
from patchmill.train.evaluate.scores import RECALL

NOISES = {"e": "easy", "h": "hard", "t": "tough"}


def benchmark_scores(describe: Describe, corpus: Corpus, identities: Indices) -> Report:
    """Of the lists and sequences that these identities hold whole. A part of one would give a figure of its own."""
    chosen = np.isin(np.arange(len(corpus)), identities).repeat(corpus.views)
    lists = {name: pairs for name, pairs in pairs_of(corpus).items() if len(pairs) and chosen[pairs].all()}
    sequences = [strips for strips in _sequences(corpus) if all(chosen[strip].all() for strip in strips.values())]
    scores: Report = {"pair_lists": {}, "hpatches": None}
    if not lists and not sequences:
        return scores
    patches = np.unique(np.concatenate([some for group in (lists, *sequences) for some in group.values()], axis=None))
    log.info(f"the benchmarks take {len(patches):,} patches; --no-benchmarks leaves them out")
    gallery = describe(join(corpus.locate(patches), (patches[:0], patches[:0])))

    def among(wanted: Indices) -> Gallery:
        return gallery.only(np.searchsorted(patches, wanted))

    for name, pairs in lists.items():
        scores["pair_lists"][name] = _verification(among(pairs[:, 0]), among(pairs[:, 1]))
    precisions = defaultdict(list)
    for strips in sequences:
        for name in sorted(strips.keys() - {"ref"}):
            precisions[name[0]].append(_matching(among(strips["ref"]), among(strips[name])))
    if means := {noise: float(np.mean(precisions[letter])) for letter, noise in NOISES.items() if letter in precisions}:
        counts = {"sequences": len(sequences), "image_pairs": sum(map(len, precisions.values()))}
        scores["hpatches"] = means | {"mean": float(np.mean(list(means.values())))} | counts
    return scores


def _sequences(corpus: Corpus) -> list[dict[str, Indices]]:
    """Each HPatches sequence's strips by name, as rows of `patch_index`."""
    sequences: dict[tuple[int, str], dict[str, Indices]] = defaultdict(dict)
    for number, source in enumerate(corpus.manifest.sources):
        if source.format == "HPatches":
            patches = np.flatnonzero(corpus.patch_index["source"].to_numpy() == number)
            files = corpus.patch_index["file"].take(patches).cast(pa.string()).combine_chunks().dictionary_encode()
            for code, among in groups(files.indices.to_numpy()):
                folder, _, name = files.dictionary[code].as_py().rpartition("/")
                sequences[number, folder][name.lower().removesuffix(".png")] = patches[among]
    return [strips for strips in sequences.values() if "ref" in strips and len(strips) > 1]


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
        similarity = target.similarities(reference.vectors(some), slice(0, len(target)))
        same = reference.device_labels[some, None] == target.device_labels
        right[some], wrong[some] = (similarity.where(kind, NO_PAIR).amax(1).cpu().numpy() for kind in (same, ~same))
    # As in the benchmark's own code: by trapezoids, and with every reference patch counted as one to be found.
    correct = right > wrong
    found = np.cumsum(correct[np.lexsort((correct, -np.maximum(right, wrong)))])  # among ties, wrong matches come first
    precision = found / np.arange(1, len(found) + 1)
    return float(np.trapezoid(np.r_[1, precision], np.r_[0, found] / len(found)))

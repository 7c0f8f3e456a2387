"""What in a corpus will harm training. All but the last check read the indexes alone."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from patchmill.ingest.base.labels import CONFUSER
from patchmill.ingest.base.wording import Report
from patchmill.ingest.corpus.reading import Corpus, Indices, groups
from patchmill.ingest.corpus.sample import dequantise
from patchmill.ingest.sources.geometry import look_of

EXAMPLES = 5

PROBED_VIEWS = 4
"""Patches are probed in runs of this many, since touching a sample means checksumming all of it."""


def find_hazards(corpus: Corpus) -> dict[str, Report]:
    """For every kind of hazard, its `count` and some `examples`. An example is one patch, or the patches that clash."""
    # A number for each sample that is equal for equal label and scope, whatever the split.
    labels = _codes(corpus.index["scope"]) * len(corpus) + _codes(corpus.index["label"])
    labels[corpus.confuser_blocks()] = CONFUSER
    splits, flat = _codes(corpus.index["split"]), corpus.patch_index["flat"].to_numpy()
    single_views = (corpus.views == 1) & (labels != CONFUSER) & (corpus.reference_view < 0)
    transposed = _transposed_sources(corpus, splits) if corpus.log_polar else []
    return {
        "leaked_identities": _leaks(corpus, labels),
        **_copies(corpus, labels, splits, flat),
        "flat_patches": _hazard(corpus, np.flatnonzero(flat)[:, None]),
        "single_view_identities": _hazard(corpus, corpus.first_patch[single_views, None]),
        "transposed_sources": _hazard(corpus, transposed),
    }


def _hazard(corpus: Corpus, cases: Indices | list[Indices]) -> Report:
    return {"count": len(cases), "examples": [[_origin(corpus, patch) for patch in case] for case in cases[:EXAMPLES]]}


def _origin(corpus: Corpus, patch: int) -> Report:
    sample = int(corpus.locate(np.array([patch]))[0][0])
    in_source = {column: corpus.patch_index[column][int(patch)].as_py() for column in ("file", "key", "row")}
    return {"identity": corpus.label(sample), "split": corpus.index["split"][sample].as_py(), **in_source}


def _codes(column: pa.ChunkedArray) -> Indices:
    """Equal numbers from 0 up for equal values, null included."""
    codes: Indices = column.combine_chunks().dictionary_encode("encode").indices.to_numpy().astype(np.int64)
    return codes


def _leaks(corpus: Corpus, labels: Indices) -> Report:
    identities = corpus.identities()
    trained = corpus.identities("train") if "train" in corpus.splits else identities[:0]
    leaked = np.intersect1d(labels[trained], labels[np.setdiff1d(identities, trained)])
    examples = [corpus.first_patch[labels == label] for label in leaked[:EXAMPLES]]
    return _hazard(corpus, examples) | {"count": len(leaked)}


def _copies(corpus: Corpus, labels: Indices, splits: Indices, flat: NDArray[np.bool_]) -> dict[str, Report]:
    digests = corpus.patch_index["digest"].to_numpy()
    ordered = np.sort(digests)  # several times faster than an `argsort` of them all
    recurs = pc.is_in(digests, pa.array(ordered[1:][ordered[1:] == ordered[:-1]]))
    patches = np.flatnonzero(np.asarray(recurs) & ~flat)
    patches = patches[np.argsort(digests[patches], kind="stable")]
    digests = digests[patches]
    samples = np.repeat(np.arange(len(corpus), dtype=np.int32), corpus.views)[patches]
    confuser = labels[samples] == CONFUSER
    # Equal digests keep the corpus's order, so an identity's own copies lie side by side.
    twins = (digests[1:] == digests[:-1]) & (samples[1:] == samples[:-1]) & ~confuser[1:]
    has_twin = (np.r_[twins, False] | np.r_[False, twins])[: len(patches)]

    def clashes(owners: NDArray[Any], among: NDArray[np.bool_] | slice = slice(None)) -> Report:
        """For each digest that has several owners, a pair of patches that shows it."""
        some, keys, owners = patches[among], digests[among], owners[among]
        boundaries = np.flatnonzero((keys[1:] == keys[:-1]) & (owners[1:] != owners[:-1]))
        firsts = boundaries[np.unique(keys[boundaries], return_index=True)[1]]
        return _hazard(corpus, np.column_stack([some[firsts], some[firsts + 1]]))

    return {
        "copies_under_different_identities": clashes(labels[samples], among=~confuser),
        "copies_within_an_identity": clashes(patches, among=has_twin),
        "copies_of_views_among_confusers": clashes(confuser),
        "copies_among_confusers": clashes(patches, among=confuser),
        "copies_across_splits": clashes(splits[samples]),
    }


def _transposed_sources(corpus: Corpus, splits: Indices) -> list[Indices]:
    """A patch of each. A source's splits are judged apart, since its `val` file may have been saved another way."""
    sources = corpus.patch_index["source"].to_numpy()
    kinds = len(corpus.manifest.sources) * len(corpus.splits)
    keys = sources * len(corpus.splits) + np.repeat(splits.astype(np.int32), corpus.views)
    runs = int(np.clip(1024 // kinds, 8, 32))
    found: dict[int, Indices] = {}
    for _, patches in groups(keys.astype(np.min_scalar_type(kinds))):  # NumPy sorts short integers by radix
        starts = np.arange(runs) * len(patches) // runs
        samples, views = corpus.locate(patches[np.unique((starts[:, None] + np.arange(PROBED_VIEWS)) % len(patches))])
        rows = corpus.excerpt(samples).gather(samples, views)
        if look_of(dequantise(rows.pixels, rows.range)) == "transposed":
            found.setdefault(int(sources[patches[0]]), patches[:1])
    return list(found.values())

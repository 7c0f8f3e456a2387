"""What in a corpus will harm training. All but the last check read the indexes alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from patchmill.ingest.base.labels import CONFUSER, Label
from patchmill.ingest.corpus.reading import Corpus, Indices, groups
from patchmill.ingest.corpus.sample import dequantise
from patchmill.ingest.sources.geometry import look_of

EXAMPLES = 5

PROBED_VIEWS = 4
"""Patches are probed in runs of this many, since touching a sample means checksumming all of it."""


@dataclass(frozen=True)
class PatchLocation:
    """A patch's place in the corpus, and where it came from."""

    identity: Label | None
    split: str
    file: str
    key: str
    row: int


@dataclass(frozen=True)
class Hazard:
    kind: str
    count: int
    examples: list[list[PatchLocation]]
    """Each example is one patch, or the patches that clash."""


def find_hazards(corpus: Corpus) -> list[Hazard]:
    """Every kind of hazard, with a count of 0 where there is none."""
    labels, splits = _label_codes(corpus), _codes(corpus.index["split"])
    flat = corpus.patch_index["flat"].to_numpy()
    flat_patches = np.flatnonzero(flat)
    single_views = np.flatnonzero((corpus.views == 1) & (labels != CONFUSER) & (corpus.reference_view < 0))
    return [
        _leaks(corpus, labels),
        *_copies(corpus, labels, splits, flat),
        _hazard(corpus, "flat_patches", len(flat_patches), flat_patches[:, None]),
        _hazard(corpus, "single_view_identities", len(single_views), corpus.first_patch[single_views, None]),
        _transposed(corpus, splits),
    ]


def _location(corpus: Corpus, patch: int) -> PatchLocation:
    sample = int(corpus.locate(np.array([patch]))[0][0])
    file, key, row = (corpus.patch_index[column][int(patch)].as_py() for column in ("file", "key", "row"))
    return PatchLocation(corpus.label(sample), corpus.index["split"][sample].as_py(), file, key, row)


def _hazard(corpus: Corpus, kind: str, count: int, examples: Indices | list[Indices]) -> Hazard:
    return Hazard(kind, count, [[_location(corpus, patch) for patch in patches] for patches in examples[:EXAMPLES]])


def _codes(column: pa.ChunkedArray) -> Indices:
    """Equal numbers from 0 up for equal values, null included."""
    codes: Indices = column.combine_chunks().dictionary_encode("encode").indices.to_numpy().astype(np.int64)
    return codes


def _label_codes(corpus: Corpus) -> Indices:
    """A number for each sample that is equal for equal label and scope, whatever the split."""
    labels = _codes(corpus.index["scope"]) * len(corpus) + _codes(corpus.index["label"])
    labels[corpus.confuser_blocks()] = CONFUSER
    return labels


def _leaks(corpus: Corpus, labels: Indices) -> Hazard:
    identities = corpus.identities()
    trained = corpus.identities("train") if "train" in corpus.splits else identities[:0]
    leaked = np.intersect1d(labels[trained], labels[np.setdiff1d(identities, trained)])
    examples = [corpus.first_patch[labels == label] for label in leaked[:EXAMPLES]]
    return _hazard(corpus, "leaked_identities", len(leaked), examples)


def _copies(corpus: Corpus, labels: Indices, splits: Indices, flat: NDArray[np.bool_]) -> Iterator[Hazard]:
    digests = corpus.patch_index["digest"].to_numpy()
    patches = _duplicate_candidates(digests)
    patches = patches[~flat[patches]]
    digests = digests[patches]
    samples = np.repeat(np.arange(len(corpus), dtype=np.int32), corpus.views)[patches]
    labels, everywhere = labels[samples], slice(None)
    confuser = labels == CONFUSER
    # Equal digests keep the corpus's order, so an identity's own copies lie side by side.
    twins = (digests[1:] == digests[:-1]) & (samples[1:] == samples[:-1]) & ~confuser[1:]
    has_twin = (np.r_[twins, False] | np.r_[False, twins])[: len(patches)]
    for kind, among, owners in (
        ("copies_under_different_identities", ~confuser, labels),
        ("copies_within_an_identity", has_twin, patches),
        ("copies_of_views_among_confusers", everywhere, confuser),
        ("copies_among_confusers", confuser, patches),
        ("copies_across_splits", everywhere, splits[samples]),
    ):
        yield _hazard(corpus, kind, *_clashes(patches[among], digests[among], owners[among]))


def _duplicate_candidates(digests: NDArray[np.uint64]) -> Indices:
    """The patches whose digest may recur, in the order of their digests.

    Sorting values is several times faster than `argsort`, so each patch's number rides in its digest's low bits.
    """
    low = np.uint64(2 ** len(digests).bit_length() - 1)
    packed = np.sort(digests & ~low | np.arange(len(digests), dtype=np.uint64))
    alike = (packed[1:] ^ packed[:-1]) <= low
    patches: Indices = (packed[np.r_[alike, False] | np.r_[False, alike]] & low).astype(np.int64)
    return patches[np.argsort(digests[patches], kind="stable")]


def _clashes(patches: Indices, digests: NDArray[np.uint64], owners: NDArray[Any]) -> tuple[int, Indices]:
    """How many of the sorted digests have several owners, and for each a pair of patches that shows it."""
    boundaries = np.flatnonzero((digests[1:] == digests[:-1]) & (owners[1:] != owners[:-1]))
    first = np.ones(len(boundaries), bool)
    first[1:] = digests[boundaries[1:]] != digests[boundaries[:-1]]
    shown = boundaries[first][:EXAMPLES]
    return int(first.sum()), np.column_stack([patches[shown], patches[shown + 1]])


def _transposed(corpus: Corpus, splits: Indices) -> Hazard:
    """Each split of a source is judged alone: a folder's `val` file may have been saved otherwise than its `train`."""
    found: dict[int, Indices] = {}
    if corpus.log_polar:
        sources = corpus.patch_index["source"].to_numpy()
        kinds = len(corpus.manifest.sources) * len(corpus.splits)
        keys = sources * len(corpus.splits) + np.repeat(splits.astype(np.int32), corpus.views)
        runs = int(np.clip(1024 // kinds, 8, 32))
        for _, patches in groups(keys.astype(np.min_scalar_type(kinds))):  # NumPy sorts short integers by radix
            if _look_transposed(corpus, patches, runs):
                found.setdefault(int(sources[patches[0]]), patches[:1])
    return _hazard(corpus, "transposed_sources", len(found), list(found.values()))


def _look_transposed(corpus: Corpus, patches: Indices, runs: int) -> bool:
    starts = np.arange(runs) * len(patches) // runs
    probed = np.unique((starts[:, None] + np.arange(PROBED_VIEWS)) % len(patches))
    samples, views = corpus.locate(patches[probed])
    rows = corpus.excerpt(samples).gather(samples, views)
    return look_of(dequantise(rows.pixels, rows.range)) == "transposed"

"""A corpus's patches by their rows in its sources: in that order, and in a benchmark's pairs."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from patchmill.ingest.base.text import natural_order
from patchmill.ingest.corpus.files import table_from
from patchmill.ingest.corpus.reading import Corpus, Indices, groups


def source_order(corpus: Corpus, split: str | None = None) -> Indices:
    """The rows of `patch_index` that are in a split, or all: labelled ones as ingest read them, then confusers."""
    index, kinds = corpus.patch_index, np.full(len(corpus), -1, np.int8)
    kinds[corpus.identities(split)], kinds[corpus.confuser_blocks(split)] = 0, 1
    kind, row = kinds.repeat(corpus.views), index["row"].to_numpy()

    # Rows count from 0 in each part of a source, and parts come in the natural order of their names. But a name may
    # also be one row's own, in any order, so names decide only where the rows' numbers cannot.
    part = index["source"].to_numpy().astype(np.int64)
    for names in index["file"], index["key"]:
        if (undecided := _repeats(part, row)).any():
            rank = _natural_rank(names) * undecided
            part = np.unique(part * (rank.max() + 1) + rank, return_inverse=True)[1]
    order = np.lexsort((row, part, kind))
    return order[kind[order] >= 0]


def _repeats(group: Indices, row: Indices) -> NDArray[np.bool_]:
    """For each patch, whether its group holds some row number twice."""
    span = row.max() + 1
    pairs = np.sort(group * span + row)
    return np.isin(group, pairs[1:][pairs[1:] == pairs[:-1]] // span)


def _natural_rank(names: pa.ChunkedArray) -> Indices:
    coded = names.combine_chunks()
    steps = [[natural_order(step) for step in name.split("/")] for name in coded.dictionary.to_pylist()]
    ranks: Indices = np.argsort(sorted(range(len(steps)), key=steps.__getitem__))[coded.indices.to_numpy()]
    return ranks


def pairs_of(corpus: Corpus) -> dict[str, Indices]:
    """Each list, under `SOURCE/NAME`, as (pairs, 2) rows of `patch_index`. A pair with a skipped patch is left out."""
    found = {}
    for file in corpus.manifest.files:
        if re.fullmatch(r"pairs-g\d+\.arrow", file):
            table = table_from(corpus.folder.read(file))
            rows = np.column_stack([table["a"].to_numpy(), table["b"].to_numpy()])
            names = table["name"].combine_chunks().dictionary_encode()
            for source, of_source in groups(table["source"].to_numpy()):
                patch_of_row = _patch_of_row(corpus, source)
                for name, among in groups(names.indices.to_numpy()[of_source]):
                    pairs = patch_of_row[rows[of_source[among]]]
                    if patch_of_row.max() >= 0:  # or else the source only repeated another
                        title = f"{corpus.manifest.sources[source].name}/{names.dictionary[name]}"
                        found[title] = pairs[pairs.min(1) >= 0]
    return found


def _patch_of_row(corpus: Corpus, source: int) -> Indices:
    patches = np.flatnonzero(corpus.patch_index["source"].to_numpy() == source)
    patch_of_row = np.full(corpus.manifest.sources[source].rows, -1)
    patch_of_row[corpus.patch_index["row"].to_numpy()[patches]] = patches
    return patch_of_row

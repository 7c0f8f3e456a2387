"""A benchmark's evaluation pairs. They are stored as rows of their source, which no append moves."""

import re

import numpy as np

from patchmill.ingest.corpus.files import table_from
from patchmill.ingest.corpus.reading import Corpus, Indices, groups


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

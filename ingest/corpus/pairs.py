"""A benchmark's evaluation pairs. They are stored as rows of their source, which no append moves."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from patchmill.ingest.corpus.files import read_table
from patchmill.ingest.corpus.index import printable
from patchmill.ingest.corpus.reading import Corpus, Indices, groups
from patchmill.ingest.sources.source import Source


def pairs_table(sources: Sequence[Source], first_source: int) -> pa.Table:
    return pa.concat_tables(
        pa.table(
            {
                "source": pa.repeat(number, len(rows)),
                "name": pa.repeat(printable(name), len(rows)),
                "a": rows[:, 0],
                "b": rows[:, 1],
            }
        )
        for number, source in enumerate(sources, first_source)
        for name, rows in source.pairs.items()
    )


def pairs_of(corpus: Corpus) -> dict[str, Indices]:
    """Each list, under `SOURCE/NAME`, as (pairs, 2) rows of `patch_index`. A pair with a skipped patch is left out."""
    found = {}
    for file, entry in corpus.manifest.files.items():
        if re.fullmatch(r"pairs-g\d+\.arrow", file):
            table = read_table(corpus.path / file, entry)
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

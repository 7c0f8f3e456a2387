"""Which patches go on a contact sheet: captioned strips, each of one identity's views or of confusers."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.wording import counted, written
from patchmill.ingest.corpus.reading import Corpus, Indices


class Strip(NamedTuple):
    caption: str
    samples: Indices
    views: Indices


def named_identities(corpus: Corpus, split: str | None, names: Sequence[str]) -> list[int]:
    """Every identity that bears one of the names: a label may recur in several splits or sources."""
    by_label = defaultdict(list)
    for sample in corpus.identities(split).tolist():
        by_label[_nfc(_name(corpus, sample))].append(sample)
    wanted = list(dict.fromkeys(map(_nfc, names)))
    for name in wanted:
        if name not in by_label:
            raise PatchmillError(f"{split or corpus.path} has no identity {name}; without --identity, some are drawn")
    return [sample for name in wanted for sample in by_label[name]]


def of_identity(corpus: Corpus, sample: int, most: int, rng: np.random.Generator) -> Strip:
    held = int(corpus.views[sample])
    views = rng.permutation(held)
    is_image = ~corpus.is_reference(np.full(held, sample), np.arange(held))
    views = views[np.argsort(is_image[views], kind="stable")][:most]  # references are never left out, and come first
    views = views[np.lexsort((views, is_image[views]))]
    extent = f"{most} of {held:,} views" if most < held else counted(held, "view")
    caption = f"{_name(corpus, sample)}  {corpus.index['split'][sample].as_py()}, {extent}"
    scope = corpus.index["scope"][sample].as_py()
    if scope is not None and len(corpus.manifest.sources) > 1:
        caption += f", {corpus.manifest.sources[scope].name}"
    return Strip(caption, np.full(len(views), sample), views)


def of_confusers(corpus: Corpus, split: str | None, count: int, rng: np.random.Generator) -> Strip:
    patches = np.flatnonzero(np.isin(np.arange(len(corpus)), corpus.confuser_blocks(split)).repeat(corpus.views))
    if not len(patches):
        raise PatchmillError(f"{split or corpus.path} has no confusers; leave --confusers out")
    return Strip("confusers", *corpus.locate(np.sort(rng.choice(patches, min(count, len(patches)), replace=False))))


def of_batch(corpus: Corpus, samples: Indices, views: Indices, labels: Indices) -> list[Strip]:
    """A batch in its own order, cut wherever the identity changes."""
    changes = np.flatnonzero(np.diff(np.maximum(labels, -1))) + 1
    return [
        Strip(f"{_name(corpus, samples[rows[0]])}  batch rows {rows[0]}-{rows[-1]}", samples[rows], views[rows])
        for rows in np.split(np.arange(len(labels)), changes)
    ]


def _name(corpus: Corpus, sample: int) -> str:
    label = corpus.label(sample)
    return "confusers" if label is None else written(label)


def _nfc(name: str) -> str:
    """macOS names folders with decomposed accents, and keyboards type composed ones."""
    return unicodedata.normalize("NFC", name)

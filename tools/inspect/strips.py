"""Which patches go on a contact sheet: captioned strips, each of one identity's views or of confusers."""

import difflib
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.wording import counted, written
from patchmill.ingest.corpus.reading import Corpus, Indices


@dataclass(frozen=True)
class Strip:
    name: str
    note: str
    samples: Indices
    views: Indices

    def __len__(self) -> int:
        return len(self.views)


def random_identities(corpus: Corpus, split: str | None, count: int, rng: np.random.Generator) -> list[int]:
    identities = corpus.identities(split)
    if not len(identities):
        raise PatchmillError(f"{_split_name(corpus, split)} holds only confusers; show them with --confusers")
    return sorted(rng.permutation(identities)[:count].tolist())


def named_identities(corpus: Corpus, split: str | None, names: Sequence[str]) -> list[int]:
    """Every identity that bears one of the names: a label may recur in several splits or sources."""
    by_label = defaultdict(list)
    identities = corpus.identities(split)
    for sample in identities.tolist():
        by_label[_nfc(_name(corpus, sample))].append(sample)
    wanted = list(dict.fromkeys(map(_nfc, names)))
    for name in wanted:
        if name not in by_label:
            near = difflib.get_close_matches(name, by_label, 5, cutoff=0.5)
            hint = f"the nearest labels are {', '.join(near)}" if near else "`patchmill show` alone draws some"
            raise PatchmillError(f"{_split_name(corpus, split)} has no identity {name}; {hint}")
    return [sample for name in wanted for sample in by_label[name]]


def identity_strip(corpus: Corpus, sample: int, most: int, rng: np.random.Generator) -> Strip:
    held = int(corpus.views[sample])
    views = rng.permutation(held)
    is_image = ~corpus.is_reference(np.full(held, sample), np.arange(held))
    views = views[np.argsort(is_image[views], kind="stable")][:most]  # references are never left out, and come first
    views = views[np.lexsort((views, is_image[views]))]
    notes = [
        corpus.index["split"][sample].as_py(),
        f"{most} of {held:,} views" if most < held else counted(held, "view"),
    ]
    scope = corpus.index["scope"][sample].as_py()
    if scope is not None and len(corpus.manifest.sources) > 1:
        notes.append(corpus.manifest.sources[scope].name)
    return Strip(_name(corpus, sample), ", ".join(notes), np.full(len(views), sample), views)


def confuser_strips(corpus: Corpus, split: str | None, count: int, rng: np.random.Generator) -> list[Strip]:
    """`count` confusers drawn evenly, in a strip for each split."""
    blocks = corpus.confuser_blocks(split)
    if not len(blocks):
        raise PatchmillError(f"{_split_name(corpus, split)} has no confusers; leave --confusers out")
    stops = np.cumsum(corpus.views[blocks])
    drawn = np.sort(rng.choice(stops[-1], min(count, stops[-1]), replace=False))
    block = np.searchsorted(stops, drawn, "right")
    samples, views = blocks[block], drawn - (stops - corpus.views[blocks])[block]
    among = {name: np.isin(samples, corpus.confuser_blocks(name)) for name in corpus.splits}
    return [Strip("confusers", name, samples[rows], views[rows]) for name, rows in among.items() if rows.any()]


def batch_strips(corpus: Corpus, samples: Indices, views: Indices, labels: Indices) -> list[Strip]:
    """A batch in its own order, cut wherever the identity changes."""
    changes = np.flatnonzero(np.diff(np.maximum(labels, -1))) + 1
    return [
        Strip(_name(corpus, samples[rows[0]]), f"batch rows {rows[0]}-{rows[-1]}", samples[rows], views[rows])
        for rows in np.split(np.arange(len(labels)), changes)
    ]


def tags_of(corpus: Corpus, strip: Strip) -> list[str]:
    """For each patch: that it is a reference, or its viewing angle, or nothing."""
    degrees = np.degrees(corpus.angles_of(strip.samples, strip.views))
    tags = ["" if np.isnan(angle) else f"{angle:.0f}°" for angle in degrees]
    for place in np.flatnonzero(corpus.is_reference(strip.samples, strip.views)):
        tags[place] = "ref"
    return tags


def _name(corpus: Corpus, sample: int) -> str:
    label = corpus.label(sample)
    return "confusers" if label is None else written(label)


def _nfc(name: str) -> str:
    """macOS names folders with decomposed accents, and keyboards type composed ones."""
    return unicodedata.normalize("NFC", name)


def _split_name(corpus: Corpus, split: str | None) -> str:
    return str(corpus.path) if split is None else f"the {split} split of {corpus.path}"

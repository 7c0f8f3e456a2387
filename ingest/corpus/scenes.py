"""Which photos a corpus was cut from. They are known by marks, which tell neither their names nor their places.

A mark is 128 bits in hexadecimal: a digest of bytes, or a photo's look, which a smaller or recompressed copy shares in
nearly every bit.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from patchmill.ingest.corpus.manifest import SceneEntry
from patchmill.ingest.corpus.reading import Corpus

DIFFERING_BITS = 18
"""Between the looks of two copies, at most. Those of different photos differ in about 64."""


def is_among(mark: str, marks: Iterable[int]) -> bool:
    bits = int(mark, 16)
    return any((bits ^ other).bit_count() <= DIFFERING_BITS for other in marks)


def share_a_photo(ours: Iterable[str], theirs: Iterable[str]) -> bool:
    numbers = [int(mark, 16) for mark in theirs]
    return any(is_among(mark, numbers) for mark in ours)


def stored_scenes(corpus: Corpus) -> list[SceneEntry]:
    """A corpus that does not list them still has each one's digest, as the key of its patches."""
    if corpus.manifest.cut is not None:
        return corpus.manifest.cut.scenes
    sources = [number for number, source in enumerate(corpus.manifest.sources) if source.format == "photos"]
    if not sources:
        return []
    samples = corpus.identities()
    firsts = corpus.patch_index.take(corpus.first_patch[samples])
    is_cut = np.isin(firsts["source"].to_numpy(), sources)
    columns = firsts["key"].filter(is_cut), *(corpus.index[name].take(samples[is_cut]) for name in ("board", "split"))
    rows = dict.fromkeys(zip(*(column.to_pylist() for column in columns), strict=True))
    return [SceneEntry(content=content, board=board, split=split, marks=content) for content, board, split in rows]


def marks_in(corpus: Corpus, split: str) -> list[str]:
    return [mark for scene in stored_scenes(corpus) if scene.split == split for mark in scene.marks.split()]


def has_real_views(corpus: Corpus) -> bool:
    """Whether most of the photos in train belong to scenes of several, and were not just distorted."""
    counts = [len(scene.marks.split()) for scene in stored_scenes(corpus) if scene.split == "train"]
    return 2 * counts.count(1) < sum(counts)


def was_learnt(corpus: Corpus, split: str, fingerprint: str | None, marks: Sequence[str]) -> bool:
    """Whether a model of that corpus and of those photos was trained on this split, or on its photos."""
    if split == "train" and fingerprint in (corpus.fingerprint, *corpus.manifest.ancestors):
        return True
    return bool(marks) and share_a_photo(marks_in(corpus, split), marks)

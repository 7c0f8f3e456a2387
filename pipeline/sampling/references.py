"""Drawing views so that each identity brings its reference: the patch of the board's own rendering."""

import numpy as np

from patchmill.ingest.corpus.reading import Corpus, Indices
from patchmill.pipeline.sampling import chance


class References:
    """An image patch is any view that is no reference."""

    def __init__(self, corpus: Corpus) -> None:
        self.corpus, patches = corpus, np.arange(corpus.views.sum())
        self._images = patches[~corpus.is_reference(*corpus.locate(patches))]
        self._first = np.searchsorted(self._images, corpus.first_patch[: len(corpus)])
        self.image_patches: Indices = np.diff(self._first, append=len(self._images))
        """How many each sample has."""

    def paired(self, identities: Indices) -> Indices:
        """Those that have both a reference and an image patch."""
        return identities[(self.corpus.reference_view[identities] >= 0) & (self.image_patches[identities] > 0)]

    def untracked(self, identities: Indices) -> Indices:
        """Those that have only references."""
        return identities[np.equal(self.image_patches[identities], 0)]

    def choose(self, key: int, identities: Indices, count: int) -> Indices:
        """For each paired identity, `count` views: its reference, and then image patches."""
        picks = self._first[identities, None] + chance.choose(key, self.image_patches[identities], count - 1)
        images = self._images[picks] - self.corpus.first_patch[identities, None]
        return np.column_stack([self.corpus.reference_view[identities], images])

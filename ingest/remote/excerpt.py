"""A glance at a remote corpus: a few samples, fetched without the shards that they lie in."""

import mmap
from contextlib import suppress

import numpy as np

from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.base.url import Url
from patchmill.ingest.corpus.manifest import FileEntry
from patchmill.ingest.corpus.reading import Corpus, Indices, groups
from patchmill.ingest.corpus.sample import Bytes
from patchmill.ingest.remote.cache import Cache
from patchmill.ingest.remote.failures import NoRangesError
from patchmill.ingest.remote.fetching import SMALL_FILES_AT_ONCE, map_cached, read_range

LARGEST_SHARE = 1 / 8
"""Where more of a shard than this is wanted, it comes whole."""


def excerpt(corpus: Corpus, samples: Indices) -> Corpus:
    """The corpus, good for reading only `samples`."""
    if not isinstance(folder := corpus.path, Url):
        return corpus
    tars = [(folder / shard.tar, corpus.manifest.files[shard.tar]) for shard in corpus.manifest.shards]
    offsets, sizes, checksums = (corpus.index[name].to_numpy() for name in ("offset", "size", "checksum"))
    sparse: dict[int, Bytes] = {}
    wanted: list[int] = []
    samples = np.unique(samples)
    for shard, among in groups(corpus.shard_of[samples]):
        entry = tars[shard][1]
        if sizes[samples[among]].sum() <= LARGEST_SHARE * entry.size and not Cache().path(entry).exists():
            # Only the pages that are written take memory.
            sparse[shard] = np.frombuffer(mmap.mmap(-1, entry.size), np.uint8)
            wanted += samples[among].tolist()

    def fetch(sample: int) -> None:
        shard, start, size = int(corpus.shard_of[sample]), int(offsets[sample]), int(sizes[sample])
        entry = FileEntry(size, f"{checksums[sample]:016x}")
        sparse[shard][start : start + size] = read_range(tars[shard][0], start, entry)

    with suppress(NoRangesError):
        list(ordered_map(fetch, wanted, SMALL_FILES_AT_ONCE))
        return corpus.served_from(lambda shard: sparse[shard] if shard in sparse else map_cached(*tars[shard]))
    return corpus

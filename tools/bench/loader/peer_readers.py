"""Our batch, assembled from our shards by stock `webdataset` and by DALI's tar reader.

They get every advantage: they read in sequence with no shuffle buffer, take whole blocks of confusers, check no
checksum, and copy only the chosen views out of a member. What they cannot avoid is reading a whole identity.
"""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np

from patchmill.ingest.corpus.manifest import ShardEntry
from patchmill.ingest.corpus.reading import Corpus, Indices, Rows
from patchmill.ingest.corpus.sample import VALID, Bytes
from patchmill.pipeline.sampling.sampler import Sampler

MEMBERS = ("pixels.npy", "range.npy", "mask.npy")

Members = Sequence[Bytes]
"""A sample's MEMBERS. One that it lacks is empty."""
Reader = Callable[[Corpus, list[ShardEntry], int], Iterator[Members]]
"""The samples of some shards, over and over, given how many of them a batch takes."""


def read_with_webdataset(corpus: Corpus, shards: list[ShardEntry], _: int) -> Iterator[Members]:
    import webdataset

    tars = [str(corpus.path / shard.tar) for shard in shards]
    for sample in webdataset.WebDataset(tars, shardshuffle=False).repeat():
        yield [np.frombuffer(sample.get(member, b""), np.uint8) for member in MEMBERS]


def read_with_dali(corpus: Corpus, shards: list[ShardEntry], batch_size: int) -> Iterator[Members]:
    from nvidia.dali import Pipeline, fn

    indexed = all(shard.dali_index in corpus.manifest.files for shard in shards)
    pipeline = Pipeline(batch_size=batch_size, num_threads=1, device_id=None)
    with pipeline:
        members = fn.readers.webdataset(
            paths=[str(corpus.path / shard.tar) for shard in shards],
            index_paths=[str(corpus.path / shard.dali_index) for shard in shards] if indexed else None,
            ext=list(MEMBERS),
        )
        pipeline.set_outputs(*members)
    while True:
        outputs = pipeline.run()
        yield from ([np.asarray(output[n]) for output in outputs] for n in range(batch_size))


def assemble(read: Reader, sampler: Sampler, out: Rows) -> Generator[None, None, None]:
    """Each turn fills `out` with a batch of the sampler's shape."""
    corpus, random = sampler.corpus, np.random.default_rng(sampler.seed)

    def samples(among: Indices, a_batch: int) -> Iterator[Members]:
        return read(corpus, [corpus.manifest.shards[n] for n in np.unique(corpus.shard_of[among])], a_batch)

    identities = (members for members in samples(sampler.pool, sampler.identities) if _views(members) >= 2)
    blocks = samples(sampler.blocks, -(-sampler.confusers // int(corpus.views[sampler.blocks].max(initial=1))))
    while True:
        row = 0
        for members in itertools.islice(identities, sampler.identities):
            shuffled = random.permutation(_views(members))
            row = _copy(members, shuffled[np.arange(sampler.views) % len(shuffled)], out, row)
        while row < len(out.pixels):
            members = next(blocks)
            row = _copy(members, np.arange(min(_views(members), len(out.pixels) - row)), out, row)
        yield


def _content(npy: Bytes) -> Bytes:
    """`np.load` would parse the header, which is slow, and copy the rest."""
    return npy[10 + int(npy[8]) + 256 * int(npy[9]) :]


def _views(members: Members) -> int:
    return len(_content(members[1])) // 8


def _copy(members: Members, views: Indices, out: Rows, row: int) -> int:
    """Returns the next free row."""
    rows = slice(row, row + len(views))
    for member, target in zip(members, out, strict=True):
        if target is not None and len(member):
            stored = _content(member).view(target.dtype).reshape(-1, *target.shape[1:])
            stored.take(views, 0, target[rows], "clip")  # the default mode copies twice
        elif target is not None:
            target[rows] = VALID
    return rows.stop

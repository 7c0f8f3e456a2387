"""The corpora that the loader's benchmark makes for itself."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from patchmill.ingest.base.labels import CONFUSER
from patchmill.ingest.build.passes import build
from patchmill.ingest.build.request import Request
from patchmill.ingest.corpus.reading import Corpus, Indices
from patchmill.ingest.sources.source import Block, Labels, Part, Source
from patchmill.pipeline.sampling.sampler import Sampler

USERS_VIEWS, USERS_SHARDS = 64, 70
"""3.6M patches of 56k identities, in 18 GB. The views cost the stock readers time, and the shards cost us."""
NOISE_BATCHES = 3
COPIED_BATCHES = 8
BLOCK_ROWS = 1024


def noise_corpus(
    identities: int, confusers: int, out: Path, batches: int = NOISE_BATCHES, shards: int = USERS_SHARDS
) -> Corpus:
    """A few batches' worth, laid out like the users' corpus. Rendered patches take far longer, and copy alike."""
    codes = np.repeat(np.arange(batches * identities), USERS_VIEWS)
    codes = np.concatenate([codes, np.full(batches * confusers, CONFUSER)])
    noise = np.random.default_rng(0).integers(0, 256, (BLOCK_ROWS, 64, 64), np.uint8)

    def read(start: int) -> Iterator[Block]:
        return (Block(noise[: len(codes) - row]) for row in range(start, len(codes), BLOCK_ROWS))

    request = Request(shard_size=len(codes) * noise[0].nbytes // shards)
    return build([_source("noise", codes, (64, 64), False, read)], out, request)


def recoded(sampler: Sampler, codec: str | None, out: Path) -> Corpus:
    """A few batches' worth of the sampler's corpus, with another codec."""
    corpus, identities = sampler.corpus, sampler.pool[: COPIED_BATCHES * sampler.identities]
    before = np.cumsum(corpus.views[sampler.blocks]) - corpus.views[sampler.blocks]
    blocks = sampler.blocks[before < COPIED_BATCHES * sampler.confusers]
    samples = np.concatenate([identities, blocks])
    codes = np.repeat([*range(len(identities)), *[CONFUSER] * len(blocks)], corpus.views[samples])
    firsts = np.cumsum(corpus.views[samples]) - corpus.views[samples]

    def read(start: int) -> Iterator[Block]:
        for number, skip in zip(samples, np.maximum(start - firsts, 0), strict=True):
            if skip < len(sample := corpus[number]):
                yield Block(sample.patches[skip:], None if sample.mask is None else sample.mask[skip:])

    source = _source("copy", codes, corpus.shape, corpus.channels == 2, read)
    return build([source], out, Request(pixels=corpus.manifest.encoding.pixels, compress=codec))


def _source(
    name: str, codes: Indices, shape: tuple[int, int], masked: bool, read: Callable[[int], Iterator[Block]]
) -> Source:
    labels = Labels(range(int(codes.max()) + 1), codes.astype(np.int32))
    part = Part(file=Path(name), rows=len(codes), labels=labels, shape=shape, masked=masked, read=read, split="train")
    return Source(path=Path(name), format="made for the benchmark", parts=[part], log_polar=True)

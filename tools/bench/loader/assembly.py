"""Batch assembly from a warm page cache on one core: the memory map beside the stock readers of the same shards."""

import itertools
import os
import statistics
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.reading import Rows
from patchmill.pipeline.sampling.sampler import Sampler
from patchmill.tools.bench.loader import peer_readers

PEERS = {"webdataset": peer_readers.read_with_webdataset, "dali_reader": peer_readers.read_with_dali}
ROUND_BATCHES = 4


def measure_assembly(sampler: Sampler, rounds: int) -> dict[str, Any]:
    """Every route draws its rows and copies them, as stored, into the same buffer."""
    corpus = sampler.corpus
    for sample in sampler.samples:  # verified, mapped and cached, as after a run's first epoch
        corpus[sample]
    out = corpus.gather(*sampler.draw(0)[:2])

    def rate(name: str, batches: Generator[None, None, None]) -> float:
        log.info(f"timing batch assembly by {name.replace('_', ' ')}")
        with _one_core(), closing(batches):
            return len(out.pixels) / _seconds_a_batch(batches, rounds)

    ours = rate("memory_map", _gather(sampler, out))
    results: dict[str, Any] = {
        "batch": str(sampler),
        "shards": len(np.unique(corpus.shard_of[sampler.samples])),
        "stored_views_an_identity": float(np.mean(corpus.views[sampler.pool])),
        "memory_map": {"patches_per_second": ours},
    }
    for name, read in PEERS.items():
        try:
            theirs = rate(name, peer_readers.assemble(read, sampler, out))
            results[name] = {"patches_per_second": theirs, "memory_map_is_faster_by": ours / theirs}
        except ImportError as error:
            results[name] = {"not_measured": str(error)}
    return results


def _gather(sampler: Sampler, out: Rows) -> Generator[None, None, None]:
    for step in itertools.count():
        sampler.corpus.gather(*sampler.draw(step)[:2], out)
        yield


def _seconds_a_batch(batches: Iterator[None], rounds: int) -> float:
    """The median round, after one that covers starting up. A route's rounds are consecutive: DALI reads ahead."""
    seconds = []
    for _ in range(rounds + 1):
        began = time.perf_counter()
        for _ in range(ROUND_BATCHES):
            next(batches)
        seconds.append((time.perf_counter() - began) / ROUND_BATCHES)
    return statistics.median(seconds[1:])


@contextmanager
def _one_core() -> Iterator[None]:
    """Confines this thread, and those that it starts."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)

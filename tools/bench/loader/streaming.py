"""Streaming a corpus from a cold disk within a memory budget, beside the disk's own speed on the same files."""

import ctypes
import json
import mmap
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.page_cache import CAN_EVICT, evict_file
from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.reading import Corpus
from patchmill.pipeline.batches import Feed
from patchmill.pipeline.devices import resolve_device
from patchmill.pipeline.sampling.sampler import Sampler
from patchmill.pipeline.stores.budget import shard_bytes
from patchmill.pipeline.stores.choice import open_store, resolve_window
from patchmill.pipeline.stores.shard_reading import ShardReader, new_buffer
from patchmill.pipeline.stores.streamed import StreamedStore

SAMPLING_SECONDS = 0.005


def measure_streaming(
    corpus_path: str | os.PathLike[str],
    *,
    identities: int = 384,
    views: int = 10,
    confusers: int = 2048,
    memory: int | None = None,
    epochs: int = 2,
    device: str = "auto",
    decoder: str = "auto",
) -> dict[str, Any]:
    """`memory` is the budget: by default, a tenth of the shards.

    "decoded" is the whole way to floats on the device. On a CPU those take longer than the disk does, so there
    "gathered" is the part that a GPU's host would do: reading, checksums, drawing and gathering.
    """
    corpus, place = Corpus(corpus_path), resolve_device(device)
    if corpus.remote or not CAN_EVICT:
        raise PatchmillError("this benchmark evicts shards from the page cache, which needs Linux and a local corpus")
    shape = {"identities": identities, "views": views, "confusers": confusers, "seed": 0}
    sampler = Sampler(corpus, identities=identities, views=views, confusers=confusers, seed=0)
    memory, steps = memory or shard_bytes(sampler) // 10, epochs * sampler.steps_per_epoch
    window = resolve_window(sampler, place, "streamed", memory=memory)
    shards = [shard for dealer in sampler.dealers for shard in dealer.stock.shards.tolist()]
    tars = [Path(corpus.location, corpus.manifest.shards[shard].tar) for shard in shards]

    log.info("timing the disk")
    disk_rate = shard_bytes(sampler) / min(_time_reading(corpus, shards, tars, *way) for way in _WAYS_TO_READ)
    needed, patches = steps * _bytes_a_step(sampler), steps * len(sampler.draw(0).labels)
    results: dict[str, Any] = {
        "batch": str(sampler),
        "shard_bytes": shard_bytes(sampler),
        "shards": len(shards),
        "budget_bytes": memory,
        "window": window,
        "steps": steps,
        "disk_bytes_a_second": disk_rate,
        "patches_a_second_that_the_disk_allows": patches * disk_rate / needed,
    }
    for stage in ("gathered", "decoded") if place.type == "cpu" else ("decoded",):
        log.info(f"streaming {steps:,} batches, {stage}")
        _evict(tars)
        job = [corpus.location, shape | {"window": window}, memory, steps, str(place), decoder, stage == "decoded"]
        found = _in_a_fresh_process(job)
        results[stage] = found | {
            "peak_over_budget": found["peak_private_bytes"] / memory,
            "left_in_page_cache_bytes": sum(map(cached_bytes, tars)),
            "bytes_a_second": found["bytes_read"] / found["seconds"],
            "patches_a_second": patches / found["seconds"],
            # By the bytes that these steps need, so that reading a shard twice earns nothing.
            "share_of_disk_speed": needed / found["seconds"] / disk_rate,
        }
    return results


def cached_bytes(path: Path) -> int:
    """How much of a file is in the page cache."""
    data = np.memmap(path, np.uint8, "r")  # Arrow's maps read ahead
    pages = np.zeros(-(-len(data) // mmap.PAGESIZE), np.uint8)
    pointers = ctypes.c_void_p(data.ctypes.data), ctypes.c_size_t(len(data)), ctypes.c_void_p(pages.ctypes.data)
    if ctypes.CDLL(None, use_errno=True).mincore(*pointers):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
    return int((pages & 1).sum()) * mmap.PAGESIZE


def _bytes_a_step(sampler: Sampler) -> float:
    return sum(
        sum(map(sampler.corpus.shard_size, stock.shards.tolist())) / -(-int(stock.counts.sum()) // stock.hand)
        for stock in (dealer.stock for dealer in sampler.dealers)
    )


def _evict(tars: list[Path]) -> None:
    for tar in tars:
        evict_file(tar, dirty_too=True)


_WAYS_TO_READ = (True, 1), (False, 1), (False, 2)
"""Whether through the page cache, and on how many threads. The fastest counts as the disk's speed."""


def _time_reading(corpus: Corpus, shards: list[int], tars: list[Path], cached: bool, threads: int) -> float:
    reader, buffers = (
        ShardReader(corpus, cached),
        [new_buffer(max(map(corpus.shard_size, shards))) for _ in range(threads)],
    )

    def read(thread: int) -> None:
        for shard in shards[thread::threads]:
            reader.read(shard, buffers[thread])
            reader.forget(shard)

    for buffer in buffers:
        buffer.fill(0)
    _evict(tars)
    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(threads)))
    return time.perf_counter() - began


def _in_a_fresh_process(job: list[Any]) -> dict[str, Any]:
    """Or memory that this process has freed, and kept, would hide what streaming takes."""
    done = subprocess.run(
        [sys.executable, "-m", __name__, json.dumps(job)], capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise PatchmillError(f"streaming failed:\n{done.stderr}")
    return dict(json.loads(done.stdout))


def _stream(
    path: str, settings: dict[str, Any], memory: int, steps: int, device: str, decoder: str, decoding: bool
) -> dict[str, Any]:
    place = resolve_device(device)
    torch.ones(1, device=place).mul(2).item()  # starting the device is not streaming's cost
    with _watching_memory() as growth:
        sampler = Sampler(Corpus(path), **settings)
        store = open_store(sampler, place, "streamed", decoder=decoder, memory=memory)
        assert isinstance(store, StreamedStore)
        began = time.perf_counter()
        with closing(store):
            gathered = store.stream(lambda step: store.fetch(*sampler.draw(step)[:2]), range(steps))
            times = [time.perf_counter() for _ in (Feed(sampler, store).stream(0, steps) if decoding else gathered)]
            if place.type == "cuda":
                torch.cuda.synchronize(place)
            seconds, bytes_read = time.perf_counter() - began, store.window.bytes_read
    return {
        "seconds": seconds,
        "first_batch_seconds": times[0] - began,
        "bytes_read": bytes_read,
        "peak_private_bytes": growth(),
    }


@contextmanager
def _watching_memory() -> Iterator[Callable[[], int]]:
    sizes, finished = [_private_bytes()], threading.Event()

    def watch() -> None:
        while not finished.wait(SAMPLING_SECONDS):
            sizes.append(_private_bytes())

    threading.Thread(target=watch, name="patchmill-memory", daemon=True).start()
    try:
        yield lambda: max(sizes) - sizes[0]
    finally:
        finished.set()


def _private_bytes() -> int:
    """The resident size without mapped files. Pinned memory counts as shared."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem")))


if __name__ == "__main__":
    print(json.dumps(_stream(*json.loads(sys.argv[1]))))

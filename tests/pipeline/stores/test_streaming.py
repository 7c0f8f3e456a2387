import ctypes
import gc
import itertools
import mmap
import os
import threading
from collections import Counter
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from corpora import flip_bit
from training import make_corpus

from patchmill.ingest import Corpus, DamagedCorpusError, PatchmillError
from patchmill.pipeline import Batches
from patchmill.pipeline.batches import stream_batches
from patchmill.pipeline.sampling.sampler import Sampler
from patchmill.pipeline.stores.shard_reading import ShardReader, new_buffer
from patchmill.pipeline.stores.streamed import StreamedStore

SHAPE = {"identities": 5, "views": 3, "confusers": 24}
CPU = torch.device("cpu")


def sharded(folder, shard_size=30_000, ingest_with=None, **source):
    source = {"views": (1, 2, 5, 9, 30, 4) * 12, "confusers": 450} | source
    return make_corpus(folder, ingest_with={"shard_size": shard_size, **(ingest_with or {})}, **source)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return sharded(tmp_path_factory.mktemp("streaming"))


@pytest.fixture
def reads(monkeypatch):
    """The shards that have been read, in order."""
    shards, read = [], ShardReader.read
    monkeypatch.setattr(ShardReader, "read", lambda self, shard, into: (shards.append(shard), read(self, shard, into)))
    return shards


def feed_of(corpus, window=3, ahead=0, rows=slice(None), **changes):
    """With no room to spare, unless there is some for reading ahead."""
    sampler = Sampler(corpus, **SHAPE | changes, seed=0).with_window(window)
    store = StreamedStore(sampler, CPU, [dealer.span + ahead for dealer in sampler.dealers])
    return SimpleNamespace(sampler=sampler, store=store, stream=partial(stream_batches, sampler, store, rows=rows))


def assert_same(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.step == theirs.step
        assert torch.equal(ours.patches.cpu(), theirs.patches) and torch.equal(ours.labels.cpu(), theirs.labels)


def mapped(corpus, window=3, **changes):
    return Batches(corpus, **SHAPE | changes, window=window, device="cpu", store="mapped")


def cached_bytes(path):
    """How much of a file is in the page cache."""
    data = np.memmap(path, np.uint8, "r")
    pages = np.zeros(-(-len(data) // mmap.PAGESIZE), np.uint8)
    pointers = ctypes.c_void_p(data.ctypes.data), ctypes.c_size_t(len(data)), ctypes.c_void_p(pages.ctypes.data)
    assert ctypes.CDLL(None).mincore(*pointers) == 0
    return int((pages & 1).sum()) * mmap.PAGESIZE


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("patchmill-")}


@pytest.mark.parametrize(
    "source",
    [
        {},
        {"masked": True, "ingest_with": {"compress": "lz4"}},
        {"masked": True, "ingest_with": {"pixels": "float16"}},
        {"confusers": 0},
        {"shard_size": 10**8},
        {"shard_size": 1, "views": (3,) * 14},
    ],
    ids=["plain", "lz4 and masks", "float16", "no confusers", "one shard", "an identity a shard"],
)
def test_every_store_gives_the_same_batches_for_a_window(tmp_path, device, source):
    corpus = sharded(tmp_path, **source)
    for window in 1, 3, None:
        settings = SHAPE | {"window": window, "steps": 26, "exclude": range(4, 9)}
        wanted = list(Batches(corpus, **settings, device="cpu", store="mapped"))
        for store in "streamed", "resident":
            with Batches(corpus, **settings, device=device, store=store) as found:
                assert_same(found, wanted)


def test_an_epoch_has_every_identity_once_and_confusers_are_fresh_until_all_are_used(corpus):
    whole = Sampler(corpus, **SHAPE, seed=0, exclude=range(10, 25))
    sampler = whole.with_window(3)
    assert sampler.steps_per_epoch == whole.steps_per_epoch and sampler.identity_shards > 9
    draws = [sampler.draw(step) for step in range(2 * sampler.steps_per_epoch)]
    for epoch in draws[: len(draws) // 2], draws[len(draws) // 2 :]:
        assert sorted(np.concatenate([draw.labels[:15:3] for draw in epoch])[: len(whole.pool)]) == whole.pool.tolist()
    confusers = [pair for draw in draws for pair in zip(draw.samples[15:], draw.views[15:], strict=True)]
    assert len(set(confusers[:450])) == 450
    assert {sample for sample, _ in confusers} == set(corpus.confuser_blocks())


@pytest.mark.parametrize("ahead", [0, 2])
def test_a_shard_is_read_once_an_epoch_and_only_through_the_window(corpus, reads, ahead, monkeypatch):
    wanted = list(itertools.islice(mapped(corpus), 36))
    monkeypatch.setattr("patchmill.ingest.corpus.reading.map_file", None)
    feed = feed_of(Corpus(corpus.path), ahead=ahead)
    with closing(feed.store):
        assert_same(feed.stream(0, 36), wanted)
    for dealer in feed.sampler.dealers:
        epochs = -(-36 // -(-dealer.stock.counts.sum() // dealer.stock.hand))
        counts = Counter(shard for shard in reads if shard in dealer.stock.shards)
        assert set(counts) == set(dealer.stock.shards)
        assert counts.total() <= epochs * len(counts) + dealer.span + ahead


def test_the_first_batch_waits_for_its_own_shards_only_and_the_next_epochs_are_read_ahead(corpus, monkeypatch):
    feed, read, allowed, next_in = feed_of(corpus, ahead=2), ShardReader.read, threading.Event(), threading.Event()
    last = feed.sampler.steps_per_epoch - 1
    needed = {shard for dealer in feed.sampler.dealers for shard in dealer.needs(last)}
    opening = set(feed.sampler.dealers[0].needs(last + 1)) - needed

    def gated(self, shard, into):
        if shard not in needed:
            assert allowed.wait(30)
        read(self, shard, into)
        if shard in opening:
            next_in.set()

    monkeypatch.setattr(ShardReader, "read", gated)
    with closing(feed.store):
        assert_same(feed.stream(last, last + 1), [mapped(corpus)[last]])
        allowed.set()
        assert next_in.wait(30)


def test_resuming_at_any_step_is_exact(corpus):
    wanted = list(mapped(corpus, steps=28))
    for start in 1, 7, 11, 12, 23:
        with Batches(corpus, **SHAPE, window=3, start=start, steps=28, device="cpu", store="streamed") as resumed:
            assert_same(resumed, wanted[start:])


def test_threads_may_jump_about_and_leave_streams_half_read(corpus):
    feed, wanted, failures = feed_of(corpus), list(mapped(corpus, steps=40)), []

    def wander(seed):
        try:
            for start in np.random.default_rng(seed).integers(0, 30, 12).tolist():
                with closing(feed.stream(start, None)) as endless:
                    assert_same(itertools.islice(endless, 2), wanted[start : start + 2])
        except Exception as error:
            failures.append(error)

    with closing(feed.store), closing(feed.stream(0, 40)) as paused:
        next(paused)
        threads = [threading.Thread(target=wander, args=[seed], daemon=True) for seed in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(60)
        assert not any(thread.is_alive() for thread in threads) and not failures
        assert_same(paused, wanted[1:])


def test_a_rank_gets_its_rows_and_every_label(corpus):
    feed = feed_of(corpus, rows=slice(10, 20))
    with closing(feed.store):
        for ours, whole in zip(feed.stream(0, 5), mapped(corpus, steps=5), strict=True):
            assert torch.equal(ours.patches, whole.patches[10:20]) and torch.equal(ours.labels, whole.labels)


@pytest.mark.parametrize("damage", ["flipped", "cut", "missing"])
def test_damage_that_comes_after_the_first_epoch_is_found_before_it_is_used(tmp_path, damage):
    corpus, before = sharded(tmp_path), our_threads()
    feed, wanted = feed_of(corpus), list(mapped(Corpus(corpus.path), steps=24))
    with closing(feed.store):
        assert_same(feed.stream(0, 12), wanted[:12])
        victim = corpus.index.to_pylist()[int(wanted[19].labels[0])]
        tar = corpus.path / f"{victim['shard']}.tar"
        if damage == "flipped":
            flip_bit(tar, victim["pixels_offset"] + 5)
        else:
            os.truncate(tar, 8192) if damage == "cut" else tar.unlink()
        steps = []
        with pytest.raises(DamagedCorpusError, match=tar.name):
            for batch in feed.stream(12, 24):
                assert_same([batch], [wanted[batch.step]])
                steps.append(batch.step)
        assert steps and max(steps) < 19
    assert our_threads() <= before


def test_closing_wakes_a_stream_that_waits_for_a_stalled_read(corpus, monkeypatch):
    feed, reading, finish = feed_of(corpus), threading.Event(), threading.Event()
    monkeypatch.setattr(ShardReader, "read", lambda *_: (reading.set(), finish.wait(60)))
    monkeypatch.setattr("patchmill.pipeline.stores.streamed.PARTING_SECONDS", 0.01)
    closer = threading.Thread(target=lambda: (reading.wait(60), feed.store.close()))
    closer.start()
    with pytest.raises(PatchmillError, match="closed before step 0"):
        next(feed.stream(0, None))
    closer.join()
    finish.set()


def test_batches_that_are_never_closed_leave_no_thread(corpus):
    before = our_threads()
    batches = Batches(corpus, **SHAPE, window=2, device="cpu", store="streamed")
    assert batches[3].step == 3
    started = our_threads() - before
    del batches
    gc.collect()
    for thread in started:
        thread.join(30)
    assert started and our_threads() <= before


@pytest.mark.parametrize("way", ["direct", "shared", "no direct reads"])
def test_a_shard_that_has_left_the_window_is_not_in_the_page_cache(tmp_path, way, monkeypatch):
    corpus = sharded(tmp_path)
    tar, buffer = corpus.path / corpus.manifest.shards[0].tar, new_buffer(corpus.shard_size(0))
    content = tar.read_bytes()
    with tar.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes(tar):
        pytest.skip("this file system keeps its files in memory")
    if way == "no direct reads":
        monkeypatch.delattr(os, "O_DIRECT")
    reader = ShardReader(corpus, shared=way == "shared")
    reader.read(0, buffer)
    assert buffer[: len(content)].tobytes() == content
    assert bool(cached_bytes(tar)) == (way == "shared")
    reader.forget(0)
    assert cached_bytes(tar) == 0

import functools
import threading
from contextlib import closing
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from training import make_corpus

from patchmill.ingest import PatchmillError
from patchmill.pipeline import Batches
from patchmill.pipeline.sampling.sampler import Sampler
from patchmill.pipeline.stores import choice as store_choice
from patchmill.pipeline.stores.budget import Footprint, shard_bytes
from patchmill.pipeline.stores.choice import Storage
from patchmill.pipeline.stores.shard_reading import ShardReader
from patchmill.pipeline.stores.streamed import StreamedStore

SHAPE = {"identities": 4, "views": 2, "confusers": 4}
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture(scope="module")
def sampler(tmp_path_factory):
    folder = tmp_path_factory.mktemp("choice")
    corpus = make_corpus(folder, views=(16,) * 400, confusers=640, ingest_with={"shard_size": 50_000})
    return Sampler(corpus, **SHAPE, seed=0)


@pytest.fixture
def free(monkeypatch):
    """The free memory of the host and of a GPU, to be set by the test."""
    sizes = {"cpu": 10**9, "cuda": 10**9}
    monkeypatch.setattr(store_choice, "free_memory", lambda device: sizes[device.type])
    return sizes


def choose_store(sampler, device, store="auto", window="auto", **wishes):
    sampler = sampler if window == "auto" else sampler.with_window(window)
    return Storage(device, store, **wishes).choose(sampler, window_is_open=window == "auto")


def test_auto_streams_only_what_fits_nowhere_or_exceeds_the_budget(sampler, free, logged):
    size = shard_bytes(sampler)
    assert choose_store(sampler, GPU)[:2] == ("resident", None)
    assert choose_store(sampler, CPU)[:2] == choose_store(sampler, CPU, memory=size)[:2] == ("mapped", None)
    assert choose_store(sampler, GPU, memory=size - 1).store == "streamed"
    free["cpu"] = size - 1
    assert choose_store(sampler, GPU).store == "resident"
    free["cuda"] = 1000
    chosen = choose_store(sampler, GPU)
    assert chosen.store == "streamed" and 1 < chosen.window < sampler.identity_shards / 2
    free["cpu"] = size
    assert choose_store(sampler, GPU).store == "mapped"
    assert choose_store(sampler, CPU, reserve=1).store == "streamed"
    assert logged() == ""


def test_a_window_chosen_by_free_memory_gets_a_warning(sampler, free, logged):
    free["cpu"] = shard_bytes(sampler) // 2
    assert f"chose {Storage(CPU).widest_window(sampler)} shards" in logged() and "of free memory" in logged()


def test_the_buffers_fit_the_budget_and_grow_with_it(sampler, free):
    windows = []
    for memory in range(400_000, 3_000_000, 200_000):
        windows.append(Storage(CPU, memory=memory).widest_window(sampler))
        with closing(Storage(CPU, memory=memory).open(sampler.with_window(windows[-1]))) as store:
            buffers = sum(slot.buffer.nbytes for slots in store.window._slots for slot in slots)
        assert memory - 250_000 < buffers < memory
    assert windows == sorted(set(windows))


def test_ranks_on_a_node_share_its_budget(sampler, free):
    alone, four = (choose_store(sampler, GPU, memory="3MB", local_ranks=ranks) for ranks in (1, 4))
    assert (alone.budget, four.budget) == (3_000_000, 750_000)
    assert four.window < alone.window / 5 and "each of 4 ranks" in four.reason


def test_a_recorded_window_is_kept_or_refused_but_never_changed(sampler, free):
    window = Storage(CPU, memory="2MB").widest_window(sampler)
    assert choose_store(sampler, CPU, window=window)[:2] == ("mapped", window)
    assert choose_store(sampler, CPU, window=window, memory="3MB")[:2] == ("streamed", window)
    for recorded, named in (window, window), (None, "all"):
        with pytest.raises(
            PatchmillError, match=f"window of {named} of .* 1.0 MB can be had. Give --memory.*smaller --window"
        ):
            Storage(CPU, memory="1MB").open(sampler.with_window(recorded))
    free["cpu"] = 10**6
    with pytest.raises(PatchmillError, match="the job more, or use --store mapped"):
        choose_store(sampler, CPU, window=window)
    assert choose_store(sampler, CPU, window=None)[:2] == ("mapped", None)


def test_the_smallest_budget_gets_a_window_of_one(sampler, free):
    least = Footprint(sampler, CPU).least(1)
    assert Storage(CPU, memory=least).widest_window(sampler) == 1
    with pytest.raises(PatchmillError, match="smaller --shard-size"):
        Storage(CPU, memory=least - 1).widest_window(sampler)


def test_streaming_with_room_for_everything_changes_no_batch(sampler, free):
    assert choose_store(sampler, CPU, "streamed")[:2] == ("streamed", None)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"memory": "lots"}, "'lots' is not a size"),
        ({"memory": 0}, "budget cannot be 0"),
        ({"window": 0}, "window cannot be 0"),
        ({"window": "wide"}, "window cannot be 'wide'"),
        ({"store": "stream"}, "mapped and streamed"),
    ],
)
def test_mistakes_are_named(sampler, mistake, message):
    with pytest.raises(PatchmillError, match=message):
        Batches(sampler.corpus, **SHAPE, device="cpu", **mistake)


def test_a_remote_corpus_too_large_for_the_cache_is_streamed(sampler, tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHMILL_CACHE", str(tmp_path))
    monkeypatch.setenv("PATCHMILL_CACHE_SIZE", "1MB")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=sampler.corpus.path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket.listen(64)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url, settings = f"http://127.0.0.1:{server.server_port}", SHAPE | {"window": 3, "steps": 8, "device": "cpu"}
        try:
            with Batches(url, **settings) as remote:
                assert isinstance(remote._store, StreamedStore)
                for ours, theirs in zip(remote, Batches(sampler.corpus, **settings), strict=True):
                    assert torch.equal(ours.patches, theirs.patches)
        finally:
            server.shutdown()


def test_an_epoch_in_a_tenth_of_the_memory_reads_each_shard_about_once(sampler, monkeypatch):
    size, shards, read = shard_bytes(sampler), [], ShardReader.read
    monkeypatch.setattr(ShardReader, "read", lambda self, shard, into: (shards.append(shard), read(self, shard, into)))
    with Batches(sampler.corpus, **SHAPE, steps=sampler.steps_per_epoch, device="cpu", memory=size // 10) as batches:
        assert sum(1 for _ in batches) == 100
        assert 0.9 < sum(map(sampler.corpus.shard_size, shards)) / size < 1.2

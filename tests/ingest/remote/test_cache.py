"""The cache keeps to its cap, serves many processes, and survives what happens to them and to it."""

import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from corpora import everything_in, flip_bit
from servers import PATIENCE

from patchmill.ingest import Corpus, PatchmillError
from patchmill.ingest.remote.cache import Cache

READER = "import sys, patchmill.ingest as i; print(sum(int(s.pixels.sum()) for s in i.Corpus(sys.argv[1])))"

# A node with a name of its own, where `flock` has nothing to do with the others.
NODE = """
import fcntl, os, socket
def flock(*_):
    if {errno}:
        raise OSError({errno}, "no locks")
fcntl.flock, socket.gethostname = flock, lambda: str(os.getpid())
"""


@contextmanager
def reader(url, where=""):
    """Another process, which prints the sum of all pixels."""
    with subprocess.Popen([sys.executable, "-c", where + READER, url], stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def cached(corpus):
    paths = [Cache().path(corpus.manifest.files[shard.tar]) for shard in corpus.manifest.shards]
    return {shard: path for shard, path in enumerate(paths) if path.exists()}


def use(corpus, *shards):
    return [corpus[int(np.argmax(corpus.shard_of == shard))] for shard in shards]


@pytest.fixture
def cap(original, monkeypatch):
    """Room for two shards."""
    monkeypatch.setenv("PATCHMILL_CACHE_SIZE", str(cap := 2 * original.shard_size(0) + 1000))
    return cap


def test_the_least_recently_used_goes_though_its_samples_are_kept(url, original, cap, cache):
    corpus = Corpus(url)
    samples = use(corpus, 0, 1, 0, 2)
    assert cached(corpus).keys() == {0, 2}
    assert sum(path.stat().st_size for path in cache.iterdir()) <= cap
    assert samples[1].pixels.tobytes() == use(original, 1)[0].pixels.tobytes()


def test_a_mapped_file_stays_until_it_is_let_go(url, original, tar, cap):
    corpus = Corpus(url)
    held = corpus.folder.map(tar)
    use(corpus, 1, 2, 3)
    assert cached(corpus).keys() == {0, 3}
    assert held.tobytes() == (original.path / tar).read_bytes()
    del held
    use(corpus, 1)
    assert cached(corpus).keys() == {1, 3}


def test_threads_read_a_corpus_larger_than_the_cache(url, original, cap, logged):
    corpus = Corpus(url)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(everything_in, [corpus] * 8)) == {everything_in(original)}
    assert "fetched again and again" in logged()
    use(corpus, *range(len(corpus.manifest.shards)))
    assert sum(Cache().sizes().values()) <= cap


def test_a_thread_that_saw_room_long_ago_does_not_end_the_trimming(url, original, cap, monkeypatch):
    corpus, sizes = Corpus(url), Cache.sizes

    def overtaken(cache):
        monkeypatch.setattr(Cache, "sizes", sizes)
        seen = sizes(cache)
        held = [corpus.folder.map(shard.tar) for shard in corpus.manifest.shards[1:]]
        assert sum(map(len, held)) > cap
        return seen

    monkeypatch.setattr(Cache, "sizes", overtaken)
    use(corpus, 0, 0)
    assert sum(Cache().sizes().values()) <= cap


def test_a_cap_below_a_shard(url, original, monkeypatch):
    monkeypatch.setenv("PATCHMILL_CACHE_SIZE", str(original.shard_size(0) - 1))
    with pytest.raises(PatchmillError, match="raise PATCHMILL_CACHE_SIZE"):
        Corpus(url)[0]


def test_a_cache_that_cannot_be_written(url, cache):
    cache.parent.touch()
    with pytest.raises(PatchmillError, match="set PATCHMILL_CACHE"):
        Corpus(url)


@pytest.mark.parametrize("harm", [lambda path: flip_bit(path, 5000), lambda path: path.write_bytes(b"")])
def test_a_damaged_file_is_fetched_again(server, url, original, tar, harm, logged):
    everything_in(corpus := Corpus(url))
    harm(cached(corpus)[0])
    assert everything_in(corpus) == everything_in(original)
    assert server.count(tar) == 2
    assert "is damaged; fetching it again" in logged()


@pytest.mark.parametrize("where", ["", NODE.format(errno=0), NODE.format(errno=524)], ids=["one", "nolock", "dvs"])
def test_processes_share_one_download(server, url, original, tar, where):
    server.faults[tar] = ["stall"]
    with reader(url, where) as first, reader(url, where) as second, ThreadPoolExecutor() as pool:
        assert server.stalled.wait(PATIENCE)
        ours = pool.submit(everything_in, Corpus(url))
        with pytest.raises(TimeoutError):
            ours.result(0.2)
        server.released.set()
        assert ours.result(PATIENCE) == everything_in(original)
        for process in first, second:
            assert int(process.communicate(timeout=PATIENCE)[0]) == sum(int(s.pixels.sum()) for s in original)
    assert {server.count(shard.tar) for shard in original.manifest.shards} == {1}


def test_nodes_without_shared_locks_evict_nothing_that_another_has_mapped(url, original, tar, cap, cache):
    corpus = Corpus(url)
    held = corpus.folder.map(tar)
    with cached(corpus)[0].open("rb") as mapped, ExitStack() as nodes:
        for node in [nodes.enter_context(reader(url, NODE.format(errno=0))) for _ in range(4)]:
            assert int(node.communicate(timeout=PATIENCE)[0]) == sum(int(s.pixels.sum()) for s in original)
        assert 0 in cached(corpus)
        cached(corpus)[0].unlink()  # as by a node that looked a moment before it was mapped
        assert os.fstat(mapped.fileno()).st_nlink == 1  # with no name left, NFS would answer a read with SIGBUS
    assert held.tobytes() == (original.path / tar).read_bytes()
    del held
    assert not [path for path in cache.iterdir() if path.suffix]


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_forked_child_cannot_let_go_for_its_parent(url, tar, cap):
    corpus = Corpus(url)
    held = corpus.folder.map(tar)
    if (child := os.fork()) == 0:
        del held
        os._exit(0)
    os.waitpid(child, 0)
    use(corpus, 1, 2, 3)
    assert 0 in cached(corpus)


def test_a_file_system_without_hard_links(server, url, original, tar, cap, cache, monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, "as on exFAT")

    monkeypatch.setattr(os, "link", link)
    use(corpus := Corpus(url), 0, 1, 0)
    assert server.count(tar) == 1
    assert everything_in(corpus) == everything_in(original)
    assert sum(path.stat().st_size for path in cache.iterdir()) <= cap


def test_a_waiting_reader_carries_on_when_the_download_is_killed(server, url, original, tar, logged):
    server.faults[tar] = ["stall"]
    with reader(url) as process, ThreadPoolExecutor() as pool:
        assert server.stalled.wait(PATIENCE)
        ours = pool.submit(everything_in, Corpus(url))
        with pytest.raises(TimeoutError):
            ours.result(0.1)
        process.kill()
        assert ours.result(PATIENCE) == everything_in(original)
    assert not logged()


def test_a_killed_download_neither_blocks_nor_leaks(server, url, original, tar, cache):
    server.faults[tar] = ["stall"]
    with reader(url):
        assert server.stalled.wait(PATIENCE)
    assert list(cache.glob("*.partial"))
    use(corpus := Corpus(url), 1)
    assert not list(cache.glob("*.partial"))
    assert everything_in(corpus) == everything_in(original)


def test_a_suspended_download_is_taken_over(server, url, original, tar, monkeypatch, logged):
    server.faults[tar] = ["stall"]
    with reader(url) as process:
        assert server.stalled.wait(PATIENCE)
        process.send_signal(signal.SIGSTOP)
        monkeypatch.setenv("PATCHMILL_TIMEOUT", "0.1")
        assert everything_in(Corpus(url)) == everything_in(original)
        assert "taking it over" in logged()
        server.released.set()
        process.send_signal(signal.SIGCONT)
        assert int(process.communicate(timeout=PATIENCE)[0]) == sum(int(s.pixels.sum()) for s in original)

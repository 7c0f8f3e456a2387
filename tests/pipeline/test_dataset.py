"""`web_dataset` under a real DataLoader."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from corpora import flip_bit
from servers import PATIENCE, Server, running
from torch.utils.data import DataLoader
from training import make_corpus, write_source

from patchmill.ingest import DamagedCorpusError, PatchmillError, ingest
from patchmill.pipeline import Batches, web_dataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Several shards of identities and of confusers, beside a val split."""
    folder = tmp_path_factory.mktemp("dataset")
    write_source(folder / "train.h5", views=(1, 2, 5) * 11, confusers=400)
    write_source(folder / "val.h5", views=(2,) * 3, confusers=0, seed=1)
    return ingest([folder / "train.h5", folder / "val.h5"], folder / "corpus", shard_size=40_000)


def keys(samples):
    return [sample["__key__"] for sample in samples]


def stored_keys(corpus, split="train"):
    return sorted(sample.key for sample in corpus if sample.split == split)


def loader(dataset, workers, context="fork", **options):
    if workers:
        options |= {"multiprocessing_context": context, "timeout": PATIENCE}
    return DataLoader(dataset, batch_size=None, num_workers=workers, **options)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("compress", [None, "lz4"])
def test_samples_are_the_sources_patches_as_batches_has_them(tmp_path, masked, compress):
    patches, confusers, labels = write_source(tmp_path / "train.h5", views=(3,) * 8, confusers=5, masked=masked)
    corpus = ingest(tmp_path / "train.h5", tmp_path / "corpus", compress=compress)
    dataset = web_dataset(corpus.path)
    assert isinstance(dataset, webdataset.DataPipeline)
    found, numbers = map(torch.cat, zip(*loader(dataset.to_tuple("patches", "labels"), 0), strict=True))
    assert (found.dtype, numbers.dtype) == (torch.float32, torch.int64)

    errors = np.abs(found.numpy()[:, None] - np.concatenate([patches, confusers])).max((2, 3, 4))
    rows = errors.argmin(1)
    assert sorted(rows) == list(range(29)) and errors.min(1).max() < 0.006
    assert [None if n == -1 else corpus.label(n) for n in numbers] == [(labels + [None] * 5)[row] for row in rows]

    def contents(patches, labels):
        return sorted((int(label), patch.numpy().tobytes()) for patch, label in zip(patches, labels, strict=True))

    with Batches(corpus, identities=8, views=3, confusers=5, device="cpu") as batches:
        assert contents(found, numbers) == contents(batches[0].patches, batches[0].labels)


def test_the_seed_alone_decides_the_order(corpus):
    plain, first, again, second = (keys(web_dataset(corpus, seed=seed)) for seed in (None, 0, 0, 1))
    assert first == again and len({tuple(order) for order in (plain, first, second)}) == 3
    assert sorted(plain) == sorted(first) == sorted(second) == stored_keys(corpus)
    assert len({next(iter(web_dataset(corpus, seed=seed)))["__url__"] for seed in range(8)}) > 2
    confusing = np.flatnonzero([sample["labels"][0] == -1 for sample in web_dataset(corpus, seed=0)])
    assert len(confusing) > 4 and np.ptp(np.diff(confusing)) <= 1


def test_a_split_with_fewer_samples_than_workers(corpus):
    epochs = loader(web_dataset(corpus, "val", seed=0), 4, persistent_workers=True)
    assert sorted(keys(epochs)) == sorted(keys(epochs)) == stored_keys(corpus, "val")
    with pytest.raises(PatchmillError, match="no split 'tset'; it has train, val"):
        web_dataset(corpus, "tset")


@pytest.mark.parametrize(("ranks", "workers"), [(2, 2), (3, 0), (9, 0), (64, 0)])
def test_ranks_get_even_shares_and_every_sample_once(corpus, monkeypatch, ranks, workers):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    shares = []
    for rank in range(ranks):
        monkeypatch.setenv("RANK", str(rank))
        shares.append(keys(loader(web_dataset(corpus, seed=3), workers)))
    assert sorted(key for share in shares for key in share) == stored_keys(corpus)
    assert np.ptp([len(share) for share in shares]) <= 1


RANK = """
import json, sys, torch
from patchmill.pipeline import web_dataset

corpus, meeting, rank = *sys.argv[1:3], int(sys.argv[3])
dataset = web_dataset(corpus, seed=0)  # before the group exists
torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2 - rank, multiprocessing_context="spawn")
print(json.dumps([sample["__key__"] for sample in loader]))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@pytest.fixture
def server(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    with running(Server(corpus.path.parent)) as server:
        yield server


@pytest.mark.slow
def test_spawned_workers_of_a_process_group_share_a_remote_corpus(corpus, server, tmp_path):
    command = [sys.executable, "-c", RANK, f"{server.url}/corpus", (tmp_path / "meeting").as_uri()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, env=environment) for rank in "01"]
    try:
        first, second = (json.loads(rank.communicate(timeout=3 * PATIENCE)[0]) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert sorted(first + second) == stored_keys(corpus)
    assert all(server.count(shard.tar) == (shard.split == "train") for shard in corpus.manifest.shards)


def test_a_cache_of_one_shard_is_enough(corpus, server, monkeypatch):
    monkeypatch.setenv("PATCHMILL_CACHE_SIZE", str(max(entry.size for entry in corpus.manifest.files.values())))
    for ours, theirs in zip(web_dataset(corpus, seed=0), web_dataset(f"{server.url}/corpus", seed=0), strict=True):
        np.testing.assert_array_equal(ours["patches"], theirs["patches"])
    assert max(server.count(shard.tar) for shard in corpus.manifest.shards) == 1


def damage_found(dataset, workers):
    samples = iter(loader(dataset, workers))
    with pytest.raises(DamagedCorpusError) as caught:
        list(samples)
    list(samples)  # left to the garbage collector, each worker takes five seconds to end
    return str(caught.value)


@pytest.mark.parametrize("compress", [None, "lz4"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_flipped_bit_is_named(tmp_path, compress, workers):
    corpus = make_corpus(tmp_path, ingest_with={"compress": compress})
    sample = corpus.identities()[7]
    tar = corpus.path / corpus.manifest.shards[corpus.shard_of[sample]].tar
    flip_bit(tar, corpus.index["pixels_offset"][sample].as_py() + 9)
    assert f"{tar}: identity {corpus.label(sample)!r} fails" in damage_found(web_dataset(corpus.path), workers)


def test_a_flipped_bit_on_the_server_is_named(corpus, server, tmp_path, monkeypatch):
    monkeypatch.setattr("patchmill.ingest.remote.transfer.FIRST_WAIT_SECONDS", 0.001)
    server.folder, tar = shutil.copytree(corpus.path, tmp_path / "www/corpus").parent, corpus.manifest.shards[0].tar
    flip_bit(server.folder / "corpus" / tar, 5000)
    assert f"{tar} fails its checksum" in damage_found(web_dataset(f"{server.url}/corpus"), 2)


def test_the_manuals_loop_sees_every_patch_each_epoch(corpus, monkeypatch, capsys):
    manual = (Path(__file__).parents[2] / "docs/reference/python.md").read_text()
    monkeypatch.chdir(corpus.path.parent)
    exec(re.search(r"```python\n(from torch.utils.data.*?)```", manual, re.DOTALL)[1], {})
    assert sum(map(int, re.findall(r"\[(\d+), 1, 16, 16\]", capsys.readouterr().out))) == 2 * (88 + 400)


def test_importing_the_package_leaves_webdataset_alone():
    check = "import sys, patchmill.pipeline; sys.exit('webdataset' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0

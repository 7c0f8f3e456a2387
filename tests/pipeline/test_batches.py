import threading

import numpy as np
import pytest
import torch
from training import make_corpus, write_source

from patchmill.ingest import Corpus, DamagedCorpusError, PatchmillError, ingest
from patchmill.pipeline import Batches
from patchmill.pipeline.devices import cgroup_headroom
from patchmill.pipeline.sampling.sampler import Sampler
from patchmill.pipeline.stores import choice as store_choice
from patchmill.pipeline.stores.mapped import MappedStore
from patchmill.pipeline.stores.resident import ResidentStore

SHAPE = {"identities": 7, "views": 3, "confusers": 9}
ENCODINGS = [{}, {"pixels": "float16"}, {"pixels": "float32"}, {"compress": "lz4"}]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
def test_a_batch_holds_the_sources_patches_under_their_labels(tmp_path, device, masked, encoding):
    patches, confusers, labels = write_source(tmp_path / "train.h5", side=13, masked=masked)
    corpus = ingest(tmp_path / "train.h5", tmp_path / "corpus", shard_size=40_000, **encoding)
    everything, names = np.concatenate([patches, confusers]), labels + [None] * len(confusers)
    for batch in Batches(corpus, **SHAPE, steps=3, device=device):
        assert batch.patches.shape == (30, 1 + masked, 13, 13)
        assert (batch.patches.dtype, batch.labels.dtype) == (torch.float32, torch.int64)
        assert batch.patches.device == batch.labels.device == device
        for patch, label in zip(batch.patches.cpu().numpy(), batch.labels.tolist(), strict=True):
            errors = np.abs(everything - patch).max((1, 2, 3))
            assert errors.min() <= np.ptp(patch[0]) / 510 + 1e-6
            assert names[errors.argmin()] == (None if label == -1 else corpus.label(label))


@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
def test_every_store_on_every_device_gives_the_same_batches(tmp_path, device, encoding, monkeypatch):
    monkeypatch.setattr("patchmill.pipeline.stores.resident.CHUNK_BYTES", 5000)
    corpus = make_corpus(tmp_path, views=(2, 5, 9) * 8, masked=True, ingest_with={"shard_size": 50_000, **encoding})
    wanted = list(Batches(corpus, **SHAPE, steps=9, device="cpu", store="mapped"))
    for store in "mapped", "resident":
        with Batches(corpus.path, **SHAPE, steps=9, device=device, store=store) as found:
            for ours, theirs in zip(found, wanted, strict=True):
                assert torch.equal(ours.patches.cpu(), theirs.patches)
                assert torch.equal(ours.labels.cpu(), theirs.labels)

    sampler = Sampler(corpus, **SHAPE, seed=0)
    resident = ResidentStore(corpus, device, sampler.samples)
    resident.wait()
    monkeypatch.delattr(Corpus, "gather")  # once loaded, it no longer needs the shards
    for batch in wanted:
        assert torch.equal(resident.fetch(*sampler.draw(batch.step)[:2]).decode().cpu(), batch.patches)


def test_any_step_can_be_had_directly_whatever_the_shard_size(tmp_path):
    one, many = make_corpus(tmp_path / "a"), make_corpus(tmp_path / "b", ingest_with={"shard_size": 10_000})
    in_order = list(Batches(one, **SHAPE, steps=8, device="cpu"))
    later = Batches(many, **SHAPE, start=6, steps=8, device="cpu")
    assert [batch.step for batch in later] == [6, 7]
    assert torch.equal(next(iter(later)).patches, in_order[6].patches)
    assert torch.equal(later[3].patches, in_order[3].patches)


def test_only_the_training_splits_confusers_are_drawn(tmp_path):
    write_source(tmp_path / "train.h5", confusers=3)
    write_source(tmp_path / "val.h5", confusers=50, seed=1)
    corpus = ingest([tmp_path / "train.h5", tmp_path / "val.h5"], tmp_path / "corpus")
    assert Batches(corpus, **SHAPE, device="cpu").confusers == 3
    assert Batches(corpus, **SHAPE, device="cpu", split="val").confusers == 9


@pytest.mark.parametrize("store", ["mapped", "resident"])
def test_a_flipped_bit_is_found_before_it_is_used(tmp_path, device, store):
    corpus = make_corpus(tmp_path)
    victim = corpus.index.to_pylist()[11]
    with (corpus.path / f"{victim['shard']}.tar").open("r+b") as tar:
        tar.seek(victim["pixels_offset"] + 5)
        byte = tar.read(1)[0]
        tar.seek(-1, 1)
        tar.write(bytes([byte ^ 1]))
    with pytest.raises(DamagedCorpusError, match=f"{victim['shard']}.tar: identity") as caught:
        for batch in Batches(corpus.path, **SHAPE, steps=5, device=device, store=store):
            assert 11 not in batch.labels
    assert repr(corpus.label(11)) in str(caught.value)


def test_the_store_is_chosen_by_free_memory(tmp_path, device, monkeypatch):
    sampler = Sampler(make_corpus(tmp_path), **SHAPE, seed=0)
    size = 140 * (16 * 16 + 8)
    monkeypatch.setattr(store_choice, "free_memory", lambda device: 1000 + size)
    roomy = store_choice.Storage(device, "auto", reserve=1000).open(sampler)
    roomy.close()
    assert isinstance(roomy, ResidentStore if device.type == "cuda" else MappedStore)
    assert isinstance(store_choice.Storage(device, "auto", reserve=1001).open(sampler), MappedStore)
    with pytest.raises(PatchmillError, match="--store mapped"):
        store_choice.Storage(device, "resident", reserve=1001).open(sampler)


def test_leaving_the_loop_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    with Batches(make_corpus(tmp_path), **SHAPE, device="cpu", store="resident") as endless:
        for batch in endless:
            if batch.step == 2:
                break
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "stat"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_jobs_memory_limit_counts_and_its_page_cache_does_not(tmp_path, membership, folder, limit, stat):
    (tmp_path / "cgroup").write_text(f"3:cpu:/job\n{membership}\n")
    for level, value in (folder, "1000"), (f"{folder}/step", "max"):
        (tmp_path / level).mkdir(parents=True)
        (tmp_path / level / limit).write_text(f"{value}\n")
        (tmp_path / level / "memory.stat").write_text(f"{stat} 300\nfile 650\n")
    assert cgroup_headroom(tmp_path / "cgroup", tmp_path) == [700]


def test_ordinary_python_values_are_taken_and_a_mask_is_refused(tmp_path):
    corpus, shape = (
        make_corpus(tmp_path, views=(2,) * 6),
        {"identities": 3, "views": 2, "confusers": 0, "device": "cpu"},
    )
    for exclude in {0, 1, 2}, range(3), iter([2, 1, 0]), torch.arange(3), np.arange(3.0):
        assert set(Batches(corpus, exclude=exclude, **shape)[0].labels.tolist()) == {3, 4, 5}
    for exclude in np.arange(6) < 3, [True, False], torch.ones(6, dtype=torch.bool), ["b0-0"], [0.5]:
        with pytest.raises(PatchmillError, match="exclude takes identities' numbers"):
            Batches(corpus, exclude=exclude, **shape)
    assert len(Batches(corpus, start=2, steps=5, **shape)) == 3 and Batches(corpus, **shape)

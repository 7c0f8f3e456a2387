"""The loader's benchmark compares like with like."""

import sys

import numpy as np
import pytest
from training import make_corpus

from patchmill.pipeline.sampling.sampler import Sampler
from patchmill.tools.bench.loader.assembly import PEERS, measure_assembly
from patchmill.tools.bench.loader.corpora import noise_corpus, recoded
from patchmill.tools.bench.loader.peer_readers import assemble

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="DALI and CPU affinity are for Linux only")


@pytest.fixture(scope="module")
def sampler(tmp_path_factory):
    source = {"views": (1, 2, 5, 9) * 7, "masked": True, "ingest_with": {"shard_size": 50_000}}
    return Sampler(make_corpus(tmp_path_factory.mktemp("peers"), **source), identities=7, views=3, confusers=9, seed=0)


def patches(rows):
    return [b"".join(part.tobytes() for part in row) for row in zip(*rows, strict=True)]


@pytest.mark.parametrize("peer", PEERS)
def test_a_peer_assembles_true_batches(sampler, peer):
    corpus, seen = sampler.corpus, set()
    everything = corpus.locate(np.arange(corpus.views.sum()))
    sample_of = dict(zip(patches(corpus.gather(*everything)), everything[0], strict=True))
    out = corpus.gather(*sampler.draw(0)[:2])
    for _ in zip(range(5), assemble(PEERS[peer], sampler, out), strict=False):
        found = patches(out)
        samples = np.array([sample_of[patch] for patch in found])
        identities = samples[:21].reshape(7, 3)
        assert (identities == identities[:, :1]).all() and len(set(identities[:, 0])) == 7
        assert len(set(found[:21])) == np.minimum(corpus.views[identities[:, 0]], 3).sum()
        assert set(samples[21:]) <= set(sampler.blocks)
        seen |= set(identities[:, 0])
        for array in out:
            array[...] = 0
    assert seen == set(sampler.pool)


def test_a_missing_peer_is_reported_as_not_measured(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "webdataset", None)
    result = measure_assembly(
        Sampler(noise_corpus(2, 0, tmp_path / "c"), identities=2, views=3, confusers=0, seed=0), 1
    )
    assert result["stored_views_an_identity"] == 64
    assert "webdataset" in result["webdataset"]["not_measured"]
    ours, theirs = (result[name]["patches_per_second"] for name in ("memory_map", "dali_reader"))
    assert result["dali_reader"]["memory_map_is_faster_by"] == ours / theirs


def test_the_recoded_corpus_holds_the_same_patches(sampler, tmp_path):
    copy = recoded(sampler, "lz4", tmp_path / "copy")
    assert (copy.manifest.encoding.codec, copy.channels) == ("lz4", 2)
    assert len(copy.identities()) == len(sampler.pool)
    for identity in copy.identities():
        original = sampler.corpus[sampler.pool[copy.label(identity)]]
        np.testing.assert_allclose(copy[identity].patches, original.patches, atol=1e-5)
        np.testing.assert_array_equal(copy[identity].mask, original.mask)

"""DALI's tar reader and stock webdataset read our shards: plain and compressed, with and without masks."""

import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import lz4.block
import numpy as np
import pytest
import webdataset
from corpora import files_of, floats, save_npz

from patchmill.ingest import Corpus, ingest
from patchmill.ingest.corpus.index import write_file
from patchmill.ingest.corpus.runs import prune
from patchmill.ingest.corpus.verify import rebuild_indexes, verify

MEMBERS = ["json", "range.npy", "pixels.npy", "sizes.npy", "pixels.lz4", "mask.npy"]


@pytest.fixture(scope="module", params=[None, "lz4"])
def corpus(request, tmp_path_factory):
    folder, masks = tmp_path_factory.mktemp("shards"), np.ones((30, 16, 16), bool)
    masks[::9, :3] = False
    source = save_npz(folder / "a.npz", floats(30, 16, 16), np.arange(30) // 3 - 1, masks=masks)
    corpus = ingest(source, folder / "corpus", compress=request.param, shard_size=40_000)
    assert len(corpus.manifest.shards) > 2
    assert {sample.mask is None for sample in corpus} == {True, False}
    return corpus


def paths(corpus, suffix):
    return [f"{corpus.path / shard.name}.{suffix}" for shard in corpus.manifest.shards]


def assert_holds(members, sample):
    arrays = {name: np.load(io.BytesIO(data)) for name, data in members.items() if name.endswith(".npy") and data}
    if "sizes.npy" in arrays:
        blocks = io.BytesIO(members["pixels.lz4"])
        pixels = b"".join(lz4.block.decompress(blocks.read(size), 256) for size in arrays["sizes.npy"])
    else:
        pixels = arrays["pixels.npy"].tobytes()
    assert (json.loads(members["json"])["identity"], pixels) == (sample.label, sample.pixels.tobytes())
    np.testing.assert_array_equal(arrays["range.npy"], sample.range)
    np.testing.assert_array_equal(arrays.get("mask.npy"), sample.mask)


def test_webdataset(corpus):
    for members, sample in zip(webdataset.WebDataset(paths(corpus, "tar"), shardshuffle=False), corpus, strict=True):
        assert_holds(members, sample)


def test_dali_with_our_index_files(corpus):
    dali = pytest.importorskip("nvidia.dali")

    @dali.pipeline_def(batch_size=len(corpus), num_threads=1, device_id=None)
    def read():
        files = {"paths": paths(corpus, "tar"), "index_paths": paths(corpus, "idx")}
        return tuple(dali.fn.readers.webdataset(**files, ext=MEMBERS, missing_component_behavior="empty", name="tars"))

    pipeline = read()
    pipeline.build()
    assert pipeline.epoch_size("tars") == len(corpus)
    outputs = dict(zip(MEMBERS, pipeline.run(), strict=True))
    for number, sample in enumerate(corpus):
        assert_holds({name: batch.at(number).tobytes() for name, batch in outputs.items()}, sample)


def test_the_index_files_are_those_of_wds2idx(corpus, tmp_path):
    wds2idx = pytest.importorskip("wds2idx")
    for tar, index in zip(paths(corpus, "tar"), paths(corpus, "idx"), strict=True):
        with wds2idx.IndexCreator(tar, tmp_path / "theirs", verbose=False) as creator:
            creator.create_index()
        assert Path(index).read_bytes() == (tmp_path / "theirs").read_bytes()


def test_a_wrong_index_file_is_found_and_made_again(corpus, tmp_path):
    copy, name = shutil.copytree(corpus.path, tmp_path / "corpus"), corpus.manifest.shards[0].dali_index
    files = corpus.manifest.files | write_file(copy / name, b"v1.2 0\n")
    (copy / "manifest.json").write_bytes(replace(corpus.manifest, files=files).to_bytes())
    assert Corpus(copy).fingerprint == corpus.fingerprint
    assert [(damage.file, damage.what.split()[0]) for damage in verify(copy)] == [(name, "disagrees")]
    rebuild_indexes(copy)
    assert files_of(copy) == files_of(corpus.path)


def test_pruning_spares_an_index_file_that_the_user_made(tmp_path):
    copy = shutil.copytree(Path(__file__).parents[2] / "data" / "corpus-v1", tmp_path / "corpus")
    (index := Path(paths(Corpus(copy), "idx")[0])).write_text("v1.2 0\n")
    assert (prune(copy), verify(copy), index.exists()) == (0, [], True)

"""Files that change under an open corpus."""

import os
import shutil

import pytest
from corpora import everything_in, flip_bit, floats, save_npz

from patchmill.ingest import DamagedCorpusError, ingest


@pytest.fixture
def corpus(tmp_path):
    return ingest(save_npz(tmp_path / "a.npz", floats(40, 16, 16)), tmp_path / "corpus")


@pytest.mark.parametrize("read", [everything_in, lambda corpus: corpus[0]])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tar, at: flip_bit(tar, at), "fails its checksum"),
        (lambda tar, at: os.truncate(tar, 0), "should have"),
        (lambda tar, at: tar.unlink(), "is missing"),
    ],
)
def test_a_shard_that_changes_after_its_first_use_is_never_read(corpus, read, change, words):
    everything_in(corpus)
    change(corpus.path / "train-g000-00000.tar", corpus.index["pixels_offset"][0].as_py())
    with pytest.raises(DamagedCorpusError, match=rf"train-g000-00000\.tar.* {words}"):
        read(corpus)


def test_a_shard_may_be_restored_and_its_indexes_cut(corpus, tmp_path):
    before, digests = everything_in(corpus), corpus.patch_index["digest"].to_pylist()
    shutil.copy(tar := corpus.path / "train-g000-00000.tar", tmp_path / "spare").replace(tar)
    for index in corpus.path.glob("*.arrow"):
        os.truncate(index, 0)
    assert (everything_in(corpus), corpus.patch_index["digest"].to_pylist()) == (before, digests)

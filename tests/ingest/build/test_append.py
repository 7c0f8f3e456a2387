import numpy as np
import pytest
from corpora import assert_faithful, files_of, flip_bit, floats, save_npz, views_by_label
from numpy.testing import assert_array_equal

from patchmill.ingest import Corpus, DamagedCorpusError, PatchmillError, ingest
from patchmill.ingest.corpus.runs import prune


@pytest.fixture
def first(tmp_path):
    return save_npz(tmp_path / "first.npz", floats(8, 8, 8), confusers=floats(3, 8, 8, seed=1))


@pytest.fixture
def second(tmp_path):
    return save_npz(tmp_path / "second.npz", floats(5, 8, 8, seed=2), [1, 9, 1, 9, -1])


@pytest.fixture
def old(tmp_path, first):
    return ingest(first, tmp_path / "corpus", shard_size=10_000)


@pytest.mark.parametrize("flags", [{}, {"compress": "lz4", "pixels": "float16"}])
def test_an_append_gives_the_identities_of_one_ingest_of_both(tmp_path, first, second, flags):
    ingest(first, tmp_path / "corpus", shard_size=10_000, **flags)
    grown, both = ingest(second, tmp_path / "corpus", append=True), ingest([first, second], tmp_path / "both", **flags)
    assert views_by_label(grown) == {0: 2, 1: 4, 2: 2, 3: 2, 9: 2}
    assert grown.splits == both.splits
    grown_views, both_views = ({s.label: (s.patches.tolist(), s.origins) for s in c if s.label} for c in (grown, both))
    assert grown_views == both_views
    assert len({sample.key for sample in grown}) == len(grown)
    assert_faithful(grown, first, second)


def test_the_old_corpus_stays_valid_until_it_is_pruned(old, first, second):
    before, patches = files_of(old.path), [sample.patches for sample in old]
    del before["manifest.json"]
    grown = ingest(second, old.path, append=True)
    assert before.items() <= files_of(old.path).items()
    assert grown.manifest.ancestors == [old.fingerprint] != [grown.fingerprint]
    for sample, expected in zip(Corpus(old.path, manifest=old.manifest), patches, strict=True):
        assert_array_equal(sample.patches, expected)

    replaced = before.keys() - grown.manifest.files.keys()
    assert len(replaced) == 4, "only the shard of the identity that gained views, and its indexes"
    assert prune(old.path) == sum(len(before[name]) for name in replaced)
    assert prune(old.path) == 0
    assert set(files_of(old.path)) == {"manifest.json", *grown.manifest.files}
    assert_faithful(Corpus(old.path), first, second)
    with pytest.raises(DamagedCorpusError, match="is missing"):
        Corpus(old.path, manifest=old.manifest)


def test_masks_may_arrive_later(tmp_path, old, first):
    masked = save_npz(tmp_path / "masked.npz", floats(1, 8, 8, seed=3), [1], masks=np.zeros((1, 8, 8), bool))
    grown = ingest(masked, old.path, append=True)
    assert grown.channels == 2
    assert [sample.mask[:, 0, 0].tolist() for sample in grown if sample.mask is not None] == [[255, 255, 0]]
    assert_faithful(grown, first, masked)


def test_a_label_in_another_split_is_another_identity(old, second):
    grown = ingest(second, old.path, append=True, split="val")
    assert (views_by_label(grown, "train")[1], views_by_label(grown, "val")[1]) == (2, 2)


def test_a_source_is_never_appended_twice(tmp_path, old, first):
    with pytest.raises(PatchmillError, match=r"of first\.npz, which the corpus already holds"):
        ingest(first.rename(tmp_path / "renamed.npz"), old.path, append=True)


@pytest.mark.parametrize("flags", [{"pixels": "float16"}, {"compress": "lz4"}, {"size": 16}])
def test_an_append_cannot_change_the_encoding(old, second, flags):
    before = files_of(old.path)
    with pytest.raises(PatchmillError, match="an append cannot change it"):
        ingest(second, old.path, append=True, **flags)
    assert files_of(old.path) == before


def test_damage_is_never_carried_into_a_new_shard(old, second):
    (row,) = [row for row in old.index.to_pylist() if row["label"] == "1"]
    flip_bit(old.path / f"{row['shard']}.tar", row["pixels_offset"])
    with pytest.raises(DamagedCorpusError, match="identity 1 fails its checksum"):
        ingest(second, old.path, append=True)
    assert Corpus(old.path).fingerprint == old.fingerprint

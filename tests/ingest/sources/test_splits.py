"""Nothing that was held back is trained on by accident."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from array_files import write_hdf5
from corpora import floats, save_npz, views_by_label

from patchmill.ingest import PatchmillError, ingest

PATCHES = floats(4, 8, 8)


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("train.npz", "train"),
        ("Validation.npz", "val"),
        ("val-00012.npz", "val"),
        ("test.npz", "test"),
        ("validation-00000-of-00001-8a1b2c3d4e5f6071.npz", "val"),
        ("captures.npz", "train"),
        ("interval_latest.npz", "train"),
        ("val/train.npz", "train"),
    ],
)
def test_a_plain_name_gives_the_split(tmp_path, name, split):
    assert list(ingest(save_npz(tmp_path / name, PATCHES), tmp_path / "corpus").splits) == [split]


@pytest.mark.parametrize(
    "name",
    ["blob_val.npz", "blobTestSet2.npz", "eval.npz", "holdout.npz", "train_val.npz", "train.val.npz", "val/a.npz"],
)
def test_a_doubtful_name_needs_the_flag(tmp_path, name):
    source = save_npz(tmp_path / name, PATCHES)
    with pytest.raises(PatchmillError, match=r"should not be trained on.*--split"):
        ingest(source, tmp_path / "corpus")
    assert not (tmp_path / "corpus").exists()
    assert list(ingest(source, tmp_path / "corpus", split="val").splits) == ["val"]


def test_a_doubtful_file_in_a_folder_is_not_advised_to_take_the_others_with_it(tmp_path):
    save_npz(tmp_path / "set/blob_val.npz", PATCHES)
    with pytest.raises(PatchmillError, match=r"Rename it.*separate sources"):
        ingest(tmp_path / "set", tmp_path / "corpus")


def grouped(path, *groups):
    arrays = {"patches": PATCHES, "labels": [0, 0, 1, 1]}
    return write_hdf5(path, **{f"{group}/{key}": array for group in groups for key, array in arrays.items()})


@pytest.mark.parametrize("group", ["blob_val", "val_set", "data/Validation"])
def test_a_group_named_after_val_goes_there(tmp_path, group):
    corpus = ingest(grouped(tmp_path / "a.h5", "train", group), tmp_path / "corpus")
    assert {split: counts["patches"] for split, counts in corpus.splits.items()} == {"train": 4, "val": 4}


@pytest.mark.parametrize("group", ["eval", "blobVal", "my_val_set", "val2", "train_val", "holdout/day1"])
def test_a_doubtful_group_needs_the_flag(tmp_path, group):
    with pytest.raises(PatchmillError, match="should not be trained on"):
        ingest(grouped(tmp_path / "a.h5", group), tmp_path / "corpus")
    source = grouped(tmp_path / "b.h5", "day0", group)
    with pytest.raises(PatchmillError, match="should not be trained on"):
        ingest(source, tmp_path / "corpus", patches_key="/")
    assert list(ingest(source, tmp_path / "corpus", patches_key=group, split="val").splits) == ["val"]


@pytest.fixture
def table(tmp_path):
    columns = {"patch": PATCHES.tolist(), "label": [0, 1, 2, 3], "split": ["Training", "val_set", "eval", "valid"]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    return tmp_path / "a.parquet"


def test_a_declared_split_of_another_name_stays_out_of_train(tmp_path, table, caplog):
    corpus = ingest(table, tmp_path / "corpus")
    labels = {split: list(views_by_label(corpus, split)) for split in corpus.splits}
    assert labels == {"train": [0], "val_set": [1], "eval": [2], "val": [3]}
    assert "'eval' is kept under that name" in caplog.text


def test_forcing_declared_splits_into_train_is_said_aloud(tmp_path, table, caplog):
    assert list(ingest(table, tmp_path / "corpus", split="train").splits) == ["train"]
    assert "declares the split eval, val, val_set, but --split puts it into train" in caplog.text


def test_sources_get_their_own_splits_and_confusers_keep_them(tmp_path):
    patches = {"a": (PATCHES, PATCHES[:1]), "b": (1 - PATCHES, 1 - PATCHES[:2])}
    sources = [save_npz(tmp_path / f"{name}.npz", views, confusers=rest) for name, (views, rest) in patches.items()]
    corpus = ingest(sources, tmp_path / "corpus", split={"b.npz": "validation"})
    assert corpus.splits == {
        "train": {"patches": 4, "identities": 2, "confusers": 1},
        "val": {"patches": 4, "identities": 2, "confusers": 2},
    }
    assert np.sum(corpus.views[corpus.confuser_blocks("train")]) == 1


@pytest.mark.parametrize(("split", "message"), [("../x", "cannot name a split"), ({"b.npz": "val"}, "not one of")])
def test_wrong_splits_are_refused(tmp_path, split, message):
    with pytest.raises(PatchmillError, match=message):
        ingest(save_npz(tmp_path / "a.npz", PATCHES), tmp_path / "corpus", split=split)

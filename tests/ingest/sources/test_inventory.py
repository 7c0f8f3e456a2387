"""Folders that say something of their own: columns in their names, and lists of their files."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from array_files import CASES, patches, read
from pyarrow import feather

from patchmill.ingest import PatchmillError, ingest

PATCHES = patches(4, 8, 8)


def table(**columns):
    return pa.table({"patch": PATCHES.tolist(), **columns})


@pytest.mark.parametrize("form", ["parquet", "ipc"])
@pytest.mark.parametrize(
    ("columns", "by", "labels"),
    [
        ({"board": ["007", "7", "a/é b", "7"], "blob_id": [1] * 4}, ["board"], [("007", 1), (7, 1), ("a/é b", 1)]),
        ({"label": [3, 3, -1, 4], "partition": [0, 1, 0, 1]}, ["partition", "label"], [3, 4, None]),
    ],
)
def test_partitions_are_columns(tmp_path, form, columns, by, labels):
    ds.write_dataset(table(**columns), tmp_path, format=form, partitioning=by, partitioning_flavor="hive")
    rows = read(tmp_path)
    assert set(rows.labels) == set(labels)
    assert not any(part.split for part in rows.source.parts)
    assert [label for part in rows.source.parts for label in read(part.file).labels] == rows.labels


def test_a_null_partition_is_an_empty_label(tmp_path):
    pq.write_to_dataset(table(label=[1, 1, None, 2]), tmp_path, ["label"])
    assert len(read(tmp_path).bad) == 1


def test_partitions_of_arrays_and_of_splits(tmp_path):
    for folder in ("split=train/board=a", "split=train/board=b", "split=val/board=c"):
        (tmp_path / "set" / folder).mkdir(parents=True)
        np.savez(tmp_path / "set" / folder / "0.npz", patches=patches(4, 8, 8, seed=ord(folder[-1])), blob=[1, 1, 2, 2])
    splits = ingest(tmp_path / "set", tmp_path / "corpus").splits
    assert {split: counts["identities"] for split, counts in splits.items()} == {"train": 4, "val": 2}


@pytest.fixture
def saved(tmp_path):
    """As Hugging Face's `save_to_disk` leaves it, after a `map` and with a split of an earlier version."""
    for label, name in enumerate(["train/data-0.arrow", "train/cache-8a67.arrow", "old/data-0.arrow"]):
        (folder := (tmp_path / name).parent).mkdir(exist_ok=True)
        feather.write_feather(table(label=[label] * 4), tmp_path / name)
        (folder / "dataset_info.json").write_text("{}")
        (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data-0.arrow"}]}))
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train"]}')
    return tmp_path


def test_hugging_faces_lists_are_believed(saved):
    for _ in range(2):
        rows = read(saved)
        assert rows.labels == [0] * 4
        assert "old/data-0.arrow, train/cache-8a67.arrow: not in the folder's own list" in rows.source.left_out[0]
        (saved / "train/state.json").unlink(missing_ok=True)


@pytest.mark.parametrize(("name", "message"), [("gone.arrow", "gone.arrow is missing"), ("/a.arrow", "outside it")])
def test_a_listed_file_must_be_there(saved, name, message):
    (saved / "train/state.json").write_text(json.dumps({"_data_files": [{"filename": name}]}))
    with pytest.raises(PatchmillError, match=message):
        read(saved)


@pytest.mark.parametrize("lister", ["parquet", "delta"])
def test_parquet_files_of_an_earlier_version_are_left_out(tmp_path, lister):
    written = []
    pq.write_table(table(label=[1] * 4), tmp_path / "old.parquet")
    pq.write_table(table(label=[2] * 4), tmp_path / "new.parquet", metadata_collector=written)
    if lister == "parquet":
        written[0].set_file_path("new.parquet")
        pq.write_metadata(table(label=[2] * 4).schema, tmp_path / "_metadata", written)
    else:
        (tmp_path / "_delta_log").mkdir()
        for n, (verb, name) in enumerate([("add", "old"), ("remove", "old"), ("add", "new")]):
            (tmp_path / f"_delta_log/{n:020}.json").write_text(json.dumps({verb: {"path": f"{name}.parquet"}}))
    rows = read(tmp_path)
    assert (rows.labels, rows.source.bad_files) == ([2] * 4, [])


def test_every_file_that_is_passed_over_is_named(tmp_path):
    old = shutil.copy(CASES / "matlab/v5.mat", tmp_path)
    for path in (old, tmp_path):
        with pytest.raises(PatchmillError, match=r"v5\.mat.*-v7\.3"):
            read(path)
    shutil.copy(CASES / "matlab/v73.mat", tmp_path)
    (tmp_path / "a.tfrecord").write_bytes(bytes(20))
    (tmp_path / "b.csv").write_text("1,2,3\n")
    rows = read(tmp_path)
    assert [line.partition(":")[0] for line in rows.source.left_out] == ["a.tfrecord", "b.csv", "v5.mat"]

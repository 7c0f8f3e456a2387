import csv
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import assert_faithful, files_of, floats, save_npz

from patchmill.ingest import PatchmillError, ingest
from patchmill.ingest.build import publishing
from patchmill.ingest.corpus.source_order import source_order
from patchmill.train.export.descriptor_files import labels_csv


@pytest.fixture
def source(tmp_path):
    return save_npz(tmp_path / "a.npz", floats(8, 8, 8))


@pytest.mark.parametrize(
    "given",
    [
        {"shard_size": "10kB", "size": "4x4", "radii": "0,96", "labels_key": None, "val_boards": None},
        {"shard_size": np.int64(10_000), "size": np.int64(4), "radii": np.array([0, 96]), "workers": np.int8(1)},
        {"shard_size": 1e4, "size": np.array([4, 4]), "radii": [0, 96], "skip_bad": np.False_},
    ],
)
def test_texts_and_numpy_values_give_the_same_corpus(tmp_path, source, given):
    plain = ingest(source, tmp_path / "plain", shard_size=10_000, size=4, radii=(0.0, 96.0))
    assert files_of(ingest(source, tmp_path / "given", **given).path) == files_of(plain.path)


@pytest.mark.parametrize(
    ("name", "value"), [("shard_size", "big"), ("size", 4.5), ("size", (1, 2, 3)), ("radii", 96), ("split", ["val"])]
)
def test_a_value_that_makes_no_sense_is_named(tmp_path, source, name, value):
    with pytest.raises(PatchmillError, match=f"^{name} cannot be"):
        ingest(source, tmp_path / "corpus", **{name: value})


def test_a_corpus_may_have_a_name_that_is_not_utf_8(tmp_path, source):
    assert_faithful(ingest(source, tmp_path / os.fsdecode(b"caf\xe9")), source)


@pytest.mark.parametrize("damage", [b"", b"[]", b"\xff", b'{"job": 1}'])
@pytest.mark.parametrize("append", [False, True])
def test_damaged_notes_of_an_unfinished_ingest_do_no_harm(tmp_path, source, monkeypatch, damage, append):
    for name in ("cut", "whole") if append else ():
        ingest(save_npz(tmp_path / "old.npz", floats(4, 8, 8, seed=1)), tmp_path / name)
    for notes in "job.json", "*.done":
        with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
            patched.setattr(publishing, "write_atomically", lambda *_: 1 / 0)
            ingest(source, tmp_path / "cut", append=append)
        next((tmp_path / "cut/.ingest").glob(notes)).write_bytes(damage)
    cut, whole = (ingest(source, tmp_path / name, append=append) for name in ("cut", "whole"))
    assert files_of(cut.path) == files_of(whole.path)


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1+1", "@SUM(1)", " =1", "'a"])
def test_names_and_labels_stay_text_in_a_spreadsheet(tmp_path, name):
    corpus = ingest(save_npz(tmp_path / f"{name}.npz", floats(2, 8, 8), ["=2+2"] * 2), tmp_path / "corpus")
    line = next(csv.DictReader(labels_csv(corpus, source_order(corpus)).decode().splitlines()))
    assert line == {"label": '"=2+2"', "split": "train", "file": f"'{name}.npz", "key": "patches", "row": "0"}


@pytest.mark.parametrize("suffix", ["npz", "parquet"])
def test_a_confuser_follows_the_board_in_its_label(tmp_path, suffix):
    columns = {"board": [*"aaabbbbc"], "blob": [1, 1, -1, 1, 1, -1, -1, -1]}
    np.savez(tmp_path / "a.npz", patches=floats(8, 8, 8), **columns)
    pq.write_table(pa.table({"patch": floats(8, 8, 8).tolist(), **columns}), tmp_path / "a.parquet")
    corpus = ingest(tmp_path / f"a.{suffix}", tmp_path / "c", labels_key="board,blob", val_boards="b", test_boards="c")
    assert {split: counts["confusers"] for split, counts in corpus.splits.items()} == {"train": 1, "val": 2, "test": 1}

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from looking import corpus_of, noise, patchmill, source

TOTALS = ("patches", "identities", "confusers", "splits")


def totals(path, *flags):
    report = patchmill("inspect", path, "--json", *flags).json
    return [report[name] for name in TOTALS]


@pytest.fixture
def unknown_keys(tmp_path):
    np.savez(tmp_path / "odd.npz", foo=noise(6), bar=noise(2), who=np.arange(6) // 2, when=np.arange(6))
    return tmp_path / "odd.npz"


def test_a_folder_has_the_counts_of_the_corpus_made_from_it(tmp_path):
    source(tmp_path / "data/train.npz", noise(5), [1, 1, 2, 2, 2], confusers=noise(3, seed=1))
    source(tmp_path / "data/val.npz", noise(4, seed=2), [2, 2, 7, 7])
    splits = {
        "train": {"patches": 5, "identities": 2, "confusers": 3},
        "val": {"patches": 4, "identities": 2, "confusers": 0},
    }
    assert totals(tmp_path / "data") == totals(corpus_of(tmp_path / "data")) == [9, 4, 3, splits]
    text = patchmill("inspect", tmp_path / "data").out
    assert "patches  5 × 8 × 8 uint8" in text
    assert "val.npz, patches: 4 rows to val" in text
    assert "identities in both train and val: 2" in text


def test_splits_declared_row_by_row(tmp_path):
    rows = {"patch": (noise(5) / 255).tolist(), "label": [1, 1, 2, 2, 2], "split": ["train"] * 2 + ["validation"] * 3}
    pq.write_table(pa.table(rows), tmp_path / "all.parquet")
    assert totals(tmp_path / "all.parquet")[3] == {
        "train": {"patches": 2, "identities": 1, "confusers": 0},
        "val": {"patches": 3, "identities": 1, "confusers": 0},
    }


def test_rows_without_a_label_are_neither_patches_nor_confusers(tmp_path):
    assert totals(source(tmp_path / "a.npz", noise(3), ["x", "", "x"], confusers=noise(2)))[:3] == [2, 1, 2]
    np.save(tmp_path / "bare.npy", noise(3))
    report = patchmill("inspect", tmp_path / "bare.npy", "--json").json
    assert (report["patches"], report["unlabelled"]) == (0, 3)


def test_a_doubtful_name_needs_a_split(tmp_path):
    path = source(tmp_path / "blobs_holdout.npz", noise(2), [1, 1])
    status, text, _ = patchmill("inspect", path)
    assert (status, "2 rows for which --split is needed" in text) == (0, True)
    assert totals(path) == [2, 1, 0, {}]


def test_unknown_keys_lead_flag_by_flag_to_a_reading(unknown_keys):
    status, text, _ = patchmill("inspect", unknown_keys)
    assert status == 0
    assert text.index("foo  6 × 8 × 8 uint8") < text.index("several arrays could be the patches")
    assert totals(unknown_keys) == [0, 0, 0, {}]

    status, text, _ = patchmill("inspect", unknown_keys, "--patches-key", "foo")
    assert (status, "Choose with --labels-key" in text) == (0, True)
    assert "left out bar" in patchmill("inspect", unknown_keys, "--patches-key=foo", "--labels-key=who").out
    assert totals(unknown_keys, "--patches-key=foo", "--labels-key=who", "--confusers-key=bar")[:3] == [6, 3, 2]


@pytest.mark.parametrize("flags", [["--patches-key=nope"], ["--patches-key=foo", "--labels-key=nope"]])
def test_a_wrong_flag_is_an_error_below_the_tree(unknown_keys, flags):
    status, text, err = patchmill("inspect", unknown_keys, *flags)
    assert (status, "foo  6 × 8 × 8 uint8" in text, "nope" in err) == (2, True, True)


@pytest.mark.parametrize("kept", [0, 1, 300])
def test_a_damaged_file_is_an_error_alone_and_is_listed_in_a_folder(tmp_path, kept):
    path = source(tmp_path / "cut.npz", noise(4), [1, 1, 2, 2])
    path.write_bytes(path.read_bytes()[:kept])
    for given in path, tmp_path:
        status, _, err = patchmill("inspect", given)
        assert (status, "cut.npz" in err) == (2, True)

    source(tmp_path / "whole.npz", noise(2), [1, 1])
    report = patchmill("inspect", tmp_path, "--json").json
    assert (report["patches"], [bad["file"] for bad in report["bad_files"]]) == (2, [str(path)])
    assert "--skip-bad" in patchmill("inspect", tmp_path).out


@pytest.mark.parametrize("name", ["plain", "damaged", "is empty", "--axes"])
@pytest.mark.parametrize("flags", [[], ["--axes=nhw"]])
def test_the_exit_status_does_not_depend_on_names(tmp_path, name, flags):
    np.savez(tmp_path / "a.npz", **{name: noise(6), "other": noise(6, seed=1)})
    for given in tmp_path / "a.npz", tmp_path:
        status, text, _ = patchmill("inspect", given, *flags)
        assert (status, "several arrays could be the patches" in text) == (0, True)

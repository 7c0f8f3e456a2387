"""The same rows give the same corpus, whichever format holds them."""

import csv
import random
import unicodedata
from collections import defaultdict

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
from array_files import write_hdf5
from image_sources import noise, save
from looking import patchmill

from patchmill.ingest import Corpus, PatchmillError, ingest

ROWS = 12
PIXELS = noise(ROWS, 16, 16)


def as_npz(folder, columns):
    np.savez(folder / "a.npz", patches=PIXELS, **columns)
    return folder / "a.npz"


def as_hdf5(folder, columns):
    typed = {key: np.array(c, h5py.string_dtype() if isinstance(c[0], str) else None) for key, c in columns.items()}
    return write_hdf5(folder / "a.h5", patches=PIXELS, **typed)


def as_npy(folder, columns):
    arrays = {"patches": PIXELS} | {key: np.array(cells) for key, cells in columns.items()}
    kinds = [(key, array.dtype, array.shape[1:]) for key, array in arrays.items()]
    np.save(folder / "a.npy", np.array(list(zip(*arrays.values(), strict=True)), kinds))
    return folder / "a.npy"


def as_parquet(folder, columns):
    tensor = pa.FixedShapeTensorArray.from_numpy_ndarray(PIXELS)
    pq.write_table(pa.table({"patches": tensor, **columns}), folder / "a.parquet")
    return folder / "a.parquet"


def as_tar(folder, columns):
    with webdataset.TarWriter(str(folder / "a.tar")) as tar:
        for row, patch in enumerate(PIXELS):
            tar.write({"__key__": str(row), "npy": patch, "json": {key: c[row] for key, c in columns.items()}})
    return folder / "a.tar"


def as_csv(folder, columns):
    for row, patch in enumerate(PIXELS):
        save(folder / f"{row}.png", patch)
    with (folder / "a.csv").open("w", newline="", encoding="utf-8") as file:
        paths = [f"{row}.png" for row in range(ROWS)]
        csv.writer(file).writerows([["path", *columns], *zip(paths, *columns.values(), strict=True)])
    return folder / "a.csv"


ARRAYS, TABLES = [as_npz, as_hdf5, as_npy], [as_parquet, as_tar, as_csv]


def rows_held(corpus):
    """By split and label, which of PIXELS."""
    row_of = {patch.tobytes(): row for row, patch in enumerate(PIXELS)}
    return {(sample.split, sample.label): [row_of[view.tobytes()] for view in sample.pixels] for sample in corpus}


def ingested(tmp_path, write, columns, **options):
    (folder := tmp_path / write.__name__).mkdir()
    return rows_held(ingest(write(folder, columns), folder / "corpus", **options))


# Each stored value, with what it means.
MISSING, CONFUSER, NEGATIVE = object(), object(), -2
LABELS = [
    {0: 0, 7: 7, 2**40: 2**40, -1: CONFUSER, -2: NEGATIVE},
    {1.0: 1, 2.0: 2, -1.0: CONFUSER, float("nan"): MISSING},
    {"a": "a", "007": "007", "é": "é", unicodedata.normalize("NFD", "é"): "é"}
    | {"Confuser": CONFUSER, "-1": CONFUSER, "": MISSING},
]
FLAGS = [{False: False, True: True}, {0: False, 1: True}, {"no": False, "": False, "YES": True}]
SPLITS = {"train": "train", "Training": "train", "validation": "val", "test": "test", "": MISSING}


def random_case(seed):
    """Columns, the flags to ingest them with, and the corpus that they mean."""
    rng, columns = random.Random(seed), {}

    def column(names, meanings):
        first, *_ = meanings  # so that one row at least is a patch
        columns[rng.choice(names.split())] = cells = [first, *rng.choices(list(meanings), k=ROWS - 1)]
        return [meanings[cell] for cell in cells]

    boards, flags, splits = [()] * ROWS, [False] * ROWS, ["train"] * ROWS
    names = "label Labels identity class cls label_id blob_id point_id track_ids id target y"
    if rng.random() < 0.4:
        boards = column("board board_uid Board_ID boards", {"p": ("p",), "q": ("q",)})
        names = "blob blob_ids BlobID point_id track id"
    labels = column(names, rng.choice(LABELS))
    if rng.random() < 0.6:
        flags = column("is_confuser confusers is_distractor is_garbage garbage confuser_flag", rng.choice(FLAGS))
    if rng.random() < 0.5:
        splits = column("split Subset partition", SPLITS)
    negatives, meant = rng.choice(["confusers", "identities"]), defaultdict(list)
    for row, (board, label, flag, split) in enumerate(zip(boards, labels, flags, splits, strict=True)):
        confuser = flag or label is CONFUSER or (label == NEGATIVE and negatives == "confusers")
        if split is not MISSING and (confuser or label is not MISSING):
            meant[split, None if confuser else (*board, label) if board else label].append(row)
    return dict(rng.sample(list(columns.items()), len(columns))), {"negative_labels": negatives}, meant


@pytest.mark.parametrize("seed", range(20))
def test_the_same_rows_give_the_same_corpus_in_every_format(tmp_path, seed):
    columns, options, meant = random_case(seed)
    for write in ARRAYS + TABLES:
        assert ingested(tmp_path, write, columns, skip_bad=True, **options) == meant, (write.__name__, columns)


@pytest.mark.parametrize("write", ARRAYS + TABLES)
@pytest.mark.parametrize("kind", [int, str])
def test_labels_below_minus_one_are_a_question_in_every_format(tmp_path, write, kind):
    source = write(tmp_path, {"label": list(map(kind, [1] * 6 + [-1] * 2 + [-2] * 4))})
    status, _, err = patchmill("ingest", source, "--out", tmp_path / "corpus", "--skip-bad")
    assert status == 2
    assert "label holds -2" in err and "--negative-labels" in err
    for reading, counts in {"confusers": [6, 1, 6], "identities": [10, 2, 2]}.items():
        assert patchmill("ingest", source, "--out", tmp_path / reading, "--negative-labels", reading)[0] == 0
        assert list(Corpus(tmp_path / reading).splits["train"].values()) == counts
        assert patchmill("verify", tmp_path / reading, "--against", source)[0] == 0


@pytest.mark.parametrize("write", ARRAYS + TABLES)
def test_a_flag_settles_a_label_below_minus_one(tmp_path, write):
    held = ingested(tmp_path, write, {"label": [1] * 10 + [-2] * 2, "is_confuser": [0] * 10 + [1] * 2})
    assert held == {("train", 1): list(range(10)), ("train", None): [10, 11]}


def test_a_file_that_needs_a_flag_is_not_skipped_in_a_folder(tmp_path):
    (folder := tmp_path / "in").mkdir()
    as_npz(folder, {"label": [1] * ROWS})
    as_hdf5(folder, {"label": [-2] * ROWS})
    with pytest.raises(PatchmillError, match=r"a\.h5.*--negative-labels"):
        ingest(folder, tmp_path / "corpus", skip_bad=True)


@pytest.mark.parametrize("write", ARRAYS + TABLES)
@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("label", {1: [0, 1, 2, 3, 4, 5], None: [6, 7, 8, 9, 10, 11]}),
        ("none", {1: [0, 1, 2, 3, 4, 5], -1: [6, 7, 8]}),
    ],
)
def test_confusers_key_may_name_the_labels_or_nothing(tmp_path, write, key, meant):
    columns = {"label": [1.0] * 6 + [-1.0] * 3 + [float("nan")] * 3, "is_confuser": [1] + [0] * 11}
    key = "json/label" if (write, key) == (as_tar, "label") else key
    held = ingested(tmp_path, write, columns, confusers_key=key, skip_bad=True)
    assert held == {("train", label): rows for label, rows in meant.items()}


@pytest.mark.parametrize("write", ARRAYS + TABLES)
@pytest.mark.parametrize("rival", ["identity", "class", "track_id"])
def test_two_columns_named_like_labels_are_a_question(tmp_path, write, rival):
    with pytest.raises(PatchmillError, match=r"could each label.*--labels-key"):
        ingested(tmp_path, write, {"label": [1] * ROWS, rival: [2] * ROWS})


def test_an_array_of_the_splits_sizes_is_no_column(tmp_path):
    assert list(ingested(tmp_path, as_npz, {"labels": [1] * ROWS, "split": [10, 2]})) == [("train", 1)]


FOURS = [row // 4 for row in range(ROWS)]


@pytest.mark.parametrize("write", ARRAYS + TABLES)
@pytest.mark.parametrize(
    "column",
    [
        {"split_set": ["train"] * 8 + ["val-query"] * 4},
        {"role": ["a"] * 11 + ["gallery"]},
        {"is_test": [False] * 8 + [True] * 4},
        {"is_training_image": [1] * 8 + [0] * 4},
    ],
)
def test_rows_that_look_held_back_are_not_trained_on_unasked(tmp_path, write, column):
    source = write(tmp_path, {"label": FOURS, **column})
    with pytest.raises(PatchmillError, match=rf"{next(iter(column))} suggests rows that should not be trained on"):
        ingest(source, tmp_path / "corpus")
    assert ingest(source, tmp_path / "corpus", split="train").splits["train"]["patches"] == ROWS


@pytest.mark.parametrize("write", ARRAYS + TABLES)
def test_other_unused_columns_raise_no_question(tmp_path, write):
    columns = {"id": FOURS, "is_test": [0] * ROWS, "test_score": FOURS, "camera": ["latest", "interval"] * 6}
    assert set(ingested(tmp_path, write, columns)) == {("train", label) for label in FOURS}


@pytest.mark.parametrize("write", ARRAYS + TABLES)
def test_row_numbers_are_not_taken_for_labels_unasked(tmp_path, write):
    source = write(tmp_path, {"id": list(range(ROWS)), "landmark_id": FOURS})
    with pytest.raises(PatchmillError, match=r"differs in every row.*--labels-key.*landmark_id"):
        ingest(source, tmp_path / "corpus")
    key = "json/id" if write is as_tar else "id"
    assert ingest(source, tmp_path / "corpus", labels_key=[key]).splits["train"]["identities"] == ROWS


def test_labels_that_differ_only_in_their_spaces_are_named(tmp_path, caplog):
    held = ingested(tmp_path, as_csv, {"label": ["north wall", "north\xa0wall", "northwall"] * 4})
    assert len(held) == 3
    assert r"separate identities: 'north wall' and 'north\xa0wall'" + "\n" in caplog.text

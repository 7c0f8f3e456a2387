"""Files written by Julia itself, all the way into a corpus, against the formula that their pixels follow."""

import json

import numpy as np
import pytest
from array_files import SAMPLES, SHARED
from corpora import assert_faithful

from patchmill.ingest import ingest

ROW, COLUMN = np.mgrid[1:65, 1:65]
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the full set of JLD2 samples is not in ../shared/jld2")


def expected_in(folder):
    return json.loads((folder / "expected.json").read_text())["files"] if folder.exists() else {}


def formula(n, in_bytes):
    k = (131 * n + 17 * ROW + 3 * COLUMN + ROW * COLUMN) % 1021
    return k // 4 / 255 if in_bytes else k / 1020


def assert_holds(corpus, files, in_bytes=False, error=1 / 510 + 1e-6):
    """Each patch of the files is there once, the right way round, under its label and with its mask."""
    labels, masked = {}, {n for file in files for n in file.get("masked_n", ())}
    for file in files:
        tuples = [tuple(label) if isinstance(label, list) else label for label in file["labels"]]
        labels |= dict(zip(file["patch_n"], tuples, strict=True)) | dict.fromkeys(file["confuser_n"])
    numbers, true = list(labels), np.stack([formula(n, in_bytes) for n in labels])
    found = []
    for sample in corpus:
        for view, patch in enumerate(sample.patches):
            (n,) = [numbers[i] for i in np.flatnonzero(np.abs(true - patch).max((1, 2)) <= error)]
            found.append((n, sample.label))
            mask = np.clip((44 + n % 8 + ROW // 8 - COLUMN) / 4, 0, 1) if n in masked else 1
            assert np.all((255 if sample.mask is None else sample.mask[view]) == np.rint(255 * mask))
    assert sorted(found) == sorted(labels.items())
    assert corpus.manifest.counts() == {
        "patches": sum(file["patch_count"] for file in files),
        "identities": len(set(labels.values()) - {None}),
        "confusers": sum(file["confuser_count"] for file in files),
    }


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        pytest.param(folder / name, expected, id=f"{folder.parent.name}/{name}")
        for folder in (SAMPLES, SHARED)
        for name, expected in expected_in(folder).items()
        if "_config" not in name
    ],
)
def test_each_file_with_no_flags(tmp_path, path, expected):
    corpus = ingest(path, tmp_path / "corpus")
    in_bytes = path.stem in ("uint8", "gray_n0f8")
    error = 1e-6 if in_bytes else 1 / 510 + (2**-11 if path.stem == "float16" else 1e-6)
    assert_holds(corpus, [expected], in_bytes, error)
    assert_faithful(corpus, path)


def test_the_users_layout_gives_boards_and_log_polar_patches(tmp_path):
    corpus = ingest(SAMPLES / "split_1ch/val.jld2", tmp_path / "corpus")
    assert (corpus.shape, corpus.channels, corpus.log_polar, list(corpus.splits)) == ((64, 64), 1, True, ["val"])
    for sample in corpus.identities():
        assert corpus.index["board"][sample].as_py() == corpus.label(sample)[0]


@needs_shared
@pytest.mark.parametrize(("folder", "channels"), [("split_1ch", 1), ("split_2ch", 2), ("frames", 2)])
def test_whole_folders(tmp_path, folder, channels):
    files = {name: file for name, file in expected_in(SHARED).items() if name.startswith(folder)}
    corpus = ingest(SHARED / folder, tmp_path / "corpus")
    assert_holds(corpus, files.values())
    assert_faithful(corpus, SHARED / folder)
    assert corpus.channels == channels
    for split in ("train", "val", "test") if folder != "frames" else ():
        file = files[f"{folder}/{split}.jld2"]
        assert list(corpus.splits[split].values()) == [file[f"{n}_count"] for n in ("patch", "identity", "confuser")]


@needs_shared
def test_groups_go_to_their_splits(tmp_path):
    assert ingest(SHARED / "variants/nested_groups.jld2", tmp_path / "corpus").splits == {
        "train": {"patches": 6, "identities": 3, "confusers": 2},
        "val": {"patches": 3, "identities": 2, "confusers": 0},
    }

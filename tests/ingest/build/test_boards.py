import h5py
import numpy as np
import pytest
from corpora import assert_faithful, files_of, floats, save_blobs, save_npz
from looking import patchmill
from track_files import CLIPS, REFERENCES, save_tracks

from patchmill.ingest import Corpus, PatchmillError, ingest


def boards_by_split(corpus):
    return {split: {corpus[n].board for n in corpus.identities(split)} for split in corpus.splits}


def confusers_by_split(corpus):
    return {split: counts["confusers"] for split, counts in corpus.splits.items()}


@pytest.fixture
def tracks(tmp_path):
    return save_tracks(tmp_path / "a.tracks", REFERENCES | CLIPS)


def test_both_flags_may_be_repeated_and_outrank_split(tmp_path, tracks):
    flags = "--val-boards", "7", "--val-boards", " 1e5", "--test-boards", "007", "--split", "train"
    assert patchmill("ingest", tracks, "--out", tmp_path / "corpus", *flags).status == 0
    corpus = Corpus(tmp_path / "corpus")
    assert boards_by_split(corpus) == {"val": {"7", "1e5"}, "test": {"007"}}
    assert confusers_by_split(corpus) == {"val": 1, "test": 2}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"val_boards": "007,07"}, "--val-boards names '07', but the boards are 007, 1e5, 7$"),
        ({"test_boards": [100000]}, "--test-boards names '100000'"),
        ({"val_boards": ""}, "names ''"),
        ({"val_boards": "7", "test_boards": "7"}, "both name 7"),
    ],
)
def test_slips_are_refused(tmp_path, tracks, flags, message):
    with pytest.raises(PatchmillError, match=message):
        ingest(tracks, tmp_path / "corpus", **flags)
    assert not (tmp_path / "corpus").exists()


def test_a_source_without_boards_is_told_what_they_are(tmp_path):
    with pytest.raises(PatchmillError, match="none; a board is the first field"):
        ingest(save_npz(tmp_path / "a.npz", floats(4, 8, 8)), tmp_path / "corpus", val_boards="0")


def test_any_composite_label_has_a_board_and_other_rows_keep_their_own_split(tmp_path):
    labels, splits = [[1, 1], [1, 2], [2, 1], [3, 1]], ["train", "test", "train", "test"]
    source = save_npz(tmp_path / "a.npz", floats(4, 8, 8), np.array(labels), split=splits)
    corpus = ingest(source, tmp_path / "corpus", val_boards=[1])
    assert boards_by_split(corpus) == {"train": {"2"}, "test": {"3"}, "val": {"1"}}
    assert_faithful(corpus, source)


def test_confusers_follow_the_board_that_they_name_or_else_stay(tmp_path, logged):
    source = save_blobs(tmp_path / "a.h5")
    assert confusers_by_split(ingest(source, tmp_path / "one", val_boards="b1")) == {"train": 5, "val": 0}
    assert "5 confusers name no board" in logged()
    with h5py.File(source, "a") as file:
        file["confuser_board_uid"] = ["b1", "b0", "b1", "", "b1"]
    corpus = ingest(source, tmp_path / "two", val_boards="b1")
    assert [corpus[n].origins[0].rows for n in corpus.confuser_blocks()] == [[1, 3], [0, 2, 4]]


def test_a_photos_confusers_follow_the_boards_in_it(tmp_path):
    (tmp_path / "frames").mkdir()
    for n, boards in enumerate([["a"], ["b", "c"], ["a", "b"], []]):
        with h5py.File(tmp_path / f"frames/{n}.h5", "w") as file:
            file.update(patches=floats(len(boards), 8, 8, seed=n), confusers=floats(2**n, 8, 8, seed=9 + n))
            file.update(board_uids=np.array(boards, h5py.string_dtype()), blob_ids=np.ones(len(boards), int))
    corpus = ingest(tmp_path / "frames", tmp_path / "corpus", val_boards="b,c")
    assert confusers_by_split(corpus) == {"train": 1 + 4 + 8, "val": 2}


def test_an_append_holds_out_new_boards_but_moves_none(tmp_path):
    out, clips = tmp_path / "corpus", save_tracks(tmp_path / "b.tracks", CLIPS)
    before = files_of(ingest(save_tracks(tmp_path / "a.tracks", {"007": REFERENCES["007"]}), out).path)
    with pytest.raises(PatchmillError, match="007, which the corpus already holds in train"):
        ingest(clips, out, append=True, val_boards="007")
    assert files_of(out) == before
    assert boards_by_split(ingest(clips, out, append=True, test_boards="1e5")) == {"train": {"007"}, "test": {"1e5"}}


def test_views_that_are_parted_from_their_references_are_pointed_out(tmp_path, logged):
    sources = save_tracks(tmp_path / "a.tracks", REFERENCES), save_tracks(tmp_path / "val.tracks", CLIPS)
    ingest(sources, tmp_path / "corpus")
    assert "the boards 007, 1e5 lie in several splits" in logged()

"""A file's content enters a corpus once."""

import shutil

import numpy as np
import pytest
from corpora import assert_faithful, files_of, floats, save_npz, views_by_label
from PIL import Image
from track_files import CLIPS, REFERENCES, ROWS, clip, rows_of, save_tracks

from patchmill.ingest import PatchmillError, ingest
from patchmill.ingest.build import passes
from patchmill.ingest.build.compare import compare


def day(path, seed, first_label=0):
    labels = first_label + np.arange(6) // 2
    return save_npz(path, floats(6, 8, 8, seed=seed), labels, confusers=floats(3, 8, 8, seed=100 + seed))


@pytest.mark.parametrize("flags", [{}, {"equal_labels": "distinct"}, {"pixels": "float16", "compress": "lz4"}])
def test_a_copy_beside_the_original_adds_nothing(tmp_path, caplog, flags):
    monday, tuesday = day(tmp_path / "mon.npz", 1), day(tmp_path / "tue.npz", 2)
    corpus = ingest([monday, tuesday, shutil.copy(monday, tmp_path / "copy.npz")], tmp_path / "corpus", **flags)
    assert corpus.fingerprint == ingest([monday, tuesday], tmp_path / "clean", **flags).fingerprint
    assert "left out 9 of 27 patches as repeats" in caplog.text
    assert "copy.npz has the patches of mon.npz" in caplog.text
    assert_faithful(corpus, monday, tuesday, tmp_path / "copy.npz")


@pytest.mark.parametrize("name", ["captures", "renamed"])
def test_a_folder_that_has_grown_adds_what_is_new(tmp_path, name):
    old = ingest(day(tmp_path / "captures/mon.npz", 1).parent, tmp_path / "corpus")
    day(tmp_path / "captures/fri.npz", 2, first_label=3)
    folder = (tmp_path / "captures").rename(tmp_path / name)
    grown = ingest(folder, old.path, append=True)
    assert grown.splits == {"train": {"patches": 12, "identities": 6, "confusers": 6}}
    assert old.manifest.files.items() <= grown.manifest.files.items(), "no shard is written anew"
    result = compare(grown, folder)
    assert (result.compared, result.repeats, result.differences) == (9, 9, 0)

    before = files_of(old.path)
    for again in folder, folder / "mon.npz":
        with pytest.raises(PatchmillError, match=r"nothing new to add: .*\.npz, which the corpus already holds"):
            ingest(again, old.path, append=True, split="val")
    assert files_of(old.path) == before


def test_an_array_that_has_grown_adds_its_new_rows(tmp_path):
    patches = floats(10, 8, 8)
    patches[1], patches[2, 0, 0] = 0, np.nan
    ingest(save_npz(tmp_path / "a.npz", patches[:5]), tmp_path / "corpus", skip_bad=True)
    grown = ingest(save_npz(tmp_path / "a.npz", patches), tmp_path / "corpus", append=True, skip_bad=True)
    assert views_by_label(grown) == {0: 2, 1: 1, 2: 2, 3: 2, 4: 2}


def test_a_folder_of_images_may_grow_anywhere(tmp_path):
    def save(seed, name):
        (path := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(255 * floats(8, 8, seed=seed))).save(path)

    for seed, name in enumerate(["b/1.png", "b/2.png", "c/1.png", "c/2.png"]):
        save(seed, name)
    ingest(tmp_path / "images", tmp_path / "corpus")
    save(4, "a/1.png"), save(5, "c/0.png")
    assert views_by_label(ingest(tmp_path / "images", tmp_path / "corpus", append=True)) == {"a": 1, "b": 2, "c": 3}


def test_files_that_only_have_some_patches_in_common_stay_whole(tmp_path):
    first, second = floats(6, 8, 8), floats(6, 8, 8, seed=1)
    second[:5] = first[:5]
    sources = save_npz(tmp_path / "a.npz", first), save_npz(tmp_path / "b.npz", second)
    assert views_by_label(ingest(sources, tmp_path / "corpus")) == {0: 4, 1: 4, 2: 4}


def test_a_copy_in_another_split_is_refused(tmp_path):
    with pytest.raises(PatchmillError, match=r"val\.npz repeats the patches of train\.npz.* both train and val"):
        ingest([day(tmp_path / "train.npz", 1), day(tmp_path / "val.npz", 1)], tmp_path / "corpus")
    assert not (tmp_path / "corpus").exists()


def test_splits_may_share_their_confusers(tmp_path):
    for seed, split in enumerate(["train", "val"]):
        save_npz(tmp_path / f"data/{split}.npz", floats(6, 8, 8, seed=seed), confusers=floats(3, 8, 8, seed=9))
    assert [split["confusers"] for split in ingest(tmp_path / "data", tmp_path / "corpus").splits.values()] == [3, 3]


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("kept", [0, 1], ids=["references", "sequences"])
def test_tracks_files_may_repeat_references_and_sequences(tmp_path, at_once, kept):
    clips = list(CLIPS.items())
    first = save_tracks(tmp_path / "a.tracks", REFERENCES | dict(clips[:1]))
    second = save_tracks(tmp_path / "b.tracks", REFERENCES | dict(clips[1 - kept :]))
    corpus = ingest([first, second] if at_once else first, tmp_path / "corpus", val_boards="1e5")
    assert rows_of(corpus if at_once else ingest(second, corpus.path, append=True)) == ROWS


@pytest.mark.parametrize("flags", [{"split": {"b.tracks": "val"}}, {"equal_labels": "distinct"}])
def test_an_identity_that_cannot_borrow_a_reference_keeps_its_own(tmp_path, flags):
    sources = [
        save_tracks(tmp_path / f"{name}.tracks", {"007": REFERENCES["007"], f"{name}_007": clip([1, 2], first)})
        for name, first in (("a", 30), ("b", 40))
    ]
    corpus = ingest(sources, tmp_path / "corpus", **flags)
    assert (corpus.views.tolist(), corpus.reference_view.min()) == ([2] * 4, 0)


@pytest.mark.parametrize("step", ["find_repeats", "write_shard"])
def test_repeats_stay_out_of_an_ingest_that_was_cut_off(tmp_path, monkeypatch, step):
    def cut_off(*_):
        raise KeyboardInterrupt

    sources = [day(tmp_path / f"{name}.npz", seed) for name, seed in (("a", 1), ("b", 1), ("c", 2))]
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(passes, step, cut_off)
        ingest(sources, tmp_path / "corpus")
    assert files_of(ingest(sources, tmp_path / "corpus").path) == files_of(ingest(sources, tmp_path / "whole").path)

"""`patchmill cut --features --matches`, checked against a room's true geometry."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from cutting import boards, cut, refusal, stored_bytes, top1
from photo_scenes import Room, painting, plain_photos, save, save_turned
from training import ON_CPU, patchmill

from patchmill.features import describe_photos, match_photos
from patchmill.features.tracks import matched_scene
from patchmill.features.tracks.guiding import guided_matches
from patchmill.features.tracks.joining import ALONE, DROPPED, LONGEST, Tracks
from patchmill.features.tracks.matched_photos import matched_photos
from patchmill.ingest.photos import corpus as cutting
from patchmill.ingest.photos.cutter import Geometry
from patchmill.ingest.photos.scenes.scene import Cutting
from patchmill.train.run.checkpoint import Checkpoint

ROOM = Room("PINHOLE", photos=4, step=0.2)
FILES = "--features", "features.h5", "--matches", "matches.h5"
OUT = *FILES, "--out", "corpus"


def describe_and_match(model="pretrained", photos="photos", **options):
    describe_photos(model, photos, "features.h5", overwrite=True)
    match_photos("features.h5", "matches.h5", overwrite=True, **options)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Two scenes, and a photo of neither."""
    folder, other = tmp_path_factory.mktemp("matched"), Room("PINHOLE", photos=2, seed=3)
    for name, room in ("room", ROOM), ("other", other):
        for n in range(len(room.poses)):
            save(folder / f"photos/{name}/{n}.png", room.photo(n))
    save(folder / "photos/stranger.png", painting(7))
    describe_photos("pretrained", folder / "photos", folder / "features.h5")
    match_photos(folder / "features.h5", folder / "matches.h5")
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "copy"))


def room_views(detector="corners", radii=(0.5, 16)):
    with matched_photos(Path("features.h5"), Path("matches.h5")) as matched:
        ((_, scene),) = matched_scene.matched_scenes(matched, [Path("photos/room")])
        how = Cutting(geometry=Geometry((16, 16), radii), detector=detector, identities=1000)
        return scene, scene.views(how, np.random.default_rng(0), 1)


def misses(views, a, b):
    """For each identity in both photos, the pixels between its second view and where the first one truly leads."""
    labels, i, j = np.intersect1d(views[a].labels, views[b].labels, return_indices=True)
    first, second = (views[n].keypoints[rows[labels >= 0], :2].astype(float) + 0.5 for n, rows in ((a, i), (b, j)))
    return np.linalg.norm(ROOM.camera.img_from_cam(ROOM.poses[b] * ROOM.hits(a, first)) - second, axis=1)


def assert_true_tracks(views, fewest=40):
    for pair in (0, 1), (1, 2), (0, 3):
        assert len(missed := misses(views, *pair)) >= fewest and np.mean(missed < 3) > 0.9
    assert all(len(set(labels[labels >= 0])) == (labels >= 0).sum() for _, _, labels in views)


def edit_matches(change):
    with h5py.File("matches.h5", "r+") as file:
        for first in file.values():
            for pair in first.values():
                pair["matches0"][:] = change(pair["matches0"][:])


def as_hlocs(*dropped):
    """Without anything that only Patchmill writes, or these arrays."""

    def strip(_, item):
        item.attrs.clear()

    for path in "features.h5", "matches.h5":
        with h5py.File(path, "r+") as file:
            file.attrs.clear()
            file.visititems(strip)
            file.visit((keys := []).append)
            for key in keys:
                if key.endswith(dropped):
                    del file[key]


def test_tracks_are_true_and_reach_keypoints_that_were_never_matched():
    whole = len(misses(room_views()[1], 0, 1))
    edit_matches(lambda partners: np.where(np.arange(len(partners)) % 2, partners, -1))
    _, views = room_views()
    assert_true_tracks(views)
    assert len(misses(views, 0, 1)) > 0.9 * whole


def test_wrong_matches_make_no_identities():
    def with_strays(partners):
        rows = np.flatnonzero(partners >= 0)[::8]
        partners[rows] = np.roll(partners[rows], 1)
        return partners

    edit_matches(with_strays)
    assert_true_tracks(room_views()[1])


def test_a_track_that_contradicts_itself_is_dropped_and_a_neighbour_is_passed_over():
    photo = np.float32([[0, 0, 3, 0], [100, 0, 3, 0], [200, 0, 3, 0], [203, 0, 3, 0], [300, 0, 3, 0]])
    tracks = Tracks([photo] * 3)
    tracks.join((0, 1), np.array([[0, 0], [2, 2], [4, 4]]))
    tracks.join((1, 2), np.array([[0, 0], [2, 2], [4, 4]]))
    tracks.join((0, 2), np.array([[1, 0], [3, 2], [4, 4]]))
    first, second, third = (ids.tolist() for ids in tracks.ids())
    assert first == [DROPPED, DROPPED, 2, ALONE, 4] and second == third == [DROPPED, ALONE, 2, ALONE, 4]


def test_a_slow_video_gives_tracks_of_bounded_length():
    tracks = Tracks([np.float32([[0, 0, 3, 0]])] * 3 * LONGEST)
    for frame in range(3 * LONGEST - 1):
        tracks.join((frame, frame + 1), np.array([[0, 0]]))
    assert np.unique(tracks.ids(), return_counts=True)[1].tolist() == [LONGEST] * 3


@pytest.mark.parametrize("matches", [np.zeros(50, complex), np.arange(50) + 0j, np.empty(0, complex)])
def test_matches_at_one_point_or_on_one_line_guide_nothing(matches):
    keypoints = np.float32(np.random.default_rng(0).uniform(1, 50, (100, 4)))
    assert not len(guided_matches(keypoints, keypoints, matches, matches, False))


def test_every_scene_trains_and_whole_tracks_validate(logged):
    corpus = cut("photos", *OUT, "--identities", 1000)
    assert boards(corpus, "train") == boards(corpus, "val") == {"room", "other"} and corpus.detector == "corners"
    assert not {*map(corpus.label, corpus.identities("train"))} & {*map(corpus.label, corpus.identities("val"))}
    assert len(corpus.identities("val")) < 0.06 * len(corpus.identities()) and top1(corpus) > 0.7
    assert "left out stranger.png" in logged() and "flatters" not in logged()
    assert list(cut("photos", *OUT, "--overwrite", "--split", "train").splits) == ["train"]
    assert boards(cut("photos", *OUT, "--overwrite", "--val-boards", "other"), "val") == {"other"}


def test_no_other_patch_lies_where_a_validating_track_does():
    scene, views = room_views()
    assert len(scene.spare) > 10
    for _, keypoints, labels in views:
        distances = np.linalg.norm(keypoints[np.isin(labels, scene.spare), None, :2] - keypoints[:, :2], axis=2)
        assert ((distances < 3).sum(1) == 1).all()


def test_many_photos_give_a_bounded_corpus(monkeypatch):
    monkeypatch.setattr("patchmill.tools.commands.cut.MATCHED_IDENTITIES", 60)
    monkeypatch.setattr(matched_scene, "MOST_VIEWS", 3)
    assert patchmill("cut", "photos", *OUT) == 0
    corpus = cutting.Corpus("corpus")
    assert len(corpus.identities()) == 60 and corpus.views[corpus.identities()].max() == 3


@pytest.mark.parametrize("source", [".", "photos/room"])
def test_the_source_may_lie_above_or_below_the_described_folder(source):
    Room().project(Path("photos/room/model"))
    corpus = cut(source, *FILES, "--out", "../corpus")
    assert boards(corpus) == ({"photos/room", "photos/other"} if source == "." else {"room"})


def test_other_programs_unverified_matches_are_verified(logged):
    match_photos("features.h5", "matches.h5", overwrite=True, verify=False, ratio=1)
    as_hlocs("scales", "oris", "image_size")
    assert_true_tracks(room_views()[1])
    assert boards(cut("photos", *OUT)) == {"room", "other"} and "verified now" in logged()
    save(Path("photos/room/1.png"), painting(1))
    assert patchmill("cut", "photos", *OUT, "--overwrite") == 2


def test_what_hloc_adds_to_our_files_is_not_taken_for_ours():
    with h5py.File("matches.h5", "r+") as file:
        count = len(file["other-0.png/room-0.png/matches0"])
        del file["other-0.png/room-0.png"]
        strays = {"matches0": np.random.default_rng(0).permutation(count) % 100, "matching_scores0": np.ones(count)}
        file.create_group("other-0.png/room-0.png").update(strays)
    with h5py.File("features.h5", "r+") as file:
        del file["room/1.png/scales"]
        file["room/1.png"].attrs.clear()
    assert boards(cut("photos", *OUT)) == {"room", "other"}


def test_a_photo_that_was_never_matched_is_told_from_one_that_matches_nothing(logged):
    save(Path("photos/room/new.png"), ROOM.photo(2)[10:])
    describe_photos("pretrained", "photos", "features.h5")
    cut("photos/room", "photos/stranger.png", *OUT)
    assert "room/new.png, of which matches.h5 has no pair" in logged() and "stranger.png: no other photo" in logged()


def test_the_masks_of_describe_are_not_lost(capsys):
    height, width = ROOM.photo(0).shape
    save(Path("mask.png"), np.tile(np.arange(width) < width // 2, (height, 1)))
    describe_photos("pretrained", "photos/room", "features.h5", masks="mask.png", overwrite=True)
    match_photos("features.h5", "matches.h5", overwrite=True)
    assert 0 < max(view.keypoints[:, 0].max() for view in room_views()[1]) < width // 2
    assert "the same --masks" in refusal(capsys, "photos/room", *OUT, "--detector", "sift")
    assert cut("photos/room", *OUT, "--detector", "sift", "--masks", "mask.png").detector == "sift"


def test_rootsifts_matches_guide_either_detector():
    describe_and_match("rootsift")
    assert cut("photos", *OUT).detector == "corners"
    assert_true_tracks(room_views()[1])
    assert_true_tracks(room_views("sift")[1])
    assert top1(cut("photos", *OUT, "--overwrite", "--geometry", "cartesian")) > 0.7


def test_rotated_photos_and_copies_add_nothing_wrong(logged):
    plain = cut("photos/room", *FILES, "--out", "plain", "--identities", 1000)
    save_turned(Path("photos/room/1.png"), ROOM.photo(1), 6)
    save(Path("photos/room/copy.jpg"), ROOM.photo(2), quality=95)
    describe_and_match()
    corpus = cut("photos/room", *OUT, "--identities", 1000)
    assert corpus.views[corpus.identities()].max() == 4 and "copies of other photos: photos/room/copy.jpg" in logged()
    assert len(corpus.identities()) == pytest.approx(len(plain.identities()), rel=0.1) and top1(corpus) > 0.7


@pytest.mark.parametrize("change", [Path.unlink, lambda file: save(file, painting(1))], ids=["missing", "changed"])
def test_a_photo_that_is_not_the_described_one_is_bad(capsys, change):
    change(Path("photos/room/1.png"))
    assert "photos/room/1.png" in (said := refusal(capsys, "photos", *OUT)) and "--skip-bad" in said
    corpus = cut("photos", *OUT, "--skip-bad")
    assert corpus.views[corpus.identities()].max() == 3


def test_files_that_do_not_belong_together_are_refused(capsys):
    assert "go together" in refusal(capsys, "photos", *FILES[:2], "--out", "corpus")
    assert "go together" in refusal(capsys, "photos", *FILES[2:], "--out", "corpus")
    assert "give the folder that was described" in refusal(capsys, plain_photos(Path("else"), [0]), *OUT)
    assert "no tracks" in refusal(capsys, "photos/stranger.png", "photos/room/0.png", *OUT)
    describe_photos("pretrained", "photos", "features.h5", max_keypoints=100, overwrite=True)
    assert "was not made from features.h5" in refusal(capsys, "photos", *OUT)
    assert not Path("corpus").exists()


def test_it_resumes_and_appends(monkeypatch, capsys):
    whole = cut("photos", *FILES, "--out", "whole", "--workers", 3)
    with monkeypatch.context() as patch:
        patch.setattr(cutting, "build", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            cut("photos", *OUT, "--workers", 1)
    with monkeypatch.context() as patch:
        patch.delattr(matched_scene, "guided_matches")
        assert stored_bytes(cut("photos", *OUT)) == stored_bytes(whole)
    cut("photos/room", *OUT, "--overwrite")
    assert boards(cut("photos", *OUT, "--append"), "train") == {"room", "other"}
    assert "nothing new" in refusal(capsys, "photos", *OUT, "--append")


def test_the_tuned_model_is_the_runs_and_knows_its_photos(capsys):
    assert patchmill("cut", "photos/room", *OUT) == 0
    assert patchmill("train", "corpus", "--init", "pretrained", "--out", "run", "--steps", 12, *ON_CPU) == 0
    assert Checkpoint.load(Path("run/best.pt")).step == 12
    capsys.readouterr()
    assert patchmill("eval", "pretrained", "run", "photos/room", "--json", *ON_CPU) == 0
    before, after = json.loads(capsys.readouterr().out)["models"].values()
    assert after["verified_matches"] > before["verified_matches"] and after["learnt"] and not before["learnt"]

"""`patchmill eval` on plain photos, which have no ground truth."""

import json
import os
import shutil
import sys
from itertools import combinations
from pathlib import Path

import h5py
import numpy as np
import pytest
from cutting import cut
from photo_scenes import Room, painting, plain_photos, save, save_turned, sequence
from PIL import Image
from training import ON_CPU, TINY, patchmill

from patchmill.features import describe_photos, match_photos
from patchmill.features.pairs import pairing
from patchmill.features.scores import comparing, scouting

FEW = "--max-keypoints", 150
VIEWS = [f"view{n}.png" for n in range(3)]


@pytest.fixture(scope="module")
def room(tmp_path_factory):
    folder, room = tmp_path_factory.mktemp("comparing"), Room("PINHOLE", photos=3, step=0.3)
    for n, name in enumerate(VIEWS):
        save(folder / "photos" / name, room.photo(n))
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(room, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(room, tmp_path / "copy"))


def compared(capsys, *arguments):
    capsys.readouterr()
    assert patchmill("eval", *FEW, *arguments, *ON_CPU, "--json") == 0
    return json.loads(capsys.readouterr().out)


def counts(report):
    return {name: scores["verified_matches"] for name, scores in report["models"].items()}


def test_the_counts_are_those_of_describe_and_match(capsys):
    save_turned(Path("photos/view2.png"), np.asarray(Image.open("photos/view2.png")), 6)
    save(Path("photos/wide of the mark.png"), painting(7))
    report = compared(capsys, "pretrained", "photos")
    describe_photos("pretrained", "photos", "features.h5", max_keypoints=150)
    match_photos("features.h5", "matches.h5")
    with h5py.File("matches.h5") as file:
        wanted = [int((file[f"{a}/{b}/matches0"][:] >= 0).sum()) for a, b in report["pairs"]]

    assert list(report["models"]) == ["rootsift", "pretrained"] and (report["photos"], len(wanted)) == (4, 6)
    scores = report["models"]["pretrained"]
    assert scores["verified_matches"] == pytest.approx(wanted, abs=2)  # the file holds float16
    assert scores["verified_matches_a_pair"] == pytest.approx(np.mean(wanted), abs=1)
    assert scores["pairs_verified"] == 3 and not scores["learnt"]


def test_sift_has_as_many_locations_as_any_model_and_each_counts_once(capsys):
    pixels = painting(3, (260, 180))
    save(Path("shifted/a.png"), pixels[:, :-16]), save(Path("shifted/b.png"), pixels[:, 16:])
    (verified,) = counts(compared(capsys, "rootsift", "shifted"))["rootsift"]
    describe_photos("rootsift", "shifted", "features.h5", max_keypoints=150)
    with h5py.File("features.h5") as file:
        assert len(np.unique(file["a.png/keypoints"], axis=0)) < verified <= 150


def test_raw_pixels_are_a_weaker_baseline(capsys):
    pixels, sift = counts(compared(capsys, "pixels", "rootsift", "photos", "--detector", "corners")).values()
    assert 0 < sum(pixels) < sum(sift)


def test_a_time_holds_the_models_own_detection_and_not_its_first_call(capsys, monkeypatch):
    clock, detect = [0], comparing.Contest.detect

    def slow(contest, photo, detector, *more):
        clock.append({"sift": 3, "corners": 1}[detector] + 100 * (len(clock) == 1))
        return detect(contest, photo, detector, *more)

    monkeypatch.setattr(comparing.Contest, "detect", slow)
    monkeypatch.setattr(comparing, "perf_counter", lambda: sum(clock))
    models = compared(capsys, "rootsift", "pretrained", "photos", "--pairs", 1)["models"]
    assert [scores["seconds_a_photo"] for scores in models.values()] == [3, 1]


def test_pairs_that_overlap_are_found_in_a_sample_whatever_the_names_and_the_models(capsys, monkeypatch):
    """Each of 12 walls is seen four times, so two photos taken at random seldom overlap."""
    rng, walls = np.random.default_rng(0), {}
    for wall in range(12):
        pixels = painting(wall, (260, 200))
        for x, y in (0, 0), (40, 10), (15, 40), (55, 45):
            walls[name := f"{rng.integers(10**9)}.png"] = wall
            save(Path("many", name), pixels[y : y + 150, x : x + 200])
    monkeypatch.setattr(scouting, "SAMPLES", (6, 30))
    monkeypatch.setattr(scouting, "KEYPOINTS", 120)
    monkeypatch.setattr(pairing, "FEW", 10)
    read, reading = set(), comparing.Photo.read
    monkeypatch.setattr(comparing.Photo, "read", lambda file: read.add(file) or reading(file))

    report = compared(capsys, "rootsift", "pretrained", "many", "--pairs", 5)
    assert len(report["pairs"]) == 5 and all(walls[a] == walls[b] for a, b in report["pairs"])
    assert len(read) <= 30
    for arguments in ["pretrained", "rootsift", "many"], ["rootsift", shutil.copytree("many", "moved")]:
        other = compared(capsys, *arguments, "--pairs", 5)
        assert other["pairs"] == report["pairs"] and counts(other).items() <= counts(report).items()


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has only names in UTF-8")
def test_a_name_that_is_not_utf8_may_be_among_many(capsys, monkeypatch):
    monkeypatch.setattr(pairing, "FEW", 2)
    Path("photos/view0.png").rename(os.fsdecode(b"photos/caf\xe9.png"))
    assert compared(capsys, "rootsift", "photos", "--pairs", 2)["models"]["rootsift"]["pairs_verified"] == 2


def test_models_are_given_the_pairs_that_the_scout_cannot_verify(capsys, monkeypatch):
    plain_photos(Path("photos"), range(3))
    monkeypatch.setattr(scouting, "KEYPOINTS", 14)
    report = compared(capsys, "rootsift", "photos", "--pairs", 14)
    assert len(report["pairs"]) == 14 and report["models"]["rootsift"]["pairs_verified"] >= 2


def test_copies_damaged_photos_masks_and_depth_maps_change_no_score(capsys):
    wanted = compared(capsys, "rootsift", "photos")
    shutil.copy("photos/view0.png", "photos/view0_again.png")
    Image.open("photos/view1.png").resize((200, 150)).save("photos/a web.jpg")
    Path("photos/cut short.png").write_bytes(Path("photos/view2.png").read_bytes()[:2000])
    Path("photos/empty.jpg").touch()
    save(Path("photos/masks/view0.png.png"), np.tri(180, 240, dtype=np.uint8) * 255)
    save(Path("photos/view1_depth.png"), np.add.outer(range(180), range(240)).astype(np.uint16))

    assert patchmill("eval", "rootsift", "photos", *FEW, "--json") == 0
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert report["pairs"] == list(map(list, combinations(VIEWS, 2))) and counts(report) == counts(wanted)
    assert all(name in printed.err for name in ("view0_again.png", "web.jpg", "cut short.png", "empty.jpg"))


def test_masks_keep_every_models_keypoints_off(capsys):
    save(Path("photos/hidden/view0.png.png"), np.zeros((180, 240), np.uint8))
    wanted = counts(compared(capsys, "pretrained", "photos"))
    masked = counts(compared(capsys, "pretrained", "photos", "--masks", "photos/hidden"))
    assert masked == {name: [0, 0, own[-1]] for name, own in wanted.items()}


def test_the_table_gives_the_gains_and_marks_a_model_that_learnt_from_the_photos(capsys):
    cut("photos", "--out", "corpus", "--split", "train")
    assert patchmill("train", "corpus", "--out", "run", *TINY, "--steps", 2, "--validate-every", 0) == 0
    words = "rootsift", "pretrained", "run", "photos", "--checkpoint", "last"
    report = compared(capsys, *words)
    assert [scores["learnt"] for scores in report["models"].values()] == [False, False, True]

    assert patchmill("eval", *words, *FEW, *ON_CPU) == 0
    title, _, _, *rows, _, _, verdict, doubt, _, note = capsys.readouterr().out.splitlines()
    sift, pretrained, run = map(np.array, counts(report).values())
    assert title.startswith("On 3 pairs of 3 photos") and "only 3 pairs verified" in doubt
    assert rows[1].split()[:4] == [
        "pretrained",
        f"{pretrained.mean():.1f}",
        f"{pretrained.sum() / sift.sum() - 1:+.0%}",
        "3",
    ]
    assert rows[2].startswith("run*") and note.startswith("* This model learnt from these photos")
    assert f"than pretrained in 0 pairs, and fewer in 3 ({run.sum() / pretrained.sum() - 1:+.0%}" in verdict


def test_a_scene_with_ground_truth_comes_before_plain_photos_and_takes_masks_too(capsys):
    sequence(Path("photos/wall"))
    scenes = compared(capsys, "pretrained", "photos")["scenes"]
    assert list(scenes) == ["wall"] and all(scenes["wall"]["right"].values())
    save(Path("black.png"), np.zeros((180, 240), np.uint8))
    masked = compared(capsys, "pretrained", "photos", "--masks", "black.png")["scenes"]["wall"]["right"]
    assert masked == dict.fromkeys(scenes["wall"]["right"], 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("photos/view0.png", "is one photo"),
        ("photos/view0.png photos/view1.png", "one folder of photos"),
        ("one", "needs two different photos"),
        ("copies", "needs two different photos"),
        ("damaged", "needs two different photos"),
        ("strangers", "no model verified a match in the 6"),
        ("strangers --pairs 2", "no model verified a match in the 2"),
        ("blank --pairs 2", "no model verified a match"),
        ("fotos", "fotos does not exist"),
        ("photos --photos photos", "--photos is for a COLMAP model"),
    ],
)
def test_what_cannot_be_compared_is_named(capsys, arguments, message):
    plain_photos(Path("one"), [0]), plain_photos(Path("strangers"), range(3))
    save(Path("strangers/dot.png"), np.zeros((1, 1), np.uint8))
    shutil.copy("one/photo 0.png", shutil.copytree("one", "copies") + "/again.png")
    Path(shutil.copytree("one", "damaged"), "other.png").touch()
    for n in range(3):
        save(Path(f"blank/{n}.png"), np.full((90, 90), n, np.uint8))
    assert patchmill("eval", "rootsift", *arguments.split(), *FEW) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]

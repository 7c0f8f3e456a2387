"""`patchmill cut`."""

import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from corpora import floats, save_npz
from cutting import SMALL, boards, cut, refusal, stored_bytes, top1
from photo_scenes import LENSES, Room, painting, plain_photos, save, sequence
from training import patchmill

from patchmill.ingest import ingest
from patchmill.ingest.photos.scenes import planar


def test_any_mix_makes_boards_of_which_some_validate_whole(tmp_path, capsys):
    source = plain_photos(tmp_path / "all/day one", range(3)).parent
    sequence(source / "wall")
    sequence(source / "graf", 51, "oxford")
    Room().project(source / "room")
    corpus = cut(source, "--out", tmp_path / "corpus")
    assert boards(corpus) == {"wall", "graf", "room", *(f"day one/photo {n}.png" for n in range(3))}
    assert len(boards(corpus, "val")) == 1 and not boards(corpus, "val") & boards(corpus, "train")
    assert all(len(corpus.confuser_blocks(split)) for split in ("train", "val"))
    assert (
        corpus.log_polar and corpus.radii and corpus.shape == (16, 16) and corpus.views[corpus.identities()].min() > 1
    )
    assert not list(corpus.path.glob(".*")) and patchmill("verify", corpus.path) == 0
    assert patchmill("verify", corpus.path, "--against", source) == 2 and "was cut" in capsys.readouterr().err

    chosen = cut(source, "--out", tmp_path / "chosen", "--val-boards", "room", "--test-boards", "wall")
    assert (boards(chosen, "val"), boards(chosen, "test")) == ({"room"}, {"wall"})
    assert len(chosen.confuser_blocks("test"))


def test_a_corpus_records_its_detector_and_every_append_keeps_it(tmp_path, capsys):
    first, second = (plain_photos(tmp_path / str(n), [n]) for n in range(2))
    usual, out = cut(first, "--out", tmp_path / "usual"), tmp_path / "sift"
    chosen = cut(first, "--out", out, "--detector", "sift")
    assert (usual.detector, chosen.detector) == ("corners", "sift") and usual.fingerprint != chosen.fingerprint
    assert cut(second, "--out", out, "--append").detector == "sift"

    patches = save_npz(tmp_path / "more.npz", floats(4, 16, 16), [0, 0, 1, 1])
    flags = {"radii": usual.radii, "geometry": "log-polar"}
    assert ingest(patches, usual.path, append=True, **flags).detector == "corners"
    assert patchmill("inspect", usual.path) == 0 and "cut with --detector corners" in capsys.readouterr().out
    assert ingest(patches, tmp_path / "ingested", **flags).detector is None
    assert cut(first, "--out", tmp_path / "ingested", "--append").detector == "corners"


@pytest.mark.parametrize("cartesian", [("--geometry", "cartesian"), ("--radii", "0,6")])
def test_cartesian_patches_are_cut_at_sifts_keypoints(tmp_path, capsys, cartesian):
    words = plain_photos(tmp_path / "photos", [0]), "--out", tmp_path / "corpus", *cartesian
    assert "corners have none" in refusal(capsys, *words, "--detector", "corners")
    assert cut(*words).detector == "sift"


def test_folders_name_splits_and_photos_do_not(tmp_path):
    plain_photos(tmp_path / "all/val", [0])
    save(tmp_path / "all/test.png", painting(1))
    corpus = cut(tmp_path / "all", "--out", tmp_path / "corpus")
    assert (boards(corpus, "val"), boards(corpus, "train")) == ({"val/photo 0.png"}, {"test.png"})


@pytest.mark.parametrize(
    ("make", "geometry"),
    [
        (lambda folder: plain_photos(folder, [0]), "log-polar"),
        (lambda folder: plain_photos(folder, [0]), "cartesian"),
        (lambda folder: sequence(folder, turn=0), "log-polar"),
        (lambda folder: sequence(folder, turn=70), "cartesian"),
        *((lambda folder, lens=lens: Room(lens).project(folder), "cartesian") for lens in LENSES),
        (lambda folder: Room().project(folder, "txt"), "log-polar"),
    ],
)
def test_an_identitys_views_show_the_same_location(tmp_path, make, geometry, logged):
    corpus = cut(make(tmp_path / "scene"), "--out", tmp_path / "corpus", "--geometry", geometry)
    assert len(corpus.identities()) >= 30 and corpus.log_polar == (geometry == "log-polar")
    assert top1(corpus) > 0.7
    assert "validation must share it" in logged()


def test_a_models_scales_are_found_even_where_sift_finds_nothing(tmp_path, monkeypatch):
    from patchmill.ingest.photos.cutter import Geometry
    from patchmill.ingest.photos.scenes import scene, scenes_in

    room = Room()
    (found,) = scenes_in(room.project(tmp_path))
    monkeypatch.setattr(scene, "detect_to_link", lambda *_: np.empty((0, 4), np.float32))
    cutting = scene.Cutting(geometry=Geometry((16, 16), (0.5, 16)), detector="sift", identities=13)
    first, *_, last = found.views(cutting, np.random.default_rng(0), 1)
    _, i, j = np.intersect1d(first.labels, last.labels, return_indices=True)
    points = room.hits(0, first.keypoints[i, :2].astype(float) + 0.5)
    depths = [(room.poses[n] * points)[:, 2] for n in (0, -1)]
    assert len(i) > 30
    np.testing.assert_allclose(last.keypoints[j, 2] / first.keypoints[i, 2], depths[0] / depths[1], rtol=0.08)


def test_the_bytes_depend_on_the_seed_and_not_on_the_workers_or_the_models_format(tmp_path):
    for form in "bin", "txt":
        Room().project(plain_photos(tmp_path / form / "all", range(2)) / "room", form)
    one = cut(tmp_path / "bin/all", "--out", tmp_path / "one", "--workers", 1)
    assert stored_bytes(one) == stored_bytes(cut(tmp_path / "txt/all", "--out", tmp_path / "three", "--workers", 3))
    assert one.fingerprint != cut(tmp_path / "bin/all", "--out", tmp_path / "other", "--seed", 1).fingerprint


@pytest.mark.slow
def test_after_kill_9_it_carries_on_to_the_same_corpus(tmp_path, monkeypatch):
    source, out = plain_photos(tmp_path / "photos", range(6)), tmp_path / "corpus"
    words = sys.executable, "-m", "patchmill.tools", "cut", source, "--out", out, *SMALL, "--workers", 1
    with subprocess.Popen(list(map(str, words))) as process:
        while len(list(out.glob(".cutting/[!.]*"))) < 2:
            assert process.poll() is None
            time.sleep(0.002)
        process.send_signal(signal.SIGKILL)
    done, whole = len(list(out.glob(".cutting/[!.]*"))), cut(source, "--out", tmp_path / "whole")
    images, detect = [], planar.detect_to_link
    monkeypatch.setattr(planar, "detect_to_link", lambda image, *how: images.append(image) or detect(image, *how))
    assert stored_bytes(cut(source, "--out", out, "--workers", 1)) == stored_bytes(whole)
    assert len(images) == (6 - done) * (1 + planar.WARPS)


def test_an_append_cuts_only_what_is_new_and_as_the_corpus_was_cut(tmp_path, capsys):
    source, out = plain_photos(tmp_path / "photos", range(2)), tmp_path / "corpus"
    before = cut(source, "--out", out, "--radii", "1,9")
    assert "already holds a corpus" in refusal(capsys, source, "--out", out)
    assert "nothing new" in refusal(capsys, source, "--out", out, "--append")
    (source / "photo 0.png").rename(source / "renamed.png")
    shutil.copy(plain_photos(source, [2]) / "photo 2.png", source / "same again.png")
    for flag, value, cause in (
        ("--radii", "1,8", "--radii gives radii of 1 to 8 sigmas; one corpus has one geometry"),
        ("--detector", "sift", "differs from the corpus's corners"),
        ("--size", "24", "an append cannot change it"),
        ("--geometry", "cartesian", "an append cannot change it"),
    ):
        assert cause in refusal(capsys, source, "--out", out, "--append", flag, value)
    after = cut(source, "--out", out, "--append")
    assert boards(after) == boards(before) | {"photo 2.png"} and after.radii == (1, 9)
    assert boards(after, "val") == boards(before, "val") and "left out as copies" in capsys.readouterr().err
    assert boards(cut(source / "photo 1.png", "--out", out, "--overwrite")) == {"photo 1.png"}


def test_unreadable_photos_are_named_and_skipped_on_request_and_a_blank_one_is_noticed(tmp_path, capsys):
    source, out = plain_photos(tmp_path / "photos", [0]), tmp_path / "corpus"
    save(source / "blank.jpg", np.zeros((100, 100), np.uint8))
    short = save(source / "short.png", painting(1))
    short.write_bytes(short.read_bytes()[:3000] + b"IEND")  # so that only decoding notices
    assert "short.png: it is cut short" in refusal(capsys, source, "--out", out)
    assert "the same `patchmill cut` again" in refusal(capsys, source, "--out", out, "--append")
    (Room().project(source / "room") / "images/view2.png").unlink()
    assert "view2.png: the file is missing" in (said := refusal(capsys, source, "--out", out)) and "--skip-bad" in said
    corpus = cut(source, "--out", out, "--skip-bad")
    assert boards(corpus) == {"photo 0.png", "room"} and "found twice in blank.jpg" in capsys.readouterr().err
    skipped = {json.loads(line)["file"] for line in next(out.glob("skipped*")).read_text().splitlines()}
    assert skipped == {"photos/short.png", "photos/room/images/view2.png"}
    assert "no patches to add" in refusal(capsys, source, "--out", out, "--skip-bad", "--append")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda all: (all / "wall/H_1_2").write_text("1 0 0\n0 1 0"), "H_1_2 is no homography"),
        (lambda all: np.savetxt(all / "wall/H_1_3", np.loadtxt(all / "wall/H_1_3").T), "transposed"),
        (lambda all: (all / "wall/3.ppm").unlink(), "need one photo named 3"),
        (
            lambda all: np.savetxt(all / "wall/H_1_3", np.linalg.inv(np.loadtxt(all / "wall/H_1_3"))),
            "from the first photo",
        ),
        (lambda all: (all / "room/sparse/0/points3D.bin").unlink(), "incomplete or damaged"),
        (lambda all: (all / "room/images").rename(all.parent / "elsewhere"), "give their folder with --photos"),
        (
            lambda all: save(all / "room/images/view1.png", painting(0, (120, 120))),
            "120×120, but its camera is 240×180",
        ),
    ],
)
def test_a_spoilt_scene_is_refused_with_its_cause(tmp_path, capsys, spoil, message):
    Room().project(sequence(tmp_path / "all/wall").parent / "room")
    spoil(tmp_path / "all")
    assert message in refusal(capsys, tmp_path / "all", "--out", tmp_path / "corpus")


def test_a_projects_photos_count_once_whatever_copies_it_holds(tmp_path, logged):
    room = Room().project(tmp_path / "room")
    Room("PINHOLE").project(room / "dense")
    save(room / "images_2/view0.png", painting(0, (120, 90)))
    assert boards(cut(room, "--out", tmp_path / "corpus")) == {"room"}
    assert f"left out the model {room}/dense/sparse/0" in logged() and "images_2/view0.png" in logged()
    assert boards(cut(room / "sparse/0", room / "images", "--out", tmp_path / "apart")) == {"0"}


def test_a_model_may_be_given_alone_or_apart_from_its_photos(tmp_path):
    room = Room().project(tmp_path / "room")
    beside = cut(room / "sparse/0", "--out", tmp_path / "beside")
    photos = (room / "images").rename(tmp_path / "elsewhere")
    assert top1(beside) == top1(cut(room / "sparse", "--out", tmp_path / "apart", "--photos", photos)) > 0.7


@pytest.mark.parametrize(("folders", "size"), [("", (320, 300)), ("", (1100, 40)), ("day", (320, 300))])
def test_ingest_of_whole_photos_points_to_cut(tmp_path, capsys, folders, size):
    for n in range(2):
        save(tmp_path / "photos" / (folders and f"{folders}{n}") / f"{n}.jpg", painting(n, size))
    assert patchmill("ingest", tmp_path / "photos", "--out", tmp_path / "corpus") == (0 if folders else 2)
    assert "`patchmill cut`" in capsys.readouterr().err


@pytest.mark.parametrize(("missing", "status"), [("torch", 0), ("cv2", 2), ("pycolmap", 2)])
def test_cutting_needs_the_extra_and_no_torch(tmp_path, missing, status):
    program = f"import sys; sys.modules[{missing!r}] = None; from patchmill.tools.cli import main; sys.exit(main())"
    words = "cut", plain_photos(tmp_path / "photos", [0]), "--out", tmp_path / "corpus"
    result = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True)
    assert result.returncode == status and ("patchmill[photos]" in result.stderr) == bool(status)


def test_a_runs_folder_never_becomes_a_corpus(tmp_path, capsys):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/run.json").write_text("{}")
    photos = plain_photos(tmp_path / "photos", [0])
    assert "holds a training run" in refusal(capsys, photos, "--out", tmp_path / "run", "--overwrite")
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["run.json"]


@pytest.mark.parametrize("seed", range(3))
def test_a_photo_and_its_cropped_copy_are_not_held_out(tmp_path, seed):
    photos = plain_photos(tmp_path / "photos", [seed, 9])
    save(photos / "edited.png", painting(seed)[16:-8, 24:])
    assert boards(cut(photos, "--out", tmp_path / "corpus", "--identities", 100), "val") == {"photo 9.png"}

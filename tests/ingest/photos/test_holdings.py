"""Nothing that `patchmill cut` takes is in two splits or under two identities, after an append either."""

import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from cutting import boards, cut, refusal, stored_bytes
from photo_scenes import Room, painting, plain_photos, save, sequence
from training import patchmill

from patchmill.ingest import Corpus
from patchmill.ingest.build.workspace import Workspace
from patchmill.ingest.corpus.scenes import share_a_photo
from patchmill.ingest.photos.looks import look_of


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["with its record", "as first released"])
def first_cut(request):
    """The first release's manifests say nothing of how they were cut."""

    def first(*arguments):
        if request.param == "with its record":
            return cut(*arguments, "--out", "corpus")
        corpus = cut(*arguments, "--out", "corpus", "--detector", "sift")
        Path("corpus/manifest.json").write_bytes(replace(corpus.manifest, cut=None).to_bytes())
        assert Corpus("corpus").detector == "sift"
        return corpus

    return first


def append(*arguments):
    assert patchmill("cut", *arguments, "--out", "corpus", "--append") == 0
    return Corpus("corpus")


def test_a_stored_look_keeps_its_meaning():
    assert share_a_photo([look_of(painting(0))], ["5741e5ddb5e635da506e304a1f8af96d"])
    assert not share_a_photo([look_of(painting(1))], [look_of(painting(0))])
    assert look_of(np.full((50, 50), 7, np.uint8)) is None


def test_copies_give_way_to_a_scene_and_to_the_largest():
    shutil.copy(sequence(Path("all/wall")) / "2.ppm", "all/favourite.ppm")
    save(Path("all/for the web.jpg"), cv2.resize(painting(1), (120, 90), interpolation=cv2.INTER_AREA))
    save(Path("all/original.png"), painting(1))
    assert boards(cut("all", "--out", "corpus")) == {"wall", "original.png"}


def test_an_append_leaves_out_a_copy_of_a_scenes_photo(first_cut):
    first_cut(sequence(Path("wall")))
    shutil.copy("wall/1.ppm", plain_photos(Path("new"), [1]) / "favourite.ppm")
    assert boards(append("new")) == {"wall", "photo 1.png"}


@pytest.mark.parametrize("name", ["wall", "renamed"])
def test_a_scene_that_has_gained_a_photo_is_refused(first_cut, capsys, name):
    (sequence(Path("wall")) / "H_1_3").rename("aside")
    first_cut("wall")
    before = stored_bytes(Corpus("corpus"))
    Path("aside").rename(Path("wall").rename(name) / "H_1_3")
    said = refusal(capsys, name, plain_photos(Path("new"), [1]), "--out", "corpus", "--append")
    assert "twice" in said and "--overwrite" in said and stored_bytes(Corpus("corpus")) == before


def test_a_scene_with_a_photo_that_was_cut_alone_is_refused(first_cut, capsys):
    first_cut(sequence(Path("wall")) / "1.ppm")
    assert "already holds a part" in refusal(capsys, "wall", "--out", "corpus", "--append")


def test_another_cards_photo_of_the_same_name_gets_its_own_board_and_the_corpuss_settings(first_cut):
    before = first_cut(plain_photos(Path("card1"), [0, 1]), "--val-boards", "photo 0.png")
    save(Path("card2/photo 0.png"), painting(2))
    after = append("card2")
    assert after.splits["val"] == before.splits["val"]
    sizes = Counter(after.label(n)[0] for n in after.identities("train"))
    assert sizes == {"photo 1.png": 30, "card2/photo 0.png": 30}


def test_a_projects_new_model_joins_its_split():
    cut(Room().project(plain_photos(Path("all"), [0]) / "room").parent, "--out", "corpus", "--val-boards", "room")
    Room(seed=4).project(Path("all/room/more"), "txt")
    for file in Path("all/room/more/images").iterdir():
        file.rename(f"all/room/images/more {file.name}")
    model = Path("all/room/more/sparse/0").rename("all/room/sparse/1") / "images.txt"
    model.write_text(model.read_text().replace("view", "more view"))
    after = append("all")
    assert boards(after, "train") == {"photo 0.png"} and len(after.identities("val")) > 200


@pytest.mark.parametrize("killed_in", [(Workspace, "end"), (shutil, "rmtree")])
def test_an_append_that_is_cut_off_at_its_commit_ends_like_an_unbroken_one(monkeypatch, killed_in):
    cut(plain_photos(Path("photos"), [0]), "--out", "corpus")
    shutil.copytree("corpus", "whole")
    assert patchmill("cut", plain_photos(Path("photos"), [1]), "--out", "whole", "--append") == 0
    unbroken = getattr(*killed_in)

    def killed(*arguments):
        if Corpus("corpus").manifest.generation:
            raise SystemError
        unbroken(*arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemError):
        patch.setattr(*killed_in, killed)
        patchmill("cut", "photos", "--out", "corpus", "--append")
    assert stored_bytes(append("photos")) == stored_bytes(Corpus("whole"))


@pytest.mark.parametrize("geometry", ["log-polar", "cartesian"])
def test_a_logo_is_an_identity_on_one_board_at_most(geometry):
    for n in range(3):
        photo = cv2.GaussianBlur(painting(n), (0, 0), 2)
        photo[20 * n :, 30 * n :][:100, :160] = painting(9, (160, 100))
        save(Path("new" if n == 2 else "photos", f"{n}.jpg"), photo, quality=95)
    cut("photos", "--out", "corpus", "--geometry", geometry, "--identities", 100)
    samples = [corpus[n] for corpus in [append("new")] for n in corpus.identities()]
    board = np.array([sample.board for sample in samples])
    alike = np.corrcoef([sample.patches[0].ravel() for sample in samples]) > 0.99
    assert 150 < len(samples) < 290 and (alike & (board != board[:, None])).any(1).mean() < 0.02

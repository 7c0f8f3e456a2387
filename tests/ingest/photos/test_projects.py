"""`patchmill cut` on COLMAP projects as people have them, and on geometry that does not fit its photos."""

import shutil
import unicodedata
from pathlib import Path

import cv2
import numpy as np
import pytest
from cutting import boards, cut, refusal, top1
from photo_scenes import Room, painting, pycolmap, save, save_turned, sequence

from patchmill.ingest.base.detectors import DETECTORS
from patchmill.ingest.photos.corners import SIGMAS
from patchmill.ingest.photos.cutter import Geometry
from patchmill.ingest.photos.detector import detect
from patchmill.ingest.photos.scenes import scenes_in
from patchmill.ingest.photos.scenes.scene import Cutting, View

ROOM = Room("PINHOLE")
PHOTOS = [ROOM.photo(n) for n in range(4)]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return cut(ROOM.project(folder / "room", "txt"), "--out", folder / "corpus")


@pytest.fixture(autouse=True)
def in_a_copy(clean, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(clean.path.parent / "room", "room")


def digests(corpus):
    return sorted(corpus.patch_index["digest"].to_pylist())


def rename_in_model(rename):
    text = (file := Path("room/sparse/0/images.txt")).read_text()
    for n in range(4):
        text = text.replace(f"view{n}.png", rename(f"view{n}.png"))
    file.write_text(text)


def write_part(folder, views):
    model = pycolmap.Reconstruction("room/sparse/0")
    for n in {0, 1, 2, 3} - set(views):
        model.deregister_frame(model.image(n + 1).frame_id)
    Path(folder).mkdir()
    model.write(folder)


@pytest.mark.parametrize(
    "rename",
    [
        str.upper,
        lambda name: name.replace("png", "JPG"),
        lambda name: f"images\\{name}",
        lambda name: f"/home/someone/capture/{name}",
        lambda name: f"C:\\My photos\\{name}",
    ],
)
def test_a_model_may_spell_its_photos_names_otherwise(clean, rename):
    rename_in_model(rename)
    assert digests(cut("room", "--out", "corpus")) == digests(clean)


def test_a_model_may_have_another_form_of_accents(clean):
    rename_in_model(lambda name: unicodedata.normalize("NFD", f"été/{name}"))
    Path("room/images").rename("été")
    shutil.move("été", "room/images/été")
    assert digests(cut("room", "--out", "corpus")) == digests(clean)


def test_a_splatting_project_enters_once_and_each_model_finds_its_own_photos(clean):
    Room("SIMPLE_RADIAL").project(Path("room/distorted"))
    Path("room/distorted/images").rename("room/input")
    for n, photo in enumerate(PHOTOS):
        save(Path(f"room/images_2/view{n}.png"), cv2.resize(photo, (120, 90), interpolation=cv2.INTER_AREA))
        save(Path(f"room/masks/view{n}.png.png"), np.uint8(photo > 128) * 255)
        save(Path(f"room/output/renders/{n:05}.jpg"), photo)
    assert digests(cut("room", "--out", "corpus")) == digests(clean)
    distorted = digests(cut("room/distorted", "--out", "alone"))
    assert distorted == digests(cut("room", "--photos", "room/input", "--out", "told")) != digests(clean)


def test_a_projects_own_images_stay_out_when_its_photos_are_given_elsewhere(tmp_path_factory):
    photos = Path("room/images").rename(tmp_path_factory.mktemp("elsewhere") / "images")
    save(Path("room/texture.png"), painting(1))
    assert boards(cut(Path("room").absolute(), "--photos", photos, "--out", "corpus")) == {"room"}


def test_a_model_serves_reduced_photos():
    Room(zoom=2).project(Path("large"))
    for file in Path("large/images").iterdir():
        save(Path("large/images_2", f"{file.stem}.jpg"), cv2.resize(cv2.imread(file, 0), (240, 180)), quality=95)
    shutil.rmtree("large/images")
    corpus = cut("large", "--out", "corpus")
    assert len(corpus.identities()) == 120 and top1(corpus) > 0.7


def test_a_model_may_have_been_made_from_the_upright_photos():
    for n, photo in enumerate(PHOTOS):
        save_turned(Path(f"room/images/view{n}.png"), photo, 6)
    assert top1(cut("room", "--out", "corpus")) > 0.7


def test_partial_models_share_a_board_and_no_photo():
    write_part("room/sparse/1", [0, 1])
    write_part("room/sparse/2", [2, 3])
    write_part("room/sparse/3", [1, 2])
    shutil.rmtree("room/sparse/0")
    corpus = cut("room", "--out", "corpus")
    assert boards(corpus) == {"room"} and 110 < len(corpus.identities()) <= 120
    assert len(set(digests(corpus))) == len(digests(corpus))


def test_an_undistorted_copy_elsewhere_is_known_by_its_points_and_another_scene_is_not():
    shutil.copytree("room", "all/first")
    shutil.copytree("room", "all/second")
    for n, photo in enumerate(PHOTOS):
        save(Path(f"all/second/images/view{n}.png"), 255 - photo)
    Room("PINHOLE", seed=3).project(Path("all/third"))
    assert boards(cut("all", "--out", "corpus")) == {"first", "third"}


def test_a_model_without_tracks_is_refused_unless_another_has_its_photos(clean, capsys):
    poses = shutil.copytree("room/sparse/0", Path("room/poses"))
    (poses / "points3D.txt").write_text("")
    (poses / "images.txt").write_text("\n\n".join((poses / "images.txt").read_text().splitlines()[::2]))
    assert digests(cut("room", "--out", "corpus")) == digests(clean)
    assert "has no tracks" in refusal(capsys, poses, "--out", "poses")


def test_a_model_whose_cameras_alone_were_rescaled_is_refused(capsys):
    Path("room/sparse/0/cameras.txt").write_text("1 PINHOLE 120 90 115 115 60 45\n")
    assert "only its cameras rescaled" in refusal(capsys, "room", "--out", "corpus")


@pytest.mark.parametrize("geometry", ["log-polar", "cartesian"])
@pytest.mark.parametrize("wrong", [np.rot90(PHOTOS[2], 2), np.fliplr(PHOTOS[2]), PHOTOS[0], painting(1)])
def test_a_photo_that_did_not_make_the_model_is_named(capsys, wrong, geometry):
    save(Path("room/images/view2.png"), wrong)
    words = "room", "--out", "corpus", "--geometry", geometry
    assert "does not fit room/images/view2.png: " in refusal(capsys, *words)
    assert boards(cut(*words, "--trust-identities")) == {"room"}


@pytest.mark.parametrize("origin", DETECTORS)
@pytest.mark.parametrize("detector", DETECTORS)
def test_a_model_of_either_detector_is_checked_under_either(capsys, origin, detector):
    ROOM.project(Path("own"), detector=origin)
    for n, photo in enumerate(PHOTOS):
        save(Path(f"own/input/view{n}.png"), np.roll(photo, 4, 1))
    words = "own", "--out", "corpus", "--detector", detector
    assert "does not fit own/input/view0.png" in refusal(capsys, *words, "--photos", "own/input")
    Path("own/images").rename("own/renamed")  # so that only the keypoints tell which folder made the model
    assert top1(cut(*words)) > 0.7


def corner_views(project):
    (scene,) = scenes_in(project)
    cutting = Cutting(geometry=Geometry((16, 16), (0.5, 16)), detector="corners", identities=1000)
    views = scene.views(cutting, np.random.default_rng(0), 1)
    return [View(photo, keypoints[labels >= 0], labels[labels >= 0]) for photo, keypoints, labels in views]


def test_a_model_of_corners_gets_their_own_scales():
    first, *_ = corner_views(ROOM.project(Path("own"), detector="corners"))
    found = detect(PHOTOS[0], "corners")
    nearest = np.linalg.norm(first.keypoints[:, None, :2] - found[:, :2], axis=2).argmin(1)
    assert len(set(first.keypoints[:, 2])) > 1 and np.mean(first.keypoints[:, 2] == found[nearest, 2]) > 0.9


def test_a_model_of_sift_gets_the_scales_of_corners_at_each_photos_size():
    """The second photo is so large that the detector reduces it by 1.2."""
    save(Path("room/images/view1.png"), cv2.resize(PHOTOS[1], None, fx=8, fy=8, interpolation=cv2.INTER_CUBIC))
    save(Path("room/images/view2.png"), cv2.resize(PHOTOS[2], None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC))
    views = corner_views(Path("room"))
    for view, reduction in zip(views, [1, 1.2, 1, 1], strict=True):
        assert np.isclose(view.keypoints[:, 2:3], np.multiply(SIGMAS, reduction)).any(1).all()
    assert np.median(views[0].keypoints[:, 2]) == min(SIGMAS)
    for other, zoom, most in (views[2], 2, 0.2), (views[1], 8, 1):
        _, i, j = np.intersect1d(views[0].labels, other.labels, return_indices=True)
        octaves = abs(np.log2(other.keypoints[j, 2] / views[0].keypoints[i, 2] / zoom))
        assert len(i) > 30 and np.median(octaves) < most


@pytest.mark.parametrize("origin", DETECTORS)
def test_distorted_photos_do_not_pass_for_the_undistorted_ones(capsys, origin):
    shutil.rmtree("room")
    ROOM.project(Path("room"), detector=origin)
    lens = Room("SIMPLE_RADIAL")
    lens.camera.params = [230, 120, 90, 0.4]
    for n in range(4):
        save(Path(f"room/input/view{n}.png"), lens.photo(n))
    shutil.rmtree("room/images")
    assert "undistorted" in refusal(capsys, "room", "--out", "corpus")
    assert boards(cut("room", "--out", "corpus", "--trust-identities")) == {"room"}


@pytest.mark.parametrize("spoil", [np.linalg.inv, lambda matrix: np.diag([2, 2, 1]) @ matrix @ np.diag([0.5, 0.5, 1])])
def test_a_homography_that_does_not_fit_is_named(capsys, spoil):
    file = sequence(Path("wall"), turn=20) / "H_1_3"
    np.savetxt(file, spoil(np.loadtxt(file)))
    assert "does not fit wall/3.ppm: " in refusal(capsys, "wall", "--out", "corpus", "--identities", 100)


def test_a_sequences_masks_are_not_its_photos():
    save(sequence(Path("wall")) / "1.png", np.uint8(cv2.GaussianBlur(painting(50), (0, 0), 5) > 128) * 255)
    assert boards(cut("wall", "--out", "corpus")) == {"wall"}


@pytest.mark.parametrize("geometry", ["log-polar", "cartesian"])
def test_a_photo_that_is_a_few_pixels_off_is_named(capsys, geometry):
    save(Path("room/images/view1.png"), np.roll(PHOTOS[1], 4, 1))
    assert "does not fit room/images/view1.png: " in refusal(capsys, "room", "--out", "corpus", "--geometry", geometry)
    assert boards(cut("room", "--out", "corpus", "--geometry", geometry, "--trust-identities")) == {"room"}


def test_homographies_that_are_all_a_few_pixels_off_are_refused(capsys):
    for file in sequence(Path("wall")).glob("H_1_*"):
        np.savetxt(file, np.loadtxt(file) @ [[1, 0, 4], [0, 1, -3], [0, 0, 1]])
    assert "does not fit wall/2.ppm, wall/3.ppm" in refusal(capsys, "wall", "--out", "corpus")


def test_a_split_may_be_given_for_a_source_that_adds_nothing(clean):
    assert digests(cut("room", "room/images", "--out", "corpus", "--split", "train")) == digests(clean)

"""`patchmill cut --masks`, for every kind of scene."""

from pathlib import Path

import numpy as np
import pytest
from cutting import boards, cut, refusal
from photo_scenes import Room, painting, plain_photos, save, save_turned, sequence

from patchmill.features import describe_photos, match_photos
from patchmill.ingest.photos import corpus as cutting
from patchmill.ingest.photos.reading import Photo
from patchmill.ingest.photos.scenes.scene import Scene

RIGHT = np.full((180, 240), 255, np.uint8)
RIGHT[:, :120] = 0


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cut_at(monkeypatch):
    """The upright x of every patch that is cut from a photo itself, and not from a warp."""
    places, patches = [], Scene.patches

    def noting(scene, views, *how):
        for photo, keypoints, _ in views if scene.truth else views[:1]:
            places.extend((photo if isinstance(photo, Photo) else Photo.read(photo)).to_upright(keypoints)[:, 0])
        return patches(scene, views, *how)

    monkeypatch.setattr(Scene, "patches", noting)
    return places


def mask_all(root, masks=Path("masks")):
    for file in [*root.rglob("*.png"), *root.rglob("*.ppm")]:
        save(masks / f"{file.relative_to(root)}.png", RIGHT)


@pytest.mark.parametrize("kind", ["photo", "turned photo", "sequence", "model", "model by its names", "matches"])
def test_nothing_is_cut_on_a_masked_place(cut_at, kind):
    source, flags = Path("source"), []
    if kind == "sequence":
        sequence(source)
    elif kind.endswith("photo"):
        save_turned(source / "a.png", painting(0), 6 if kind == "turned photo" else 1)
    else:
        Room().project(source)
    if kind == "matches":
        describe_photos("pretrained", source, "f.h5")
        match_photos("f.h5", "m.h5")
        flags = "--features", "f.h5", "--matches", "m.h5"
    mask_all(source / "images" if kind == "model by its names" else source)
    corpus = cut(source, "--out", "corpus", "--masks", "masks", *flags)
    assert len(corpus.identities()) >= 30 and len(corpus.confuser_blocks("train")) and min(cut_at) >= 119.5


def test_a_warp_shows_nothing_of_what_is_masked():
    save(Path("source/a.png"), np.where(RIGHT, 150 + painting(0) // 3, painting(0) // 24).astype(np.uint8))
    save(Path("masks/a.png"), np.roll(RIGHT, 10, 1) & RIGHT)
    centres = [
        np.concatenate([corpus[n].patches[..., 0].mean(1) for n in range(len(corpus))])
        for name, flags in (("masked", ["--masks", "masks"]), ("plain", []))
        for corpus in [cut("source", "--out", name, "--identities", 1000, *flags)]
    ]
    assert np.mean(centres[0] < 0.1) == 0 and np.mean(centres[1] < 0.1) > 0.1


def test_masks_among_the_photos_are_not_cut():
    source = plain_photos(Path("source"), [0, 1])
    save(source / "hide/photo 0.png.png", np.where(painting(5) > 60, painting(5), 0).astype(np.uint8))
    assert boards(cut(source, "--out", "corpus", "--masks", source / "hide")) == {"photo 0.png", "photo 1.png"}


def test_a_changed_mask_is_not_taken_from_the_stage(cut_at, monkeypatch):
    save(Path("masks/photo 0.png"), ~RIGHT)
    words = plain_photos(Path("source"), [0]), "--out", "corpus", "--masks", "masks"
    with monkeypatch.context() as patch:
        patch.setattr(cutting, "build", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            cut(*words)
    cut_at.clear()
    save(Path("masks/photo 0.png"), RIGHT)
    cut(*words)
    assert min(cut_at) >= 119.5


@pytest.mark.parametrize("fault", ["shape", "gray"])
def test_a_bad_mask_costs_only_its_photo(capsys, fault):
    save(Path("masks/photo 0.jpg"), RIGHT[:50] if fault == "shape" else painting(3))
    words = plain_photos(Path("source"), [0, 1]), "--out", "corpus", "--masks", "masks"
    assert "masks/photo 0.jpg" in refusal(capsys, *words)
    assert boards(cut(*words, "--skip-bad")) == {"photo 1.png"}

import shutil
from pathlib import Path

import numpy as np
import pytest
from image_sources import assert_pixels, bad_rows, labels_of, noise, said, save
from PIL import Image

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.sources import open_source, outline
from patchmill.ingest.sources.images import hpatches

REAL = Path(__file__).parents[5] / "shared/hpatches/ref.png"
STRIPS = ["ref", "e1", "e2", "e3", "e4", "e5", "h1", "h2", "h3", "h4", "h5", "t1", "t2", "t3", "t4", "t5"]


def sequence(folder, strips=STRIPS, length=3):
    pixels = noise(len(strips), length, 65, 65, seed=length)
    for name, strip in zip(strips, pixels, strict=True):
        save(folder / f"{name}.png", np.vstack(strip))
    return pixels.reshape(-1, 65, 65)


def test_a_folder_of_sequences(tmp_path):
    whole, partial = sequence(tmp_path / "i_dome"), sequence(tmp_path / "v_wall", ["ref", "H2"], length=2)
    save(tmp_path / "v_wall/overview.png", noise(9, 9))
    source = open_source(tmp_path)
    assert labels_of(source.parts[0]) == [("i_dome", 0), ("i_dome", 1), ("i_dome", 2)] * 16
    assert source.parts[1].names == ["ref.png", "ref.png", "H2.png", "H2.png"]
    assert_pixels(source.parts[0], whole)
    assert_pixels(source.parts[1], partial)
    assert source.log_polar is False
    assert "only some strips: v_wall" in said(source)
    assert "v_wall/overview.png" in source.left_out[0]
    assert outline(tmp_path) == ["sequences of 65×65 patches: i_dome, v_wall"]


def test_one_sequence_keeps_its_name_as_the_working_folder(tmp_path, monkeypatch):
    sequence(tmp_path / "i_dome", ["ref"])
    monkeypatch.chdir(tmp_path / "i_dome")
    assert labels_of(open_source(".").parts[0])[0] == ("i_dome", 0)


@pytest.mark.parametrize(("shape", "message"), [((130, 65), "is 130×65.*here 3"), ((195, 64), "is 195×64")])
def test_a_strip_of_another_size_is_named(tmp_path, shape, message):
    sequence(tmp_path)
    save(tmp_path / "h3.png", noise(*shape))
    with pytest.raises(PatchmillError, match=rf"h3\.png {message}"):
        open_source(tmp_path)


@pytest.mark.parametrize("kept", [0, 999])
def test_a_cut_strip_is_bad_rows(tmp_path, kept):
    sequence(tmp_path)
    (tmp_path / "e1.png").write_bytes((tmp_path / "e1.png").read_bytes()[:kept])
    assert list(bad_rows(open_source(tmp_path).parts[0])) == [3, 4, 5]


def test_views_that_are_merely_named_like_strips(tmp_path):
    save(tmp_path / "a/ref.png", noise(64, 64))
    save(tmp_path / "b/t1.png", noise(65, 65))
    assert not hpatches.recognises(tmp_path)


@pytest.mark.skipif(not REAL.exists(), reason="HPatches is not ours to ship; put a ref.png in ../shared/hpatches")
def test_a_real_strip(tmp_path):
    shutil.copy(REAL, tmp_path)
    with Image.open(REAL) as strip:
        patches = [np.asarray(strip.crop((0, top, 65, top + 65)).convert("L")) for top in range(0, strip.height, 65)]
    assert_pixels(open_source(tmp_path).parts[0], patches)

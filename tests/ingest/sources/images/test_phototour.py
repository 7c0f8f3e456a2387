import numpy as np
import pytest
from image_sources import assert_pixels, bad_rows, labels_of, noise, save

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.sources import open_source, outline

PIXELS = noise(530, 64, 64)
POINTS = [row // 3 for row in range(530)]


@pytest.fixture
def scene(tmp_path):
    sheets = np.zeros((3, 1024, 1024), np.uint8)
    for row, patch in enumerate(PIXELS):
        top, left = 64 * (row % 256 // 16), 64 * (row % 16)
        sheets[row // 256, top : top + 64, left : left + 64] = patch
    for number, sheet in enumerate(sheets):
        save(tmp_path / f"liberty/patches{number:04}.bmp", sheet, "BMP")
    (tmp_path / "liberty/info.txt").write_text("".join(f"{point} 0\r\n" for point in POINTS) + "\r\n")
    (tmp_path / "liberty/m50_2_2_0.txt").write_text("0 0 0 2 0 0 0\n4 1 0 529 176 0 0\n")
    return tmp_path / "liberty"


def test_tiles_labels_and_pairs(scene):
    (scene / "patches0001.bmp").rename(scene / "PATCHES0001.BMP")
    source = open_source(scene)
    (part,) = source.parts
    assert_pixels(part, PIXELS)
    assert (labels_of(part), part.names[256]) == (POINTS, "PATCHES0001.BMP")
    assert (source.log_polar, source.local_labels, source.left_out) == (False, True, [])
    assert {name: pairs.tolist() for name, pairs in source.pairs.items()} == {"m50_2_2_0": [[0, 2], [4, 529]]}
    assert outline(scene) == ["3 sheets of 16×16 tiles, each 64×64", "info.txt, m50_2_2_0.txt"]


@pytest.mark.parametrize("kept", [None, 5000])
def test_a_missing_or_cut_sheet_costs_only_its_own_tiles(scene, kept):
    sheet = scene / "patches0001.bmp"
    sheet.write_bytes(sheet.read_bytes()[:kept]) if kept else sheet.unlink()
    assert list(bad_rows(open_source(scene).parts[0])) == list(range(256, 512))


def test_pictures_past_the_end_of_info_txt_are_named(scene):
    (scene / "info.txt").write_text("0 0\n" * 520)
    (scene / "m50_2_2_0.txt").unlink()
    assert open_source(scene).left_out[0].startswith("10 tiles of patches0002.bmp")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("info.txt", "0 0\n" * 800, "800 lines"),
        ("info.txt", "0 0\n" * 512, "512 lines"),
        ("info.txt", "0 0\nx 0\n", "info.txt, line 2"),
        ("info.txt", "", "info.txt is empty"),
        ("info.txt", None, "not the info.txt"),
        ("m50_x.txt", "0 0 0 2 0 0 0\n0 0 0 3 0 0 0\n", "m50_x.txt: patch 3.*point 0"),
        ("m50_x.txt", "0 0 0 530 176 0 0\n", "patch 530"),
        ("m50_x.txt", "0 0 0 2\n", "m50_x.txt, line 1"),
    ],
    ids=range(8),
)
def test_refusals(scene, name, text, message):
    (scene / name).unlink() if text is None else (scene / name).write_text(text)
    with pytest.raises(PatchmillError, match=message):
        open_source(scene)


def test_a_folder_of_scenes_is_not_mistaken_for_identities(scene):
    with pytest.raises(PatchmillError, match=r"give each.*liberty"):
        open_source(scene.parent)

import os
import unicodedata

import numpy as np
import pytest
from image_sources import assert_pixels, bad_rows, labels_of, noise, rows_of, said, save

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.sources import open_source, outline
from patchmill.ingest.sources.images.folder import recognises
from patchmill.ingest.sources.source import ReadOptions
from patchmill.ingest.sources.splits import split_by_path


def tree(root, *names):
    pixels = noise(len(names), 8, 10)
    for name, patch in zip(names, pixels, strict=True):
        save(root / name, patch)
    return pixels


def parts_of(root, **options):
    source = open_source(root, ReadOptions(**options))
    return [(part.file.relative_to(root).as_posix(), labels_of(part)) for part in source.parts]


def test_a_folder_an_identity_in_natural_order(tmp_path):
    names = ["007/1.png", "7/2.png", "7/10.png", "b2/1.png", "b10/1.png", "Confusers/deep/1.png"]
    pixels = tree(tmp_path, *names)
    source = open_source(tmp_path)
    (part,) = source.parts
    assert (part.names, part.shape) == (names, (8, 10))
    assert labels_of(part) == ["007", "7", "7", "b2", "b10", None]
    assert_pixels(part, pixels)
    assert "uint8 PNG" in said(source)
    assert outline(tmp_path)[0] == "6 images: 8×10, uint8 PNG" and "7/ (2)" in outline(tmp_path)[1]


def test_a_littered_tree_reads_as_a_clean_one(tmp_path):
    cafe = unicodedata.normalize("NFD", "café 1")
    pixels = tree(tmp_path, f"{cafe}/a b.PNG", f"{cafe}/no suffix", "zoo/really png.JPG")
    tree(tmp_path, "__MACOSX/zoo/1.png", ".ipynb_checkpoints/1.png", "zoo/._1.png", "zoo/Thumbs.db", ".DS_Store")
    (tmp_path / "zoo/up").symlink_to(tmp_path)
    (tmp_path / "zoo/further up").symlink_to(tmp_path.parent)
    (tmp_path / "alias").symlink_to(tmp_path / "zoo")
    (tmp_path / "empty").mkdir()
    source = open_source(tmp_path)
    assert labels_of(source.parts[0]) == ["café 1", "café 1", "zoo"]
    assert_pixels(source.parts[0], pixels)
    assert not source.left_out


def test_linked_folders_and_undecodable_names_are_read(tmp_path):
    pixels = tree(tmp_path, "elsewhere/1.png", os.fsdecode(b"root/caf\xe9/1.png"))
    (tmp_path / "root/a").symlink_to(tmp_path / "elsewhere")
    (part,) = open_source(tmp_path / "root").parts
    assert labels_of(part) == ["a", "caf\\xe9"]
    assert_pixels(part, pixels)


def test_files_not_taken_are_named(tmp_path):
    tree(tmp_path, "a/1.png", "overview.png")
    (tmp_path / "a/loop").symlink_to("loop")
    for number in range(100):
        (tmp_path / f"a/{number}.txt").write_text("BMW")
    source = open_source(tmp_path)
    assert source.parts[0].rows == 1
    assert "overview.png" in source.left_out[0]
    assert "a/0.txt" in source.left_out[0] and "97 more" in source.left_out[0]


def test_split_folders_are_parts(tmp_path):
    tree(tmp_path, "train/a/1.png", "train/confusers/1.png", "Validation/b/1.png", "confusers/test/1.png")
    assert parts_of(tmp_path) == [("confusers/test", [None]), ("train", ["a", None]), ("Validation", ["b"])]
    source = open_source(tmp_path)
    assert [split_by_path(tmp_path, part.file) for part in source.parts] == ["test", "train", "val"]
    assert source.parts[1].names == ["a/1.png", "confusers/1.png"]


@pytest.mark.parametrize(
    ("names", "parts"),
    [
        (["blob_train/a", "blob_val/a"], [("blob_train", ["a"]), ("blob_val", ["a"])]),
        (["board_a/1", "board_test/1"], [(".", [("board_a", "1")]), ("board_test", [("board_test", "1")])]),
        (["a/train", "a/val"], [("a/train", ["a"]), ("a/val", ["a"])]),
        (["car", "test", "train"], [(".", ["car", "test", "train"])]),
        (["test_001", "test_002"], [(".", ["test_001", "test_002"])]),
        (["b1/7", "b2/7"], [(".", [("b1", "7"), ("b2", "7")])]),
    ],
)
def test_what_the_levels_mean(tmp_path, names, parts):
    tree(tmp_path, *(f"{name}/1.png" for name in names))
    assert parts_of(tmp_path) == parts


def test_uneven_depths_need_a_choice(tmp_path):
    tree(tmp_path, "a/1.png", "a/more/1.png")
    with pytest.raises(PatchmillError, match=r"a/more.*--labels-key 1"):
        open_source(tmp_path)
    assert parts_of(tmp_path, labels_key=("1",)) == [(".", ["a", "a"])]
    with pytest.raises(PatchmillError, match="cannot apply"):
        parts_of(tmp_path, labels_key=("board",))


def test_flags(tmp_path):
    pixels = tree(tmp_path, "a/1.png", "junk/1.png")
    source = open_source(tmp_path, ReadOptions(confusers_key="junk", axes="nwh"))
    assert (labels_of(source.parts[0]), source.parts[0].shape) == (["a", None], (10, 8))
    assert_pixels(source.parts[0], pixels.swapaxes(1, 2))
    for options in ({"confusers_key": "absent"}, {"axes": "hwn"}):
        with pytest.raises(PatchmillError, match=r"--confusers-key|--axes"):
            parts_of(tmp_path, **options)


def test_a_flat_folder_has_no_labels_unless_it_is_named_confusers(tmp_path):
    tree(tmp_path, "flat/1.png", "confusers/1.png")
    assert open_source(tmp_path / "flat").parts[0].labels is None
    assert parts_of(tmp_path / "confusers") == [(".", [None])]


def test_bad_files_are_bad_rows_and_blocks_are_uniform(tmp_path):
    tree(tmp_path, *(f"a/{number}.png" for number in range(8)))
    save(tmp_path / "a/0.png", noise(5, 5))
    save(tmp_path / "a/2.png", noise(8, 10, dtype=np.uint16))
    save(tmp_path / "a/8.png", noise(1, 1025))
    (tmp_path / "a/3.png").write_bytes(b"")
    (tmp_path / "a/4.png").write_bytes((tmp_path / "a/1.png").read_bytes()[:80])
    (tmp_path / "a/9.png").symlink_to("gone.png")
    (part,) = open_source(tmp_path).parts
    assert part.shape == (8, 10)
    reasons = bad_rows(part)
    assert list(reasons) == [3, 4, 8, 9]
    assert all(word in reasons[row] for row, word in {3: "empty", 4: "cut short", 8: "1024", 9: "missing"}.items())
    assert [(row.shape, row.itemsize) for row in rows_of(part)[:3]] == [((5, 5), 1), ((8, 10), 1), ((8, 10), 2)]


def test_opening_looks_at_a_sample_only(tmp_path):
    tree(tmp_path, *(f"{number % 7}/{number}.png" for number in range(300)))
    assert "by a sample of 60:" in said(open_source(tmp_path))


def test_refusals(tmp_path):
    assert not recognises(tmp_path)
    save(tmp_path / "a/photo.png", noise(2, 2000))
    with pytest.raises(PatchmillError, match=r"photo\.png.*2×2000"):
        open_source(tmp_path)
    tree(tmp_path, "d/" * 40 + "1.png")
    with pytest.raises(PatchmillError, match="folders deep"):
        open_source(tmp_path)

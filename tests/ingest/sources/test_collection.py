import io
import json
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from array_files import SAMPLES, patches, read, write_hdf5
from numpy.testing import assert_array_equal
from PIL import Image
from pyarrow import parquet

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.sources import collection, outline

PATCHES = patches(6, 8, 12)


def save(path, label):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, patches=PATCHES[:1], labels=[label])


def image_tree(root):
    for identity in "ab":
        (root / identity).mkdir()
        for view in "12":
            Image.fromarray(patches(8, 8, dtype=np.uint8)).save(root / identity / f"{view}.png")


def test_natural_order_without_litter_or_loops(tmp_path):
    for label, name in enumerate(["f2.npz", "f3/a.npz", "F10.npz", ".hidden/a.npz", "._f2.npz", "__MACOSX/f2.npz"]):
        save(tmp_path / name, label)
    for name in (".DS_Store", "clip.done", "log.txt", "run.log"):
        (tmp_path / name).write_text("nothing")
    (tmp_path / "f3" / "up").symlink_to(tmp_path)
    shutil.copy(tmp_path / "f2.npz", tmp_path / "f2.npz.part")
    shutil.copy(SAMPLES / "frames/_config.jld2", tmp_path)
    for options in ({}, {"patches_key": "patches"}):
        rows = read(tmp_path, **options)
        assert rows.labels == [0, 1, 2]
        assert not rows.source.bad_files
        assert "_config.jld2" in rows.reading
        assert rows.source.left_out == [
            "f2.npz.part: unfinished or a backup, by its name",
            "log.txt: not in a format that Patchmill reads",
        ]


def test_reading_and_outline_stay_short(tmp_path):
    for n in range(60):
        np.savez(tmp_path / f"{n}.npz", **{f"crops{n}": PATCHES}, labels=range(6))
    assert len(read(tmp_path).source.reading) < 25
    assert len(outline(tmp_path)) < 30


def test_files_that_fail_are_listed(tmp_path):
    save(tmp_path / "a.npz", 1)
    (tmp_path / "b.jld2").touch()
    (tmp_path / "c.h5").write_bytes(write_hdf5(tmp_path / "c.h5", patches=PATCHES).read_bytes()[:-100])
    (tmp_path / "d.npy").write_bytes(bytes(100))
    (tmp_path / "e.npz").symlink_to("gone")
    rows = read(tmp_path)
    assert rows.labels == [1]
    assert [file.name for file, _ in rows.source.bad_files] == ["b.jld2", "c.h5", "d.npy", "e.npz"]
    (tmp_path / "a.npz").unlink()
    with pytest.raises(PatchmillError, match=r"b\.jld2 is empty"):
        read(tmp_path)


def test_positions_in_different_files_are_different_identities(tmp_path):
    for name in "ab":
        np.save(tmp_path / name, patches(1, 5, 8, 12))
    rows = read(tmp_path)
    assert rows.labels == [("a.npy", 0)] * 5 + [("b.npy", 0)] * 5
    assert rows.source.local_labels


def test_the_companions_of_a_npy_are_read_once(tmp_path):
    for name, values in {
        "patches": PATCHES,
        "labels": range(6),
        "masks": 1 - PATCHES,
        "confusers": PATCHES[:2],
    }.items():
        np.save(tmp_path / name, values)
    rows = read(tmp_path)
    assert rows.labels == [*range(6), None, None]
    assert_array_equal(rows.masks[:6], 1 - PATCHES)


def test_an_image_tree_with_strays_is_not_claimed(tmp_path):
    image_tree(tmp_path)
    np.save(tmp_path / "means.npy", PATCHES)
    save(tmp_path / "example.npz", 1)
    (tmp_path / "scores.csv").write_text("identity,score\na,1\nb,2\n")
    assert not collection.recognises(tmp_path)


def test_a_list_of_the_images_is_claimed(tmp_path):
    image_tree(tmp_path)
    (tmp_path / "list.csv").write_text("path,label\na/1.png,x\nb/1.png,x\nb/2.png,y\n")
    assert read(tmp_path).labels == ["x", "x", "y"]


def test_photos_beside_the_patches_cut_from_them_are_left_out(tmp_path):
    image_tree(tmp_path)
    np.savez(tmp_path / "cut.npz", patches=PATCHES, labels=range(6))
    assert read(tmp_path).source.left_out == ["4 image files"]


def test_a_corpus_is_not_a_source(tmp_path):
    save(tmp_path / "a.npz", 1)
    save(tmp_path / "corpus" / "b.npz", 2)
    (tmp_path / "corpus" / "manifest.json").write_text(json.dumps({"format": "patchmill-corpus"}))
    assert read(tmp_path).labels == [1]
    with pytest.raises(PatchmillError, match="is a Patchmill corpus already"):
        read(tmp_path / "corpus")


def test_a_folder_of_parquet_files_and_tars(tmp_path):
    parquet.write_table(pa.table({"patch": PATCHES[:2].tolist(), "label": [1, 2]}), tmp_path / "0.parquet")
    np.save(array := io.BytesIO(), PATCHES[2])
    with tarfile.open(tmp_path / "1.tar", "w") as tar:
        for name, content in {"a.npy": array.getvalue(), "a.cls": b"2"}.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    rows = read(tmp_path)
    assert rows.labels == [1, 2, 2]
    assert_array_equal(rows.pixels, PATCHES[:3])

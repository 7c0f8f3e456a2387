"""Files written by Julia itself, against the formula that their pixels follow."""

import json
import re
import shutil

import h5py
import numpy as np
import pytest
from array_files import SAMPLES, SHARED, assert_resumes, read
from h5py import h5d, h5s, h5t

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.sources import outline

needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the full set of JLD2 samples is not in ../shared/jld2")
ROW, COLUMN = np.mgrid[1:65, 1:65]


def expected_in(folder):
    return json.loads((folder / "expected.json").read_text())["files"] if folder.exists() else {}


def formula(n, dtype):
    k = (131 * n + 17 * ROW + 3 * COLUMN + ROW * COLUMN) % 1021
    return (k // 4 if dtype == np.uint8 else k / 1020).astype(dtype)


def number_of(patch):
    """The n of the formula that gives exactly this patch."""
    corner = int(patch[0, 0]) * 4 if patch.dtype == np.uint8 else round(float(patch[0, 0]) * 1020)
    candidates = [(corner + step - 21) * pow(131, -1, 1021) % 1021 for step in range(4)]
    (n,) = [n for n in candidates if np.array_equal(patch, formula(n, patch.dtype))]
    return n


def labelled(expected):
    labels = [tuple(label) if isinstance(label, list) else label for label in expected["labels"]]
    return [*zip(expected["patch_n"], labels, strict=True), *((n, None) for n in expected["confuser_n"])]


FILES = [
    pytest.param(folder / name, expected, id=f"{folder.parent.name}/{name}")
    for folder in (SAMPLES, SHARED)
    for name, expected in expected_in(folder).items()
    if "_config" not in name
]


@pytest.mark.parametrize(("path", "expected"), FILES)
def test_counts_grouping_and_pixels(path, expected):
    rows = read(path)
    numbers = [number_of(patch) for patch in rows.pixels]
    assert dict(zip(numbers, rows.labels, strict=True)) == dict(labelled(expected))
    if "dict_int" not in path.name:
        assert numbers == expected.get("stored_n", expected["patch_n"] + expected["confuser_n"])
    assert len(set(rows.labels) - {None}) == expected["identity_count"]
    fields = [field for label in rows.labels for field in (label if isinstance(label, tuple) else [label])]
    assert {type(field) for field in fields} <= {int, str, type(None)}
    for n, mask in zip(numbers, rows.masks, strict=True):
        if n in expected.get("masked_n", ()):
            np.testing.assert_array_equal(mask, np.clip((44 + n % 8 + ROW // 8 - COLUMN) / 4, 0, 1))
        else:
            assert mask is None or (mask == 1).all()
    assert not rows.source.left_out
    assert rows.source.local_labels == ("vector_per_blob" in path.name)
    assert "cannot be read" not in "\n".join(outline(path))
    if len(numbers) < 15:
        assert_resumes(path)


@needs_shared
def test_the_frames_folder():
    rows = read(SHARED / "frames")
    files = [expected for name, expected in expected_in(SHARED).items() if name.startswith("frames/")]
    assert len(rows.pixels) == 17
    assert dict(zip(map(number_of, rows.pixels), rows.labels, strict=True)) == dict(
        pair for expected in files for pair in labelled(expected)
    )
    assert rows.source.log_polar
    assert not rows.source.bad_files
    assert "_config.jld2" in rows.reading


@needs_shared
def test_groups_declare_their_splits():
    parts = read(SHARED / "variants/nested_groups.jld2").source.parts
    assert [(part.split, part.rows) for part in parts] == [("train", 6), ("val", 3), (None, 2)]


@needs_shared
@pytest.mark.parametrize("key", ["is_confuser", "is_confuser_bits"])
def test_either_flag_vector_marks_confusers(key):
    rows = read(SHARED / "variants/inline_confusers.jld2", confusers_key=key)
    assert [row for row, label in enumerate(rows.labels) if label is None] == [2, 7]
    assert key in rows.reading


def test_a_file_without_patches_is_refused():
    with pytest.raises(PatchmillError, match=r"_config\.jld2 holds no patches.*config_hash"):
        read(SAMPLES / "frames/_config.jld2")


def test_keys_reach_the_fields_of_a_vector_of_structs():
    rows = read(SAMPLES / "variants/vector_of_structs.jld2", patches_key="samples/patch", labels_key=("samples/blob",))
    assert rows.labels[:4] == [7, 3, 7, 12]


def test_compressed_arrays_behind_references(tmp_path):
    path = shutil.copy(SAMPLES / "variants/compressed_shuffle_zstd.jld2", tmp_path)
    with h5py.File(path, "r+") as file:
        names = (b"patches", b"labels")
        struct = h5t.create(h5t.COMPOUND, 16)
        for index, name in enumerate(names):
            struct.insert(name, 8 * index, h5t.STD_REF_OBJ)
        addresses = np.array([tuple(file.id.links.get_info(name).u for name in names)], "u8,u8").reshape(())
        h5d.create(file.id, b"data", struct, h5s.create(h5s.SCALAR)).write(h5s.ALL, h5s.ALL, addresses, struct)
    rows = read(path, patches_key="data/patches", confusers_key="none")
    assert [number_of(patch) for patch in rows.pixels] == list(range(1, 10))
    assert rows.labels[:4] == [7, 3, 7, 12]


def test_unreadable_confusers_never_look_absent(tmp_path):
    stored = bytearray((SAMPLES / "variants/compressed_deflate.jld2").read_bytes())
    with h5py.File(SAMPLES / "variants/compressed_deflate.jld2") as file:
        stored[512 + file.id.links.get_info(b"confusers").u] ^= 0xFF
    (tmp_path / "a.jld2").write_bytes(stored)
    with pytest.raises(PatchmillError, match="confusers cannot be read"):
        read(tmp_path / "a.jld2")


@pytest.mark.parametrize("name", ["split_1ch/val", "variants/compressed_shuffle_zstd", "variants/vector_of_structs"])
@pytest.mark.parametrize("kept", [100, 600, 40_000, -1])
def test_a_truncated_file_is_refused(tmp_path, name, kept):
    (tmp_path / "cut.jld2").write_bytes((SAMPLES / f"{name}.jld2").read_bytes()[:kept])
    with pytest.raises(PatchmillError, match=r"cut\.jld2.*truncated"):
        read(tmp_path / "cut.jld2")


def test_a_flipped_bit_in_deflated_pixels_gives_bad_rows(tmp_path):
    stored = bytearray((SAMPLES / "variants/compressed_deflate.jld2").read_bytes())
    stored[30_000] ^= 1
    (tmp_path / "a.jld2").write_bytes(stored)
    assert read(tmp_path / "a.jld2").bad == list(range(9))


@pytest.mark.parametrize("name", ["split_1ch/val", "variants/vector_of_structs"])
def test_a_zeroed_heap_of_strings_is_refused_without_hanging(tmp_path, name):
    stored = bytearray((SAMPLES / f"{name}.jld2").read_bytes())
    for heap in re.finditer(b"GCOL", bytes(stored)):
        stored[heap.start() + 40 : heap.start() + 100] = bytes(60)
    (tmp_path / "a.jld2").write_bytes(stored)
    with pytest.raises(PatchmillError, match="heap that holds its text is damaged"):
        read(tmp_path / "a.jld2")

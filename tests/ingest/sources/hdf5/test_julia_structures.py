import h5py
import numpy as np
import pytest
from array_files import Struct, assert_resumes, julia_file, patches, read, write_jld2
from numpy.testing import assert_array_equal

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.sources import outline

PATCHES = patches(6, 8, 12)
STACK = PATCHES.transpose(1, 2, 0)
IDS = np.array([5, 5, 9, 9, 9, 2])
A, B, C = (list(PATCHES[rows]) for rows in (slice(0, 2), slice(2, 5), slice(5, 6)))
BY_POSITION = [1, 1, 2, 2, 2, 3]


@pytest.mark.parametrize(
    ("data", "labels"),
    [
        (Struct(inner=Struct(patches=STACK, labels=IDS)), list(IDS)),
        ({"set": {"patches": list(PATCHES), "labels": IDS}, "note": "text"}, list(IDS)),
        ([STACK, IDS], list(IDS)),
        ([Struct(patch=patch, label=int(id)) for patch, id in zip(PATCHES, IDS, strict=True)], list(IDS)),
        ([{"label": int(id), "patch": patch} for patch, id in zip(PATCHES, IDS, strict=True)], list(IDS)),
        ([Struct(id=5, views=A), Struct(id=9, views=B), Struct(id=2, views=C)], list(IDS)),
        ({5: A, 9: B, 2: C}, list(IDS)),
        ({"a": A, "b": B, "c": C}, list("aabbbc")),
        ([A, B, C], BY_POSITION),
        ([[], A, [], B, C], [2, 2, 4, 4, 4, 5]),
        ([[A, B], [C]], BY_POSITION),
        ([STACK[..., :2], STACK[..., 2:5], STACK[..., 5:]], BY_POSITION),
    ],
)
def test_structures_need_no_flags(tmp_path, data, labels):
    path = write_jld2(tmp_path / "a.jld2", data=data)
    rows = read(path)
    assert_array_equal(rows.pixels, PATCHES)
    assert rows.labels == labels
    assert_resumes(path)


def test_keys_reach_into_a_dict_in_a_struct(tmp_path):
    data = Struct(sets={"crops": STACK, "junk": STACK[..., :2], "who": IDS, "frame": IDS + 1})
    path = write_jld2(tmp_path / "a.jld2", data=data)
    rows = read(path, patches_key="data/sets/crops", labels_key=("data/sets/who",), confusers_key="data/sets/junk")
    assert rows.labels == [*IDS, None, None]
    with pytest.raises(PatchmillError, match=r"no key 'data/crops'.*data/sets/crops \(6 × 12 × 8 float32\)"):
        read(path, patches_key="data/crops")


def test_a_dict_of_many_names_is_labels_and_has_a_short_outline(tmp_path):
    path = write_jld2(tmp_path / "a.jld2", blobs={f"b{n}": [PATCHES[n % 6]] for n in range(260)})
    assert read(path).labels == [f"b{n}" for n in range(260)]
    assert outline(path) == [
        "blobs/  Dict",
        "  keys  260 text",
        "  values  260 × 12 × 8 float32, from 260 inner vectors",
    ]


def test_odd_elements_of_a_vector_cost_only_their_rows(tmp_path):
    elements = [PATCHES[0], patches(10, 10), None, PATCHES[3], patches(1025, 5), PATCHES[5]]
    rows = read(write_jld2(tmp_path / "a.jld2", patches=elements, labels=IDS))
    assert rows.bad == [2, 4]
    assert rows.pixels[1].shape == (10, 10)
    assert_array_equal(rows.pixels[5], PATCHES[5])


def test_missing_labels_are_bad_rows(tmp_path):
    assert read(write_jld2(tmp_path / "a.jld2", patches=STACK, labels=[None, "a", "a", None, "b", "b"])).bad == [0, 3]
    union = np.array([(255, 4), (0, 0), (255, 0), (255, 4), (0, 7), (255, 0)], [("mask", "u1"), ("t2", "i8")])
    rows = read(write_jld2(tmp_path / "b.jld2", patches=STACK, labels=union))
    assert (rows.bad, rows.labels) == ([1, 4], [4, None, 0, 4, None, 0])


def test_a_bit_array_is_a_mask(tmp_path):
    valid = PATCHES > 0.5
    words = np.packbits(valid.transpose(0, 2, 1), bitorder="little").view(np.uint64)
    path = write_jld2(tmp_path / "a.jld2", patches=STACK, labels=IDS, words=words)
    with h5py.File(path, "r+") as file:
        kind = [("chunks", h5py.ref_dtype), ("len", "i8"), ("dims", [("1", "i8"), ("2", "i8"), ("3", "i8")])]
        file["masks"] = np.array((file["words"].ref, valid.size, STACK.shape), kind)
    assert_array_equal(read(path, start=1).masks, valid[1:] * 255)


def test_rgb_pixels_become_gray(tmp_path):
    colour = np.zeros(STACK.shape, [(name, [("i", "u1")]) for name in "rgb"])
    colour["g"]["i"] = 200
    rows = read(write_jld2(tmp_path / "a.jld2", patches=colour, labels=IDS))
    assert_array_equal(rows.pixels, np.full(PATCHES.shape, 117, np.uint8), strict=True)


def test_a_cube_is_ambiguous_unless_something_settles_it(tmp_path):
    cube, ids = patches(8, 8, 8), np.arange(8)
    path = write_jld2(tmp_path / "a.jld2", patches=cube, labels=ids)
    with pytest.raises(PatchmillError, match=r"--axes nwh .* or --axes whn"):
        read(path)
    assert_array_equal(read(path, axes="whn").pixels, cube)
    settled = write_jld2(tmp_path / "b.jld2", patches=cube, labels=ids, confusers=cube[:2])
    assert_array_equal(read(settled).pixels, [*cube, *cube[:2]])
    known = write_jld2(tmp_path / "c.jld2", patches=cube, uid="07c", blob_ids=ids)
    assert_array_equal(read(known).pixels, cube.transpose(2, 0, 1))


def test_a_cycle_of_references_is_refused(tmp_path):
    with julia_file(tmp_path / "a.jld2") as file:
        vector = file.create_dataset("patches", (1,), h5py.ref_dtype)
        vector[0] = vector.ref
    with pytest.raises(PatchmillError, match=r"patches cannot be read.*cycle"):
        read(tmp_path / "a.jld2")


def test_deep_nesting_is_refused(tmp_path):
    data = Struct(patches=STACK, labels=IDS)
    for _ in range(40):
        data = Struct(inner=data)
    with pytest.raises(PatchmillError, match="more than 32 levels"):
        read(write_jld2(tmp_path / "a.jld2", data=data))

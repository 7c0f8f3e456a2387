"""A wrapper's fields are not its value. The files in `cases/julia` were written by JLD2.jl; the others imitate them."""

import h5py
import numpy as np
import pytest
from array_files import CASES, Typed, assert_resumes, patches, read, write_jld2
from numpy.testing import assert_allclose, assert_array_equal

from patchmill.ingest import Corpus, ingest
from patchmill.ingest.base.errors import PatchmillError

ROW, COLUMN = np.mgrid[1:17, 1:17]
PATCHES = patches(6, 8, 12)
STACK = PATCHES.transpose(1, 2, 0)
IDS = np.array([5, 5, 9, 9, 9, 2])
ORDER = np.array([4, 0, 5, 2, 2])


@pytest.mark.parametrize(
    ("name", "count"),
    [
        *((f"{name}/train", 40) for name in ("view_shuffled", "view_labels", "collect_eachslice", "permuted")),
        *((f"{name}/train", 40) for name in ("substring_labels", "range_labels", "nt_uuid", "uuid_labels")),
        ("blob_view/train", 32),
        ("view_both/train", 32),
        ("view_both/val", 8),
    ],
)
def test_files_that_julia_wrote(name, count):
    rows = read(CASES / "julia" / f"{name}.jld2", axes="nvwh" if "range" in name else None)
    numbers = [int(patch[0, 0]) for patch in rows.pixels]
    assert sorted(numbers) == list(range(33, 41) if count == 8 else range(1, count + 1))
    shown = ROW / 100 + COLUMN / 10000
    assert_allclose(rows.pixels, [n + (shown.T if "permuted" in name else shown) for n in numbers], atol=1e-5)
    pairs = {(label, (n + 3) // 4) for label, n in zip(rows.labels, numbers, strict=True)}
    assert len(pairs) == len(set(rows.labels)) == count // 4
    if name.startswith(("view", "range", "substring")):
        assert all(label in (number, f"b{number}") for label, number in pairs)


def test_a_label_of_128_bits_reaches_the_corpus(tmp_path):
    ingest(CASES / "julia/uuid_labels", tmp_path / "corpus")
    corpus = Corpus(tmp_path / "corpus")
    labels = {corpus.label(n) for n in corpus.identities().tolist()}
    assert labels == set(read(CASES / "julia/uuid_labels").labels)
    assert max(labels) > 2**64


def span(start, stop):
    return Typed("Base.UnitRange", start=start, stop=stop)


def whole(length):
    return Typed("Base.Slice", indices=Typed("Base.OneTo", stop=length))


def view(parent, *indices):
    indices = Typed("Core.Tuple", **{str(n): index for n, index in enumerate(indices, 1)})
    return Typed("Base.SubArray", parent=parent, indices=indices, offset1=0, stride1=1)


def permuted(parent, *order):
    return Typed("Base.PermutedDimsArrays.PermutedDimsArray", order, parent=parent)


def each_slice(parent, axis):
    return Typed("Base.Slices", parent=parent, slicemap=Typed("Core.Tuple", **{str(axis): 1}))


def patches_of(parent, rows):
    return view(parent, whole(8), whole(12), rows)


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        (patches_of(STACK, ORDER + 1), PATCHES[ORDER]),
        (patches_of(STACK, Typed("Base.StepRange", start=6, step=-2, stop=2)), PATCHES[::-2]),
        (view(STACK, span(2, 7), np.arange(12, 0, -1), ORDER + 1), PATCHES[ORDER, 1:7, ::-1]),
        (view(np.stack([STACK * 0, STACK], 2), whole(8), whole(12), 2, span(2, 4)), PATCHES[1:4]),
        (view(PATCHES[..., :8], ORDER + 1, whole(8), whole(8)), PATCHES[ORDER, :, :8]),
        (permuted(PATCHES, 2, 3, 1), PATCHES),
        (patches_of(permuted(PATCHES, 2, 3, 1), ORDER + 1), PATCHES[ORDER]),
        (permuted(patches_of(STACK, ORDER + 1), 2, 1, 3), PATCHES[ORDER].transpose(0, 2, 1)),
        (each_slice(STACK, 3), PATCHES),
        (each_slice(PATCHES[:, :6, :6], 1), PATCHES[:, :6, :6]),
        (view(each_slice(STACK, 3), ORDER + 1), PATCHES[ORDER]),
        (view(list(PATCHES), ORDER + 1), PATCHES[ORDER]),
        ([Typed("LinearAlgebra.Adjoint", parent=patch.T) for patch in PATCHES], PATCHES),
        ([PATCHES[0], Typed("LinearAlgebra.Transpose", parent=PATCHES[1].T)], PATCHES[:2]),
    ],
)
def test_patches_read_as_julia_shows_them(tmp_path, stored, shown):
    labels = span(1, len(shown))
    path = write_jld2(tmp_path / "a.jld2", data=Typed("Core.NamedTuple", patches=stored, labels=labels))
    rows = read(path)
    assert_array_equal(rows.pixels, shown)
    assert rows.labels == list(range(1, len(shown) + 1))
    assert_resumes(path)


@pytest.mark.parametrize("chunks", [(6, 12, 8), (2, 12, 8)])
def test_a_shuffled_view_of_a_compressed_array(tmp_path, chunks):
    path = write_jld2(tmp_path / "a.jld2", patches=patches_of(STACK, ORDER + 1), labels=IDS[ORDER])
    with h5py.File(path, "r+") as file:
        struct = file["patches"][()]
        struct["parent"] = file.create_dataset("_types/packed", data=STACK.T, chunks=chunks, compression="gzip").ref
        file["patches"][()] = struct
    assert_array_equal(read(path).pixels, PATCHES[ORDER])


def twice_precise(value):
    return Typed("Base.TwicePrecision", hi=value, lo=0.0)


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        (view(np.array(list("abcdef"), h5py.string_dtype()), np.arange(6, 0, -1)), list("fedcba")),
        (view(span(11, 20), span(3, 8)), range(13, 19)),
        (view(np.stack([IDS + 1, IDS]), 2, whole(6)), IDS),
        (view([Typed("Main.Key", board="a", blob=int(n)) for n in IDS], span(1, 6)), [("a", n) for n in IDS]),
        (Typed("LinearAlgebra.Adjoint", parent=IDS), IDS),
        (Typed("Base.OneTo", stop=6), range(1, 7)),
        (Typed("Base.LinRange", start=2.0, stop=12.0, len=6, lendiv=5), range(2, 13, 2)),
        (Typed("Base.StepRangeLen", ref=twice_precise(4.0), step=twice_precise(2.0), len=6, offset=2), range(2, 13, 2)),
        (Typed("Base.SubString", string="é_07c.png", offset=3, ncodeunits=3), ["07c"] * 6),
        (Typed("Main.Labels", board=IDS, blob=IDS + 1), [(n, n + 1) for n in IDS]),
        ([Typed("Theirs.Key", a="x", b=int(n)) for n in IDS], [("x", n) for n in IDS]),
    ],
)
def test_labels_read_as_julia_shows_them(tmp_path, stored, shown):
    assert read(write_jld2(tmp_path / "a.jld2", patches=STACK, labels=stored), axes="nwh").labels == list(shown)


def test_views_of_flags_and_of_nothing(tmp_path):
    words = np.array([0b1100], np.uint64)
    bits = Typed("Base.BitArray", chunks=words, len=8, dims=Typed("Core.Tuple", **{"1": 0}))
    flags, none = view(bits, span(3, 8)), patches_of(STACK, span(1, 0))
    path = write_jld2(tmp_path / "a.jld2", patches=STACK, labels=IDS, is_confuser=flags, confusers=none)
    assert read(path).labels == [None, None, 9, 9, 9, 2]


OFFSET = Typed("OffsetArrays.OffsetArray", parent=STACK, offsets=Typed("Core.Tuple", **{"1": 1}))
CATEGORIES = Typed("CategoricalArrays.CategoricalArray", refs=IDS, pool=np.arange(9))


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ({"patches": OFFSET}, "OffsetArray"),
        ({"patches": patches_of(OFFSET, span(1, 6))}, "SubArray of a OffsetArrays.OffsetArray"),
        ({"patches": patches_of(STACK, ORDER.reshape(5, 1))}, "SubArray with an index"),
        ({"patches": [Typed("Base.ReshapedArray", parent=patch) for patch in PATCHES]}, "ReshapedArray"),
        ({"patches": Typed("Main.Masked", parent=STACK, mask=IDS)}, "Main.Masked"),
        ({"x": Typed("Main.Shuffled", data=STACK, rows=IDS)}, "Main.Shuffled"),
        ({"patches": STACK, "confusers": OFFSET}, "OffsetArray"),
        ({"patches": STACK, "labels": CATEGORIES}, "CategoricalArray"),
        ({"patches": STACK, "split": CATEGORIES}, "CategoricalArray"),
        ({"patches": STACK, "labels": Typed("FillArrays.Fill", value=1, length=6)}, "Fill"),
    ],
)
def test_other_wrappers_are_refused_by_name(tmp_path, values, name):
    with pytest.raises(PatchmillError, match=rf"{name}.*collect"):
        read(write_jld2(tmp_path / "a.jld2", **{"labels": IDS, **values}))


def test_a_wrapper_that_is_not_needed_does_no_harm(tmp_path):
    path = write_jld2(tmp_path / "a.jld2", patches=STACK, labels=IDS, preview=OFFSET, camera=CATEGORIES)
    assert read(path).labels == list(IDS)


def test_keys_reach_into_a_struct_whose_names_do_not_tell(tmp_path):
    path = write_jld2(tmp_path / "a.jld2", data=Typed("Main.Set", data=STACK, who=IDS))
    assert read(path, patches_key="data/data", labels_key=("who",)).labels == list(IDS)
    with pytest.raises(PatchmillError, match="name its fields as the keys"):
        read(path, patches_key="data")


def test_indices_outside_the_parent_are_refused(tmp_path):
    with pytest.raises(PatchmillError, match="outside its parent"):
        read(write_jld2(tmp_path / "a.jld2", patches=patches_of(STACK, ORDER), labels=IDS))

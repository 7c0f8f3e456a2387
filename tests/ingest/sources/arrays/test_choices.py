"""Keys, axes and labels are chosen alike in every container; these tests use .npz."""

import numpy as np
import pytest
from array_files import assert_resumes, patches, read
from numpy.testing import assert_allclose, assert_array_equal

from patchmill.ingest.base.errors import PatchmillError

PATCHES = patches(6, 8, 12)
IDS = [5, 5, 9, 9, 9, 2]


@pytest.fixture
def saved(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "a.npz", **arrays)
        return tmp_path / "a.npz"

    return save


def test_untelling_names_work_where_there_is_one_choice(saved):
    rows = read(saved(arr_0=PATCHES, arr_1=IDS, homographies=np.zeros((6, 3, 3)), score=np.ones(6)))
    assert rows.labels == IDS
    assert "labels: arr_1" in rows.reading
    assert not rows.source.left_out


def test_several_candidates_are_refused_with_the_flags(saved):
    path = saved(left=PATCHES, right=PATCHES + 1, who=IDS, frame=range(6))
    with pytest.raises(PatchmillError, match=r"several arrays could be the patches: left .*, right .*--patches-key"):
        read(path)
    with pytest.raises(PatchmillError, match=r"who .*, frame .* could each label right.*--labels-key"):
        read(path, patches_key="right")
    rows = read(path, patches_key="right", labels_key=("frame", "who"))
    assert rows.labels == list(enumerate(IDS))
    assert rows.source.left_out == ["left (6 × 8 × 12 float32)"]


def test_splits_in_the_names_of_arrays(saved):
    path = saved(x_train=PATCHES[:4], y_train=IDS[:4], x_test=PATCHES[4:], y_test=IDS[4:], test_confusers=PATCHES[:1])
    rows = read(path)
    assert [(part.split, part.rows) for part in rows.source.parts] == [("train", 4), ("test", 2), ("test", 1)]
    assert rows.labels == [*IDS, None]
    assert read(path, patches_key="x_train").labels == IDS[:4]
    with pytest.raises(PatchmillError, match="another split"):
        read(path, labels_key=("y_train",))


def test_a_groups_key_takes_all_that_is_in_it(saved):
    path = saved(**{"a/patches": PATCHES[:4], "a/labels": IDS[:4], "b/patches": PATCHES[4:], "b/labels": IDS[4:]})
    with pytest.raises(PatchmillError, match="several arrays could be the patches"):
        read(path)
    assert read(path, patches_key="/").labels == IDS
    assert read(saved(anna=PATCHES[:2], bert=PATCHES[2:3]), patches_key="/").labels == ["anna", "anna", "bert"]


@pytest.mark.parametrize(
    ("stored", "axes"),
    [
        (PATCHES[:, None], None),
        (PATCHES[..., None], None),
        (PATCHES.transpose(1, 2, 0), None),
        (PATCHES.transpose(0, 2, 1), "nwh"),
        (PATCHES.transpose(1, 0, 2), "hnw"),
    ],
)
def test_axis_orders(saved, stored, axes):
    assert_array_equal(read(saved(patches=stored, labels=IDS), axes=axes).pixels, PATCHES)


@pytest.mark.parametrize("axes", ["nhh", "nchw", "xyz", "hw"])
def test_wrong_axes_are_refused(saved, axes):
    with pytest.raises(PatchmillError, match="--axes"):
        read(saved(patches=PATCHES), axes=axes)


def test_a_label_count_that_equals_a_side_is_still_a_mismatch(saved):
    with pytest.raises(PatchmillError, match="6 patches, but labels is 8"):
        read(saved(patches=patches(6, 8, 8), labels=range(8)))


@pytest.mark.parametrize("axis", [1, 3])
def test_channels(saved, axis):
    rows = read(saved(patches=np.stack([PATCHES, 1 - PATCHES], axis), labels=IDS))
    assert_array_equal(rows.pixels, PATCHES)
    assert_array_equal(rows.masks, 1 - PATCHES)
    colour = patches(4, 6, 8, 12, dtype=np.uint8)
    rows = read(saved(patches=np.stack(colour, axis), labels=IDS))
    assert rows.pixels[0].dtype == np.uint8
    assert_allclose(rows.pixels, np.tensordot([0.299, 0.587, 0.114], colour[:3], 1), atol=0.51)


@pytest.mark.parametrize(
    ("dtype", "valid"), [(bool, 1), (np.uint8, 1), (np.uint8, 255), (np.int64, 1), (np.int64, 255)]
)
def test_binary_masks_are_full_scale(saved, dtype, valid):
    rows = read(saved(patches=PATCHES, mask=((PATCHES > 0.5) * valid).astype(dtype)))
    assert_array_equal(rows.masks, (PATCHES > 0.5) * 255)
    assert rows.source.parts[0].masked


def test_identities_by_views(saved):
    stored = patches(2, 5, 8, 12)
    rows = read(saved(patches=stored))
    assert_array_equal(rows.pixels, stored.reshape(10, 8, 12))
    assert rows.labels == [0] * 5 + [1] * 5
    assert rows.source.local_labels
    assert_resumes(saved(patches=stored))
    assert read(saved(patches=stored, labels=["a", "b"])).labels == list("aaaaabbbbb")
    assert read(saved(patches=stored[:, :3], labels=IDS)).labels == IDS
    assert read(saved(patches=stored[:, :2]), axes="nvhw").labels == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("stored", "labels"),
    [
        (np.array(IDS, np.float16), IDS),
        (np.array(IDS, ">i2")[:, None], IDS),
        (np.array(IDS, np.uint64) + np.uint64(2**63), [id + 2**63 for id in IDS]),
        (np.array(["é", "../x", "é", "b", "b", "b"]), ["é", "../x", "é", "b", "b", "b"]),
        (np.array([b"\xff", b"\xfe", b"a", b"a", b"ab", b"ab"]), ["\\xff", "\\xfe", "a", "a", "ab", "ab"]),
        (np.array([range(6), IDS]).T, list(enumerate(IDS))),
        (np.array([range(6), IDS]), list(enumerate(IDS))),
        (np.array(list(enumerate(IDS)), "i4,i8"), list(enumerate(IDS))),
        ([0, -1, 0, 3, -1, 3], [0, None, 0, 3, None, 3]),
    ],
)
def test_kinds_of_label(saved, stored, labels):
    rows = read(saved(patches=PATCHES, labels=stored))
    assert repr(rows.labels) == repr(labels)
    assert len(rows.source.parts[0].labels.values) == len(set(labels) - {None})


def test_missing_labels_are_bad_rows_unless_flagged_as_confusers(saved):
    labels = [np.nan, 1, 1, np.nan, np.nan, 2]
    assert read(saved(patches=PATCHES, labels=labels)).bad == [0, 3, 4]
    assert read(saved(patches=PATCHES, labels=labels), start=4).bad == [0]
    rows = read(saved(patches=PATCHES, labels=labels, junk=np.arange(6) >= 4), confusers_key="junk")
    assert (rows.bad, rows.labels[4:]) == ([0, 3], [None, None])


def test_negative_labels_can_be_kept(saved):
    assert read(saved(patches=PATCHES, labels=range(-3, 3)), confusers_key="none").labels == list(range(-3, 3))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"labels": [1, 1, 2.5, 3, 3, 3]}, "row 2: labels holds 2.5: a label is"),
        ({"labels": np.full(6, 2**32 - 1, "u4").view("U1")}, "labels cannot be read"),
        ({"labels": ["a"] * 5 + ["x" * 5000]}, "row 5"),
        ({"labels": IDS, "confusers": [3, 4, 5, 0, 0, 0]}, "confusers holds 3: it is neither true nor false"),
        ({"labels": IDS, "is_confuser": [True]}, "6 patches, but is_confuser is 1"),
    ],
)
def test_bad_columns_are_refused(saved, arrays, message):
    with pytest.raises(PatchmillError, match=message):
        read(saved(patches=PATCHES, **arrays))


def test_many_labels_across_slices(saved, monkeypatch):
    monkeypatch.setattr("patchmill.ingest.sources.arrays.flat.BLOCK_BYTES", 512)
    rng = np.random.default_rng(0)
    boards, blobs = rng.integers(30, size=2000).astype(str), rng.integers(9, size=2000)
    rows = read(saved(patches=np.zeros((2000, 5, 5), np.uint8), board=boards, blob=blobs))
    assert rows.labels == list(zip(boards.tolist(), blobs.tolist(), strict=True))


@pytest.mark.parametrize(("views", "labels"), [(2, range(6)), (3, range(6)), (4, range(6)), (2, [0, 1] * 3)])
def test_views_that_were_taken_for_channels_get_a_warning(tmp_path, views, labels):
    def logged(labels, **options):
        np.savez(tmp_path / "a.npz", patches=patches(6, views, 8, 8), labels=labels)
        return read(tmp_path / "a.npz", **options).source.parts[0].warnings

    assert "--axes nvhw" in logged(labels)[0]
    assert not logged(labels, axes="nchw")
    assert not logged(IDS)

import numpy as np
import pytest
from array_files import assert_resumes, patches, read
from numpy.testing import assert_array_equal

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.sources import outline
from patchmill.ingest.sources.arrays import flat

PATCHES = patches(6, 8, 12)
IDS = [5, 5, 9, 9, 9, 2]


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("stored", [PATCHES, np.asfortranarray(PATCHES), PATCHES.astype(">f4")])
def test_every_way_of_saving_streams_in_slices(tmp_path, monkeypatch, save, stored):
    monkeypatch.setattr(flat, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(flat, "GATHER_BYTES", 1600)
    with (tmp_path / "no suffix").open("wb") as file:
        save(file, stored)
    rows = read(tmp_path / "no suffix")
    assert_array_equal(rows.pixels, PATCHES, strict=True)
    assert rows.source.parts[0].labels is None
    assert len(list(rows.source.parts[0].read(0))) > 1
    assert_resumes(tmp_path / "no suffix")


@pytest.mark.parametrize(
    ("own", "beside"),
    [("patches", "labels"), ("crops", "labels"), ("a", "a_labels"), ("X_train", "y_train"), ("val_patches", "val_ids")],
)
def test_labels_beside_a_npy(tmp_path, own, beside):
    np.save(tmp_path / own, PATCHES)
    np.save(tmp_path / beside, IDS)
    rows = read(tmp_path / f"{own}.npy")
    assert rows.labels == IDS
    assert f"labels: {beside}.npy" in rows.reading
    assert outline(tmp_path / f"{own}.npy") == [f"{own}.npy  6 × 8 × 12 float32", f"{beside}.npy  6 int64"]


def test_plain_labels_are_not_given_to_one_of_two_stacks(tmp_path):
    for name, values in {"a": PATCHES, "b": PATCHES, "labels": IDS}.items():
        np.save(tmp_path / name, values)
    assert read(tmp_path / "a.npy").source.parts[0].labels is None


def test_keys_name_files(tmp_path):
    for name, values in {"a": PATCHES, "who": IDS, "where": range(6), "junk": PATCHES[:1]}.items():
        np.save(tmp_path / name, values)
    rows = read(tmp_path / "a.npy", labels_key=("where.npy", "who"), confusers_key=str(tmp_path / "junk.npy"))
    assert rows.labels == [*enumerate(IDS), None]
    confusers = rows.source.parts[1]
    assert (confusers.file, confusers.key) == (tmp_path / "a.npy", "junk.npy")
    assert confusers.other_files() == [tmp_path / "junk.npy"]
    with pytest.raises(PatchmillError, match=r"must name a \.npy file"):
        read(tmp_path / "a.npy", labels_key=("absent",))


def test_an_array_of_records(tmp_path):
    records = np.array(list(zip(IDS, PATCHES, strict=True)), [("label", "i2"), ("patch", "f4", (8, 12))])
    np.save(tmp_path / "a.npy", records)
    rows = read(tmp_path / "a.npy")
    assert_array_equal(rows.pixels, PATCHES)
    assert rows.labels == IDS


def test_pickles_are_never_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.array([PATCHES, None], object))
    np.savez(tmp_path / "b.npz", patches=PATCHES, labels=np.array(IDS, object))
    for name in ("a.npy", "b.npz"):
        with pytest.raises(PatchmillError, match="pickled"):
            read(tmp_path / name)


@pytest.mark.parametrize("save", [np.save, np.savez_compressed])
@pytest.mark.parametrize("kept", [60, 1000, -1])
def test_a_truncated_file_is_refused(tmp_path, save, kept):
    with (tmp_path / "cut").open("wb") as file:
        save(file, PATCHES)
        file.truncate(kept % file.tell())
    with pytest.raises(PatchmillError, match=r"cut .*(truncated|damaged)"):
        read(tmp_path / "cut")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_flipped_bit_in_an_archive_gives_bad_rows(tmp_path, save):
    save(tmp_path / "a.npz", patches=patches(20, 64, 64))
    stored = bytearray((tmp_path / "a.npz").read_bytes())
    stored[200_000] ^= 1
    (tmp_path / "a.npz").write_bytes(stored)
    assert read(tmp_path / "a.npz").bad

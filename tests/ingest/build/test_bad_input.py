"""Bad input is named, or skipped and listed; it is never stored."""

import json
import re
import tarfile
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import assert_faithful, files_of, flip_bit, floats, save_npz, values_of, views_by_label
from image_sources import noise, npy, save

from patchmill.ingest import Corpus, PatchmillError, ingest
from patchmill.ingest.build import plan
from patchmill.ingest.sources import open_source
from patchmill.ingest.sources.arrays import flat
from patchmill.ingest.sources.survey import survey


@pytest.fixture
def out(tmp_path):
    return tmp_path / "corpus"


def skipped_in(out):
    return [json.loads(line) for line in (out / "skipped-g000.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("key", ["patches", "confusers", "masks"])
def test_a_pixel_that_is_not_finite_is_named(tmp_path, out, key, value):
    arrays = {name: floats(300, 64, 64) for name in {"patches", key}}
    arrays[key][290, 5, 6] = value
    source = save_npz(tmp_path / "a.npz", labels=np.arange(300) % 3, **arrays)
    where = "confusers" if key == "confusers" else "patches"
    with pytest.raises(PatchmillError, match=rf"a\.npz, {where}, row 290: .*NaN or infinite.*--skip-bad"):
        ingest(source, out)
    with pytest.raises(PatchmillError, match="unfinished"):
        Corpus(out)


def test_skipped_rows_are_listed_and_the_rest_is_kept(tmp_path, out, caplog):
    patches = floats(8, 8, 8)
    patches[[0, 1, 5]] = np.nan
    corpus = ingest(save_npz(tmp_path / "a.npz", patches), out, skip_bad=True, shard_size=1)
    assert views_by_label(corpus) == {1: 2, 2: 1, 3: 2}
    assert skipped_in(out) == [
        {"source": 0, "file": "a.npz", "key": "patches", "row": row, "reason": "a pixel is NaN or infinite"}
        for row in (0, 1, 5)
    ]
    assert corpus.manifest.skipped == 3
    assert "skipped 3 bad" in caplog.text
    assert_faithful(corpus, tmp_path / "a.npz", skipped=3)


def test_nothing_but_bad_rows_is_no_corpus(tmp_path, out):
    with pytest.raises(PatchmillError, match="every patch was bad"):
        ingest(save_npz(tmp_path / "a.npz", np.full((2, 8, 8), np.nan)), out, skip_bad=True)


@pytest.mark.parametrize("kind", ["npz", "parquet"])
def test_rows_without_a_label_are_no_confusers(tmp_path, out, kind):
    source, patches, labels = tmp_path / f"a.{kind}", floats(5, 8, 8), [1, np.nan, 1, -1, np.nan]
    if kind == "npz":
        save_npz(source, patches, labels)
    else:
        pq.write_table(pa.table({"patch": patches.tolist(), "label": labels}), source)
    found = survey(open_source(source))
    assert (found.patches, found.confusers, found.unlabelled) == (2, 1, 2)
    with pytest.raises(PatchmillError, match="row 1: its label is"):
        ingest(source, out)
    corpus = ingest(source, out, skip_bad=True)
    assert corpus.manifest.counts() == {"patches": 2, "identities": 1, "confusers": 1}
    assert_faithful(corpus, source, skipped=2)


def test_a_late_mask_is_never_dropped_silently(tmp_path, out):
    cells = [npy(patch) for patch in floats(200, 8, 8)]
    cells[199] = npy(floats(2, 8, 8))
    pq.write_table(pa.table({"patch": cells, "label": np.arange(200) % 5}), tmp_path / "a.parquet")
    with pytest.raises(PatchmillError, match="row 199: it has a validity mask"):
        ingest(tmp_path / "a.parquet", out)
    assert_faithful(ingest(tmp_path / "a.parquet", out, skip_bad=True), tmp_path / "a.parquet", skipped=1)


def test_mixed_sizes_are_refused_skipped_or_resized(tmp_path, out):
    for row in range(4):
        save(tmp_path / f"crops/{row % 2}/{row}.png", noise(12 if row == 3 else 8, 8, seed=row))
    with pytest.raises(PatchmillError, match=r"1/3\.png.*12×8 where 8×8 is needed \(--size"):
        ingest(tmp_path / "crops", out)
    assert ingest(tmp_path / "crops", out, skip_bad=True).views.sum() == 3
    assert skipped_in(out)[0]["file"] == "crops/1/3.png"
    assert ingest(tmp_path / "crops", tmp_path / "resized", size=8).views.sum() == 4


def test_counts_that_differ_are_refused(tmp_path, out):
    with pytest.raises(PatchmillError, match=r"a\.npz: patches holds 6 patches, but labels is 5"):
        ingest(save_npz(tmp_path / "a.npz", floats(6, 8, 8), np.arange(5)), out)


@pytest.mark.parametrize("kept", [0, 700])
def test_a_cut_file_in_a_folder(tmp_path, out, kept):
    whole = save_npz(tmp_path / "in/a.npz", floats(4, 8, 8))
    (tmp_path / "in/b.npz").write_bytes(whole.read_bytes()[:kept])
    with pytest.raises(PatchmillError, match=r"b\.npz.*--skip-bad"):
        ingest(tmp_path / "in", out)
    assert ingest(tmp_path / "in", out, skip_bad=True).views.sum() == 4
    assert [entry["file"] for entry in skipped_in(out)] == ["in/b.npz"]


def damaged_npz(path, patches):
    save_npz(path, patches, np.arange(len(patches)) % 2)
    with zipfile.ZipFile(path) as archive:
        flip_bit(path, archive.getinfo("patches.npy").header_offset + 1000)


def damaged_hdf5(path, patches):
    """Stored blocks of deflate inflate without complaint, up to the checksum."""
    with h5py.File(path, "w") as file:
        file["labels"] = np.arange(len(patches)) % 2
        stack = file.create_dataset("patches", data=patches, chunks=patches.shape, compression=0)
        offset = stack.id.get_chunk_info(0).byte_offset
    flip_bit(path, offset + 1000)


@pytest.mark.parametrize(("name", "write"), [("b.npz", damaged_npz), ("b.h5", damaged_hdf5)])
def test_a_stream_that_fails_at_its_end_gives_none_of_its_rows(tmp_path, out, monkeypatch, name, write):
    monkeypatch.setattr(flat, "BLOCK_BYTES", 20_000)
    save_npz(tmp_path / "in/a.npz", sound := floats(4, 64, 64))
    write(tmp_path / "in" / name, noise(70, 64, 64))
    with pytest.raises(PatchmillError, match=re.escape(name)):
        ingest(tmp_path / "in", out)
    corpus = ingest(tmp_path / "in", out, skip_bad=True)
    np.testing.assert_allclose(values_of(corpus), sound, atol=1 / 500)
    assert [(entry["file"], entry["row"]) for entry in skipped_in(out)] == [(f"in/{name}", row) for row in range(70)]
    assert_faithful(corpus, tmp_path / "in", skipped=70)


def test_a_label_never_becomes_a_path(tmp_path, out):
    labels = ["../x", "a/b.c", "..\\y", 'é\n"', "x" * 300]
    source = save_npz(tmp_path / "a.npz", floats(5, 8, 8), labels)
    corpus = ingest(source, out)
    assert set(views_by_label(corpus)) == set(labels)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.npz", "corpus"]
    with tarfile.open(out / corpus.manifest.shards[0].tar) as tar:
        assert all(re.fullmatch(r"\d{9}\.[a-z.]+", name) for name in tar.getnames())


def test_an_identity_past_the_limit_is_refused_before_reading(tmp_path, out, monkeypatch):
    monkeypatch.setattr(plan, "MAX_DECODED_BYTES", 300)
    with pytest.raises(PatchmillError, match=r"identity 3 has 6 views, past the limit"):
        ingest(save_npz(tmp_path / "a.npz", floats(6, 8, 8), [3] * 6), out)
    assert not out.exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"pixels": "int8"}, "choose from uint8"),
        ({"size": 0}, "--size"),
        ({"size": 5000}, "--size"),
        ({"shard_size": 0}, "--shard-size"),
        ({"workers": 0}, "--workers"),
        ({"append": True, "overwrite": True}, "exclude each other"),
        ({"append": True}, "does not exist"),
    ],
)
def test_wrong_flags_are_refused(tmp_path, out, flags, message):
    with pytest.raises(PatchmillError, match=message):
        ingest(save_npz(tmp_path / "a.npz", floats(2, 8, 8)), out, **flags)
    assert not out.exists()


def test_wrong_places_are_refused(tmp_path, out):
    source = save_npz(tmp_path / "in/a.npz", floats(2, 8, 8))
    before = files_of(tmp_path)
    with pytest.raises(PatchmillError, match="given twice"):
        ingest([source, source], out)
    with pytest.raises(PatchmillError, match="inside the source"):
        ingest(source.parent, source.parent / "corpus")
    assert files_of(tmp_path) == before

"""The corpus as other tools and later releases see it."""

import io
import json
import pickle
import shutil
import tarfile
from pathlib import Path

import lz4.block
import numpy as np
import pyarrow as pa
import pytest
import webdataset
from corpora import assert_faithful, files_of, floats, in_source_order, save_blobs, save_npz, views_by_label
from numpy.testing import assert_array_equal
from track_files import CLIPS, REFERENCES, ROWS, rows_of, save_tracks

from patchmill.ingest import Corpus, PatchmillError, ingest
from patchmill.ingest.corpus import bundle
from patchmill.ingest.corpus.manifest import digest_of
from patchmill.ingest.corpus.verify import rebuild_indexes, verify

VERSION_1 = Path(__file__).parents[2] / "data" / "corpus-v1"
VERSION_2 = VERSION_1.with_name("corpus-v2")


@pytest.fixture
def source(tmp_path):
    return save_blobs(tmp_path / "a.h5", side=64, channels=2, confusers=70)


def tars_of(corpus):
    return [corpus.path / shard.tar for shard in corpus.manifest.shards]


def test_stock_webdataset_reads_the_shards(tmp_path, source):
    corpus = ingest(source, tmp_path / "corpus", shard_size=100_000)
    assert len(tars_of(corpus)) > 3
    stock = webdataset.WebDataset(list(map(str, tars_of(corpus))), shardshuffle=False).decode()
    for theirs, ours in zip(stock, corpus, strict=True):
        assert theirs["__key__"] == ours.key
        assert (theirs["json"]["identity"], theirs["json"]["split"]) == (ours.label and list(ours.label), "train")
        for member in "pixels", "range", "mask":
            assert_array_equal(theirs[f"{member}.npy"], getattr(ours, member), strict=True)


@pytest.mark.parametrize("compress", [None, "lz4"])
def test_the_bytes_do_not_depend_on_how_many_samples_are_written_at_once(tmp_path, monkeypatch, compress):
    patches = floats(60, 2, 24, 24)
    patches[7:, 1] = 1  # so that only some samples have a mask
    labels = [f'{n % 25}, {{"": 0}}, é' for n in range(60)]
    first, second = (save_npz(tmp_path / f"{n}.npz", patches[n::2], labels[n::2]) for n in range(2))
    for size in 1, 30_000, 2**22:
        monkeypatch.setattr(bundle, "BUNDLE_BYTES", size)
        ingest(first, tmp_path / str(size), compress=compress)
        corpus = ingest(second, tmp_path / str(size), append=True, trust_identities=True)
        assert_faithful(corpus, first, second)
        assert files_of(corpus.path) == files_of(tmp_path / "1")
    assert {sample.mask is None for sample in corpus} == {True, False}
    with tarfile.open(tars_of(corpus)[0]) as tar:
        abouts = [json.load(tar.extractfile(member)) for member in tar if member.name.endswith(".json")]
    assert {about["identity"] for about in abouts} == set(labels)


def test_a_shard_is_plain_ustar_and_maps_as_rows(tmp_path, source):
    corpus = ingest(source, tmp_path / "corpus")
    with tarfile.open(tars_of(corpus)[0]) as tar:
        for member in tar:
            assert (member.offset_data - member.offset, member.mtime, member.pax_headers) == (512, 0, {})
    index = pa.ipc.open_file(corpus.path / corpus.manifest.shards[0].sample_index).read_all()
    data = np.memmap(tars_of(corpus)[0], mode="r")
    rows = data[: len(data) // 4096 * 4096].reshape(-1, 64, 64)
    for sample, row in enumerate(index.to_pylist()):
        for member in "pixels", "mask":
            first, misalignment = divmod(row[f"{member}_offset"], 4096)
            assert misalignment == 0
            assert_array_equal(rows[first : first + row["views"]], getattr(corpus[sample], member))


def test_the_lz4_package_reads_compressed_pixels(tmp_path, source):
    plain, packed = ingest(source, tmp_path / "plain"), ingest(source, tmp_path / "packed", compress="lz4")
    with tarfile.open(tars_of(packed)[0]) as tar:
        for sample in map(plain.__getitem__, plain.identities()):
            sizes = np.load(io.BytesIO(tar.extractfile(f"{sample.key}.sizes.npy").read()))
            blocks = tar.extractfile(f"{sample.key}.pixels.lz4")
            assert b"".join(lz4.block.decompress(blocks.read(size), 4096) for size in sizes) == sample.pixels.tobytes()


def test_a_wholly_valid_mask_is_left_out(tmp_path):
    masks = np.ones((4, 8, 8), bool)
    masks[3, 0, 0] = False
    corpus = ingest(save_npz(tmp_path / "a.npz", floats(4, 8, 8), masks=masks), tmp_path / "corpus")
    assert {sample.label: sample.mask is None for sample in corpus} == {0: True, 1: False}


def test_identities_are_dealt_by_a_shuffle_that_no_row_order_or_shard_size_changes(tmp_path):
    orders = [
        list(
            views_by_label(
                ingest(save_blobs(tmp_path / f"{n}.h5", identities=20, seed=n), tmp_path / f"c{n}", shard_size=size)
            )
        )
        for n, size in enumerate([20_000, 10**6])
    ]
    assert orders[0] == orders[1] != sorted(orders[0])


def test_a_corpus_pickles_without_its_pixels(tmp_path, source):
    corpus = ingest(source, tmp_path / "corpus")
    data = pickle.dumps(corpus)
    assert len(data) < 5000
    assert_array_equal(pickle.loads(data)[1].pixels, corpus[1].pixels)


def test_a_stored_corpus_of_version_1_opens_whole():
    """Its source had the pixels (31 row + 5 i + 3 j) % 256 / 255, labels (row % 2, 7) and two confusers at the end."""
    corpus = Corpus(VERSION_1)
    assert verify(VERSION_1) == []
    assert corpus.fingerprint == "3ffa96b09dcc27fb"
    assert (corpus.shape, corpus.channels, corpus.log_polar) == ((8, 6), 2, True)
    assert corpus.splits == {"train": {"patches": 5, "identities": 2, "confusers": 2}}
    i, j = np.mgrid[:8, :6]
    for row, (label, values, mask) in enumerate(in_source_order(corpus)):
        assert label == ((f"b{row % 2}", 7) if row < 5 else None)
        np.testing.assert_allclose(values, (31 * row + 5 * i + 3 * j) % 256 / 255, atol=1 / 510 + 1e-6)
        assert mask is None if row in (1, 3) else np.array_equal(mask, 255 * (j < 4))


def test_a_stored_corpus_of_version_1_takes_an_append_and_a_new_index(tmp_path):
    out = shutil.copytree(VERSION_1, tmp_path / "corpus")
    next(out.glob("*.patches.arrow")).unlink()
    assert len(rebuild_indexes(out)) == 1
    source = save_npz(tmp_path / "a.npz", floats(1, 8, 6), np.array([("b0", 7)], "U2,i4"))
    assert views_by_label(ingest(source, out, append=True)) == {("b0", 7): 4, ("b1", 7): 2}


def test_a_stored_corpus_of_version_1_takes_references_and_angles(tmp_path):
    out = shutil.copytree(VERSION_1, tmp_path / "corpus")
    corpus = ingest(save_tracks(tmp_path / "a.tracks", REFERENCES | CLIPS), out, append=True, radii=(2, 96))
    assert verify(out) == []
    assert (corpus.manifest.ancestors, corpus.radii) == (["3ffa96b09dcc27fb"], (2, 96))
    referenced = {corpus.label(sample) for sample in np.flatnonzero(corpus.reference_view >= 0)}
    assert set(views_by_label(corpus)) - referenced == {("b0", 7), ("b1", 7)}
    assert np.isfinite(corpus.angles_of(*corpus.locate(np.arange(corpus.views.sum())))).sum() == 5


def test_a_plain_corpus_is_of_version_2_and_has_no_references_or_angles(tmp_path, source):
    corpus = ingest(source, tmp_path / "corpus")
    ours, theirs = (json.loads((path / "manifest.json").read_text()) for path in (corpus.path, VERSION_2))
    assert (ours["version"], list(ours)) == (2, list(theirs))
    assert all(list(ours[key][0]) == list(theirs[key][0]) for key in ("sources", "shards"))
    samples, views = corpus.locate(np.arange(corpus.views.sum()))
    assert not corpus.is_reference(samples, views).any()
    assert np.isnan(corpus.angles_of(samples, views)).all()
    assert set(corpus.reference_view) == {-1}


def test_a_stored_corpus_of_version_2_opens_whole():
    corpus = Corpus(VERSION_2)
    assert verify(VERSION_2) == []
    assert (corpus.fingerprint, corpus.radii, corpus.manifest.held_boards) == (
        "d2100786c32d11e9",
        (2, 96),
        {"1e5": "val"},
    )
    assert rows_of(corpus) == ROWS


def test_a_stored_corpus_of_version_3_knows_its_detector():
    corpus = Corpus(VERSION_2.with_name("corpus-v3"))
    assert verify(corpus.path) == []
    assert (corpus.detector, corpus.manifest.cut.identities, corpus.label(0)[0]) == ("corners", 2, "photo 0.png")
    assert json.loads(corpus.manifest.to_bytes())["version"] == 3 and Corpus(VERSION_2).detector is None


def test_references_and_angles_survive_the_loss_of_the_indexes(tmp_path):
    out = shutil.copytree(VERSION_2, tmp_path / "corpus")
    for index in out.glob("*.arrow"):
        index.unlink()
    rebuild_indexes(out)
    assert rows_of(Corpus(out)) == ROWS


@pytest.mark.parametrize("opener", [Corpus, verify])
def test_a_newer_version_is_refused(tmp_path, opener):
    out = shutil.copytree(VERSION_1, tmp_path / "corpus")
    fields = json.loads((out / "manifest.json").read_text()) | {"version": 4}
    del fields["checksum"]
    (out / "manifest.json").write_text(json.dumps(fields | {"checksum": digest_of(fields)}))
    with pytest.raises(PatchmillError, match=r"version 4, which is newer.*upgrade"):
        opener(out)

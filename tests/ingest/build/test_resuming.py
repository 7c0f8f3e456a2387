"""However an ingest is cut off, the same call finishes it, byte for byte as if it had not been."""

import logging
import os
import shutil
from itertools import count

import h5py
import numpy as np
import pytest
from corpora import files_of, flip_bit, floats, save_blobs, save_npz
from interrupted_ingest import KILLED, OUT_OF_SPACE, killed_at, paused, processes, start, status_of, with_files_up_to

from patchmill.ingest import Corpus, PatchmillError, ingest
from patchmill.ingest.corpus.runs import prune
from patchmill.ingest.corpus.verify import rebuild_indexes, verify

FLAGS = {"shard_size": 30_000, "skip_bad": True}


@pytest.fixture
def source(tmp_path):
    with h5py.File(save_blobs(tmp_path / "a.h5", channels=2), "r+") as file:
        file["patches"][3] = file["confusers"][1] = np.nan
    return tmp_path / "a.h5"


@pytest.fixture
def unbroken(tmp_path, source):
    return files_of(ingest(source, tmp_path / "unbroken", **FLAGS).path)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "corpus"


def fingerprint_of(folder):
    """None where the folder does not open. What opens must be whole."""
    try:
        corpus = Corpus(folder)
    except PatchmillError:
        return None
    assert verify(folder) == []
    return corpus.fingerprint


@pytest.mark.parametrize("change", [None, "append", "overwrite"])
def test_a_kill_before_any_change_to_the_folder(tmp_path, source, change):
    flags, base = FLAGS | ({change: True} if change else {}), tmp_path / "base"
    base.mkdir()
    old = change and ingest(save_blobs(tmp_path / "old.h5", identities=2, confusers=0, seed=1), base).fingerprint
    new = ingest(source, shutil.copytree(base, tmp_path / "unbroken"), **flags)
    seen = []
    for step in count():
        out = shutil.copytree(base, tmp_path / str(step))
        if (status := status_of(killed_at, step, source, out, workers=1 + step % 3, **flags)) != KILLED:
            break
        seen.append(fingerprint_of(out))
        if seen[-1] == new.fingerprint and not (out / ".ingest/job.json").exists():
            assert files_of(new.path).items() <= files_of(out).items()  # it had finished, but for leaving
            continue
        ingest(source, out, workers=1 + step % 4, **flags)
        assert files_of(out) == files_of(new.path), f"killed at step {step}"
    assert status == 0
    assert set(seen) == {old, new.fingerprint}
    assert seen.count(old) > 15
    assert seen.count(new.fingerprint) > 5


def test_being_killed_again_and_again(source, out, unbroken):
    for step in 4, 3, 6, 4, 4:
        assert status_of(killed_at, step, source, out, **FLAGS) == KILLED
    assert files_of(ingest(source, out, **FLAGS).path) == unbroken


@pytest.mark.parametrize("workers", [1, 2, 7])
def test_the_workers_change_no_byte(tmp_path, workers):
    source = save_blobs(tmp_path / "a.h5", identities=40, views=20, confusers=300, side=64)
    corpora = [ingest(source, tmp_path / str(n), shard_size=10**6, workers=n) for n in (3, workers)]
    assert files_of(corpora[0].path) == files_of(corpora[1].path)


def test_reading_carries_on_from_the_first_row_not_spilled(source, out, unbroken, caplog):
    assert status_of(killed_at, 4, source, out, calls=["pwritev"], **FLAGS) == KILLED
    with caplog.at_level(logging.INFO, "patchmill"):
        assert files_of(ingest(source, out, **FLAGS).path) == unbroken
    assert "carrying on from row 16 of 29" in caplog.text


@pytest.mark.parametrize("seed", range(12))
def test_damage_to_what_a_killed_ingest_left(source, out, unbroken, seed):
    rng = np.random.default_rng(seed)
    assert status_of(killed_at, 1 + 3 * (seed // 4), source, out, calls=["replace"], workers=1, **FLAGS) == KILLED
    files = sorted([*out.glob(".ingest/*.spill"), *out.glob("*.tar"), *out.glob("*.arrow")])
    for file in rng.choice(files, 2, replace=False):
        at = int(rng.integers(size := file.stat().st_size))
        match seed % 4:
            case 0:
                flip_bit(file, at)
            case 1:
                os.truncate(file, at)
            case 2:
                file.write_bytes(file.read_bytes()[:at].ljust(size, b"\0"))  # as after a power cut
            case 3:
                file.unlink()
    assert files_of(ingest(source, out, **FLAGS).path) == unbroken


@pytest.mark.parametrize("size", [10, 150, 1000, 2500, 10_000, 20_000])
def test_a_full_disk(source, out, unbroken, size):
    assert status_of(with_files_up_to, size, source, out, **FLAGS) == OUT_OF_SPACE
    assert fingerprint_of(out) is None
    assert files_of(ingest(source, out, **FLAGS).path) == unbroken


@pytest.mark.parametrize("step", [1, 20, 40])
def test_a_stream_that_fails_at_its_end_is_left_out_also_after_a_kill(tmp_path, out, step):
    save_npz(tmp_path / "in/a.npz", floats(4, 16, 16))
    flip_bit(save_npz(tmp_path / "in/b.npz", floats(160, 16, 16), np.zeros(160, int)), 1000)
    unbroken = ingest(tmp_path / "in", tmp_path / "unbroken", skip_bad=True)
    assert status_of(killed_at, step, tmp_path / "in", out, calls=["pwritev"], skip_bad=True) == KILLED
    assert files_of(ingest(tmp_path / "in", out, skip_bad=True).path) == files_of(unbroken.path)


def test_other_settings_start_afresh(source, out, unbroken, caplog):
    assert status_of(killed_at, 8, source, out, calls=["replace"], shard_size=1, skip_bad=True) == KILLED
    with pytest.raises(PatchmillError, match="unfinished corpus; run the same"):
        Corpus(out)
    assert files_of(ingest(source, out, **FLAGS).path) == unbroken
    assert "starting afresh" in caplog.text


def test_a_changed_source_starts_afresh(tmp_path, out):
    source = save_blobs(tmp_path / "a.h5", identities=6, views=60)
    assert status_of(killed_at, 1, source, out, calls=["replace"]) == KILLED
    with h5py.File(source, "r+") as file:
        file["patches"][350] = 0.5  # past the patches by which a source is known
    assert files_of(ingest(source, out).path) == files_of(ingest(source, tmp_path / "unbroken").path)


def test_a_corpus_is_replaced_only_on_request(tmp_path, source, unbroken):
    out, other = tmp_path / "unbroken", save_blobs(tmp_path / "b.h5", identities=2)
    with pytest.raises(PatchmillError, match=r"already holds a corpus.*--overwrite"):
        ingest(other, out)
    with pytest.raises(PatchmillError, match="NaN"):
        ingest(source, out, overwrite=True)
    assert unbroken.items() <= files_of(out).items()

    (out / "notes.txt").write_text("mine")
    corpus = ingest(other, out, overwrite=True)
    assert corpus.manifest.counts()["identities"] == 2
    assert set(files_of(out)) == {"manifest.json", "notes.txt", *corpus.manifest.files}


def test_shards_that_lost_their_manifest_are_not_overwritten(tmp_path, source, unbroken):
    (tmp_path / "unbroken/manifest.json").unlink()
    with pytest.raises(PatchmillError, match="already holds a corpus"):
        ingest(source, tmp_path / "unbroken", **FLAGS)


def test_two_writers_cannot_interleave(tmp_path, source, out):
    old = save_blobs(tmp_path / "old.h5", seed=1)
    for folder in out, tmp_path / "alone":
        ingest(old, folder)
    reached, released = processes.Event(), processes.Event()
    first = start(paused, reached, released, source, out, append=True, **FLAGS)
    try:
        assert reached.wait(60)
        for rival in lambda out: ingest(old, out, overwrite=True), prune, rebuild_indexes:
            with pytest.raises(PatchmillError, match="another ingest is writing"):
                rival(out)
    finally:
        released.set()
        first.join()
    assert files_of(out) == files_of(ingest(source, tmp_path / "alone", append=True, **FLAGS).path)


def test_free_space_is_checked_first(source, out, unbroken, monkeypatch):
    usage = shutil.disk_usage(source.parent)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=50_000))
        with pytest.raises(PatchmillError, match=r"needs .* more, but its disk has 50.0 kB free"):
            ingest(source, out, **FLAGS)
    assert not [*out.glob("*.tar"), *out.glob(".ingest/*.spill")]
    assert files_of(ingest(source, out, **FLAGS).path) == unbroken

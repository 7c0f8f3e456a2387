"""An append brings a corpus of format version 1 up to date, and harms neither it nor the runs that use it."""

import json
import shutil
from itertools import count
from pathlib import Path

import pytest
from corpora import assert_faithful, everything_in, files_of, flip_bit, floats, save_npz
from interrupted_ingest import KILLED, killed_at, status_of
from training import metrics, patchmill

from patchmill.ingest import Corpus, DamagedCorpusError, ingest
from patchmill.ingest.corpus.verify import verify

STORED = Path(__file__).parents[2] / "data" / "run-v1"
"""A half-finished run beside its corpus, whose shards have no index for DALI."""


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


@pytest.fixture
def source(tmp_path):
    """More views of a known identity, so that its shard is replaced and that of the confusers is kept."""
    board, blob = Corpus(STORED / "corpus").label(0)
    return save_npz(tmp_path / "more.npz", floats(2, 8, 8), [board] * 2, blob=[blob] * 2)


def append(source, out):
    return ingest(source, out, append=True, labels_key="labels,blob")


def version_of(corpus):
    return json.loads((corpus / "manifest.json").read_text())["version"]


def test_an_append_migrates_the_corpus_and_its_run_still_resumes(stored, source):
    grown = append(source, stored / "corpus")
    assert (version_of(STORED / "corpus"), version_of(grown.path), verify(grown.path)) == (1, 2, [])
    assert [shard.name for shard in grown.manifest.shards] == ["train-confusers-g000-00000", "train-g001-00000"]
    assert all(shard.dali_index in grown.manifest.files for shard in grown.manifest.shards)

    flags = "--config", stored / "run/settings.toml", "--device", "cpu", "--precision", "fp32"
    assert patchmill("train", stored / "corpus", "--out", stored / "run", *flags) == 0
    losses = [line["loss"] for line in metrics(stored / "run") if "loss" in line]
    assert losses == pytest.approx(json.loads((stored / "expected.json").read_text())["losses"], 1e-3)


def test_a_kill_at_any_stage_leaves_the_old_corpus_or_the_new(tmp_path, stored, source):
    old, new = Corpus(STORED / "corpus"), append(source, stored / "corpus")
    versions = []
    for step in count():
        out = shutil.copytree(old.path, tmp_path / str(step))
        status = status_of(killed_at, step, source, out, append=True, labels_key="labels,blob")
        if status != KILLED:
            break
        versions.append(version_of(out))
        assert verify(out) == []
        assert Corpus(out).manifest.files == {1: old, 2: new}[versions[-1]].manifest.files
        assert everything_in(Corpus(out, manifest=old.manifest)) == everything_in(old), "what a run resumes on"
        if versions[-1] == 1 or (out / ".ingest/job.json").exists():
            append(source, out)
            assert files_of(out) == files_of(new.path), f"killed at step {step}"
    assert status == 0
    assert versions == sorted(versions)
    assert versions.count(1) > 8
    assert versions.count(2) > 2


def test_a_damaged_shard_is_not_indexed(stored, source):
    flip_bit(stored / "corpus/train-confusers-g000-00000.tar", 130)
    with pytest.raises(DamagedCorpusError, match=r"confusers-g000-00000\.tar fails its checksum"):
        append(source, stored / "corpus")
    assert version_of(stored / "corpus") == 1


@pytest.mark.parametrize("reading", ["confusers", "identities"])
def test_a_corpus_that_recorded_no_reading_of_negative_labels_is_compared_with_its_source(tmp_path, reading):
    source = save_npz(tmp_path / "a.npz", floats(6, 8, 8), [0, 0, 1, 1, -2, -2])
    corpus = ingest(source, tmp_path / "corpus", negative_labels=reading)
    del corpus.manifest.sources[0].options["negative_labels"]
    assert_faithful(corpus, source)

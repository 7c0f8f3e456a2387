"""`python -m patchmill.ingest` as a person runs it."""

import argparse
import os
import re

import numpy as np
import pytest
from corpora import floats, run_ingest, save_blobs, save_npz

from patchmill.ingest import Corpus
from patchmill.ingest.base.arguments import patch_size
from patchmill.ingest.base.environment import byte_size


def test_it_says_how_it_read_the_source_and_never_imports_torch(tmp_path):
    sources = save_blobs(tmp_path / "a.h5", side=16), save_blobs(tmp_path / "blob_val.h5", side=16, seed=1)
    flags = "--split", "blob_val.h5=val", "--compress", "lz4", "--shard-size", "1MB"
    run = run_ingest(*sources, "--out", tmp_path / "corpus", *flags, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert run.returncode == 0, run.stderr
    assert "48 patches of 12 identities and 10 confusers in train, val" in run.stdout
    for said in "labels: board_uid,blob_id", "axes as stored: ncwh", "values span", "equal labels in different sources":
        assert said in run.stderr
    assert run.stderr.count("16×16") == len(sources)
    assert "patchmill.ingest.build.spill" in run.stderr
    assert not re.search(r"\| +torch$", run.stderr, re.MULTILINE)
    assert Corpus(tmp_path / "corpus").manifest.encoding.codec == "lz4"


def test_a_mistake_is_a_message_and_status_2(tmp_path):
    patches = floats(4, 8, 8)
    patches[2] = np.nan
    run = run_ingest(save_npz(tmp_path / "a.npz", patches), "--out", tmp_path / "corpus")
    assert (run.returncode, run.stdout) == (2, "")
    assert re.fullmatch(r"error: .*a\.npz, patches, row 2: .*", run.stderr.splitlines()[-1])
    assert "Traceback" not in run.stderr


def test_sizes():
    assert [byte_size(text) for text in ("256MB", "1.5 GiB", "64k", "100")] == [256e6, 1.5 * 2**30, 64e3, 100]
    assert [patch_size(text) for text in ("64", "64x32")] == [(64, 64), (64, 32)]
    for parse in byte_size, patch_size:
        with pytest.raises(argparse.ArgumentTypeError):
            parse("large")

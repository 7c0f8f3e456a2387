"""`python -m patchmill.ingest` as a person runs it, and the benchmark that runs it so."""

import argparse
import json
import os
import re
import sys

import numpy as np
import pytest
from corpora import floats, run_ingest, save_blobs, save_npz

from patchmill.ingest import Corpus
from patchmill.ingest.base.arguments import patch_size
from patchmill.ingest.base.environment import byte_size
from patchmill.tools.bench.ingest import add_arguments, measure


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


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs posix_fadvise and /proc")
def test_the_benchmark_reports_plain_values_and_leaves_nothing_behind(tmp_path):
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    result = measure(parser.parse_args(["--gigabytes", "0.02", "--folder", str(tmp_path)]))
    assert json.loads(json.dumps(result)) == result
    assert 0.25 < result["output_over_source"] < 0.3
    assert 0 < result["peak_private_bytes"] < 2e9
    assert not list(tmp_path.iterdir())


def test_the_benchmark_ingests_tracks_at_two_sizes(tmp_path):
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    result = measure(parser.parse_args(["--tracks", "70", "--folder", str(tmp_path)]))
    assert (result["small"]["patches"], result["large"]["patches"]) == (256, 736)
    assert result["large"]["source_bytes"] > 2 * result["small"]["source_bytes"]
    assert not list(tmp_path.iterdir())

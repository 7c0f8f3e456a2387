"""An ONNX model, a feature file and a match file as an earlier release wrote them. They are never made again."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from training import patchmill

STORED = Path(__file__).parent / "data" / "shipped-v1"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


def assert_holds_the_stored_arrays(written, stored, keys):
    with h5py.File(written) as found, h5py.File(STORED / stored) as wanted:
        for key in keys:
            np.testing.assert_allclose(found[key], wanted[key], atol=1e-3, err_msg=key)


def test_the_model_describes_the_stored_keypoints_as_it_did():
    assert patchmill("describe", "model.onnx", "photos", "--keypoints", "features.h5", "--out", "new.h5") == 0
    keys = [f"{photo}/{key}" for photo in ("a.png", "b.png") for key in ("keypoints", "scales", "descriptors")]
    assert_holds_the_stored_arrays("new.h5", "features.h5", keys)


def test_the_features_match_as_they_did_and_the_match_file_is_known_as_ours():
    assert patchmill("match", "features.h5", "--no-verify", "--out", "new.h5") == 0
    assert_holds_the_stored_arrays("new.h5", "matches.h5", ["a.png/b.png/matches0", "a.png/b.png/matching_scores0"])
    assert patchmill("match", "features.h5", "--no-verify", "--out", "matches.h5") == 0

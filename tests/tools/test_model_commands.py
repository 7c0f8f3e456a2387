import json

import h5py
import numpy as np
import pytest
import torch
from training import TINY, make_corpus, metrics, patchmill, write_source

from patchmill.ingest import Corpus, ingest
from patchmill.ingest.build.compare import compare
from patchmill.ingest.sources.geometry import look_of
from patchmill.train import load_model, score

CPU = "--device", "cpu"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    make_corpus(folder, masked=True)
    assert patchmill("train", folder / "corpus", "--out", folder / "run", *TINY, "--steps", 8) == 0
    return folder


def test_eval_scores_the_identities_that_the_run_held_out(folder, capsys):
    assert patchmill("eval", folder / "run", folder / "corpus", "--json", *CPU) == 0
    result, validation = json.loads(capsys.readouterr().out), metrics(folder / "run")[-1]
    assert result["threshold"] == pytest.approx(validation.pop("threshold"), abs=1e-6)  # the trainer's is in float32
    assert {name: result[name] for name in validation} == validation
    assert (result["held_out"], result["identities"], result["patches"]) == (True, 3, 12)


def test_eval_names_a_missing_split_and_another_patch_size(folder, tmp_path, capsys):
    assert patchmill("eval", folder / "run", make_corpus(tmp_path / "a", seed=1).path, *CPU) == 2
    assert "no split 'val'; choose with --split from train" in capsys.readouterr().err
    assert patchmill("eval", folder / "run", tmp_path / "a/corpus", "--split", "train", *CPU) == 0
    assert "120 patches of 30 identities and 20 confusers" in capsys.readouterr().out
    assert patchmill("eval", folder / "run", make_corpus(tmp_path / "b", side=8).path, *CPU) == 2
    assert "--size 16x16" in capsys.readouterr().err


@pytest.mark.parametrize("masked", [False, True])
def test_embed_gives_the_patches_in_order_and_then_the_confusers(folder, tmp_path, masked):
    patches, confusers, _ = write_source(tmp_path / "new.h5", views=(20,) * 30, masked=masked, seed=2)
    assert patchmill("embed", folder / "run", tmp_path / "new.h5", "--out", tmp_path / "d.npy", *CPU) == 0
    inputs = torch.from_numpy(np.concatenate([patches, confusers]))
    wanted = load_model(folder / "run")(inputs if masked else torch.cat([inputs, torch.ones_like(inputs)], 1))
    np.testing.assert_allclose(np.load(tmp_path / "d.npy"), wanted.detach(), atol=1e-5)


def test_embed_moves_inline_confusers_last_and_needs_no_labels(folder, tmp_path):
    patches = np.random.default_rng(0).random((5, 16, 16), np.float32)
    np.savez(tmp_path / "inline.npz", patches=patches, labels=[3, -1, 3, -1, 4])
    np.save(tmp_path / "bare.npy", patches)
    for name in "inline.npz", "bare.npy":
        assert patchmill("embed", folder / "run", tmp_path / name, "--out", tmp_path / f"out/{name}.npy", *CPU) == 0
    assert np.array_equal(
        np.load(tmp_path / "out/inline.npz.npy"), np.load(tmp_path / "out/bare.npy.npy")[[0, 2, 4, 1, 3]]
    )
    assert patchmill("embed", folder / "run", tmp_path / "bare.npy", "--out", tmp_path / "bare.npy", *CPU) == 2
    assert np.array_equal(np.load(tmp_path / "bare.npy"), patches)


def test_embed_names_a_bad_row_or_marks_it(folder, tmp_path, capsys):
    patches = np.random.default_rng(0).random((5, 20, 20), np.float32)
    patches[3, 0, 0] = np.inf
    np.save(tmp_path / "bad.npy", patches)
    command = "embed", folder / "run", tmp_path / "bad.npy", "--out", tmp_path / "d.npy", *CPU
    assert patchmill(*command) == 2
    assert "20×20 where 16×16 is needed" in capsys.readouterr().err
    assert patchmill(*command, "--size", 16) == 2
    assert "row 3" in capsys.readouterr().err and not (tmp_path / "d.npy").exists()
    assert patchmill(*command, "--size", 16, "--skip-bad") == 0
    assert np.isnan(np.load(tmp_path / "d.npy")).any(1).tolist() == [False, False, False, True, False]


def test_synth_writes_the_same_log_polar_patches_to_a_file_and_to_a_corpus(tmp_path, device):
    counts = "--identities", 60, "--views", 3, "--confusers", 40, "--device", device
    for out in "corpus", "source.h5":
        assert patchmill("synth", "--out", tmp_path / out, *counts) == 0
        assert patchmill("synth", "--out", tmp_path / out, *counts, "--seed", 1) == 2
    direct, through_file = Corpus(tmp_path / "corpus"), ingest(tmp_path / "source.h5", tmp_path / "again")
    assert direct.splits == {"train": {"patches": 180, "identities": 60, "confusers": 40}}
    for ours, theirs in zip(direct, through_file, strict=True):
        assert ours.label == theirs.label and np.array_equal(ours.patches, theirs.patches)
    assert compare(through_file, tmp_path / "source.h5").differences == 0
    assert look_of(np.concatenate([sample.patches for sample in direct])) == "log-polar"
    with h5py.File(tmp_path / "source.h5") as file:
        assert np.mean(np.diff(file["blob_id"]) == 0) < 0.1  # an identity's rows lie scattered


def test_hard_views_are_harder_and_the_usual_ones_stay_as_released(tmp_path, capsys):
    scores = []
    for name, flags in ("usual", []), ("hard", ["--hard"]):
        counts = "--identities", 30, "--views", 3, "--confusers", 0, "--device", "cpu"
        assert patchmill("synth", "--out", tmp_path / name, *counts, *flags) == 0
        scores.append(
            score(lambda x: torch.fft.rfft(x - x.mean(), dim=2).abs()[:, :, 1:6], tmp_path / name, split="train")
        )
    assert scores[1]["map"] < 0.7 * scores[0]["map"]
    assert Corpus(tmp_path / "usual")[0].patches[:, 7, 40].tolist() == pytest.approx([0.199, 0.675, 0.363], abs=0.005)

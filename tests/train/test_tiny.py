"""The main job with `--preset tiny`, which averages its patches down before anything else touches them."""

import json

import h5py
import numpy as np
import onnxruntime
import pytest
import torch
from training import ON_CPU, assert_same_run, make_corpus, metrics, patchmill, write_source

from patchmill.ingest import ingest
from patchmill.train import load_model

FLAGS = "--preset", "tiny", "--identities", 6, "--views", 3, "--confusers", 4, *ON_CPU


@pytest.mark.parametrize(("side", "masks"), [(64, "ignore"), (65, "ignore"), (48, "use")])
def test_the_exported_file_takes_the_corpuss_size(tmp_path, capsys, side, masks):
    corpus, run = make_corpus(tmp_path, side=side, masked=True).path, tmp_path / "run"
    assert patchmill("train", corpus, "--out", run, *FLAGS, "--steps", 12, "--masks", masks) == 0
    capsys.readouterr()
    assert patchmill("eval", run, corpus, "--json") == 0
    assert json.loads(capsys.readouterr().out)["top1"] > 0.5
    assert patchmill("export", run, "--out", tmp_path / "model.onnx") == 0

    session, model = onnxruntime.InferenceSession(tmp_path / "model.onnx"), load_model(run)
    assert session.get_inputs()[0].shape == ["batch", 1, side, side]
    patches = torch.rand(3, 1, side, side)
    wanted = model(torch.cat([patches, torch.ones_like(patches)], 1)[:, : model.channels]).detach()
    np.testing.assert_allclose(session.run(None, {"patches": patches.numpy()})[0], wanted, atol=1e-4)


def test_it_learns_from_large_patches_what_it_would_from_their_averages(tmp_path):
    """Which holds only if they are averaged before they are augmented."""
    losses = []
    for scale in 1, 2:
        write_source(source := tmp_path / f"{scale}.h5", side=32)
        with h5py.File(source, "r+") as file:
            for name in "patches", "confusers":
                file[name] = file.pop(name)[:].repeat(scale, 1).repeat(scale, 2)
        corpus, run = ingest(source, tmp_path / f"corpus-{scale}").path, tmp_path / f"run-{scale}"
        assert patchmill("train", corpus, "--out", run, *FLAGS, "--steps", 3, "--validate-every", 0) == 0
        losses.append([line["loss"] for line in metrics(run)])
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_it_learns_and_resumes_exactly(tmp_path):
    assert patchmill("synth", "--out", tmp_path / "blobs.h5", "--identities", 8, "--views", 3, "--confusers", 4) == 0
    flags = ingest(tmp_path / "blobs.h5", tmp_path / "corpus").path, *FLAGS, "--steps", 30, "--validate-every", 15
    assert patchmill("train", *flags, "--out", tmp_path / "whole") == 0
    losses = [line["loss"] for line in metrics(tmp_path / "whole") if "loss" in line]
    assert sum(losses[-10:]) < 0.9 * sum(losses[:10])
    for limit in ["--time-limit", "1s"], []:
        assert patchmill("train", *flags, "--out", tmp_path / "broken", *limit) == (75 if limit else 0)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")

"""Training, scoring and exporting from Python."""

import json
import signal

import numpy as np
import onnxruntime
import pytest
import torch
from kornia.feature import HardNet
from torch import nn
from training import TINY, assert_same_run, make_corpus, patchmill

from patchmill.ingest import PatchmillError
from patchmill.pipeline import Batches
from patchmill.train import DescriptorNet, export_onnx, score, supcon_loss, train

SMALL = {"identities": 6, "views": 3, "confusers": 4, "device": "cpu", "precision": "fp32", "threads": 1, "steps": 4}


def hard_net():
    return HardNet(pretrained=False)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("api"), views=(4,) * 60)


def test_train_is_the_command_and_leaves_the_process_as_it_was(corpus, tmp_path, capsys):
    before = torch.get_rng_state().tolist(), signal.getsignal(signal.SIGTERM)
    model = train(corpus, tmp_path / "call", preset="compact", width=4, deterministic=True, **SMALL)
    assert (torch.get_rng_state().tolist(), signal.getsignal(signal.SIGTERM)) == before
    assert not torch.are_deterministic_algorithms_enabled()
    assert (
        patchmill("train", corpus.path, "--out", tmp_path / "command", "--preset", "compact", *TINY, "--steps", 4) == 0
    )
    assert_same_run(tmp_path / "call", tmp_path / "command")

    capsys.readouterr()
    assert patchmill("eval", tmp_path / "command", corpus.path, "--json", "--device", "cpu") == 0
    assert score(model.train(), corpus.path) | {"step": 4} == json.loads(capsys.readouterr().out) and model.training
    assert score(model, corpus, split="train", patches=16)["learnt"]


def test_batches_augments_as_training_does(corpus, tmp_path):
    seen = []

    def network(channels, size):
        module = nn.Sequential(nn.Flatten(), nn.Linear(channels * size**2, 5))
        module.register_forward_pre_hook(lambda module, given: seen.extend(given * module.training))
        return module

    flags = {
        "augment": "log-polar",
        "seed": 3,
        "steps": 2,
        "device": "cpu",
        "identities": 6,
        "views": 3,
        "confusers": 4,
    }
    model = train(corpus, tmp_path, network=network, loss=lambda z, y: supcon_loss(z, y), validate_every=0, **flags)
    assert model(seen[0]).shape == (22, 5)
    with Batches(corpus, **flags) as batches, Batches(corpus, **flags | {"augment": "none"}) as plain:
        assert all(torch.equal(batch.patches, patches) for batch, patches in zip(batches, seen, strict=True))
        assert torch.equal(batches[1].patches, seen[1]) and not torch.equal(plain[1].patches, seen[1])


def test_a_function_is_scored_like_the_pixels_baseline(corpus, capsys):
    def correlation(patches):
        pixels = patches.numpy().reshape(len(patches), -1)
        return pixels - pixels.mean(1, keepdims=True)

    assert patchmill("eval", "pixels", corpus.path, "--json", "--device", "cpu", "--split", "train") == 0
    wanted, found = json.loads(capsys.readouterr().out), score(correlation, corpus, split="train")
    assert all(found[name] == pytest.approx(wanted[name], abs=1e-5) for name in ("fpr95", "top1", "map", "threshold"))


@pytest.mark.parametrize(("make", "size"), [(hard_net, 32), (lambda: DescriptorNet(width=2, size=32), None)])
def test_any_module_is_exported_and_left_alone(tmp_path, make, size):
    module, patches = make().train(), torch.rand(7, 1, 32, 32)
    export_onnx(module, tmp_path / "model.onnx", size=size, threshold=0.5)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert module.training and session.get_modelmeta().custom_metadata_map["threshold"] == "0.5"
    np.testing.assert_allclose(
        session.run(None, {"patches": patches.numpy()})[0], module.eval()(patches).detach(), atol=1e-5
    )


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (lambda corpus, out: train(corpus, out, stpes=3), "did you mean steps"),
        (lambda corpus, out: train(corpus, out, preset="bset"), "there is no preset 'bset'"),
        (lambda corpus, _: score(lambda patches: patches.sum(), corpus), "a row for each of 2 patches"),
        (lambda corpus, _: score(hard_net(), corpus), r"given patches of shape \(2, 1, 16, 16\)"),
        (lambda corpus, _: score("run", corpus), "load_model"),
        (lambda _, out: export_onnx(hard_net(), out / "model.onnx"), "give the size"),
        (lambda corpus, _: Batches(corpus, augment=True), "choose from none, log-polar, "),
    ],
)
def test_a_mistake_is_named(corpus, tmp_path, call, told):
    with pytest.raises(PatchmillError, match=told):
        call(corpus, tmp_path)

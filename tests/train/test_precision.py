"""Python calls work under any of torch's float32 switches, and leave them as they were."""

import pytest
import torch
from torch import backends
from training import make_corpus, same_tensors

from patchmill.train import export_onnx, score, train
from patchmill.train.precision import convolutions

SETTINGS = {"width": 4, "identities": 6, "views": 3, "steps": 2, "optimizer": "muon", "precision": "fp32"}
LEAVES = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul, backends.mkldnn.conv
CHOICES = {
    "newer": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "newer, for convolutions": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "newer, for all": lambda: setattr(backends, "fp32_precision", "tf32"),
    "bf16 for all": lambda: setattr(backends, "fp32_precision", "bf16"),
    "older": lambda: torch.set_float32_matmul_precision("medium"),
    "older, for convolutions": lambda: setattr(backends.cudnn, "allow_tf32", False),
}


def switches():
    found = [leaf.fp32_precision for leaf in LEAVES]
    with backends.flags(fp32_precision="ieee"):  # which shows whether it still follows its parent
        found += [backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision]
    for older in torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32:
        try:
            found.append(older())
        except RuntimeError:
            found.append("mixed")
    return found


@pytest.fixture(params=CHOICES)
def chosen(request):
    CHOICES[request.param]()
    yield switches()
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = True
    for switch in backends, backends.cuda.matmul, backends.mkldnn.matmul:
        switch.fp32_precision = "none"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("precision")).path


@pytest.fixture(scope="module")
def usual(corpus):
    return train(corpus, corpus.parent / "usual", device="cpu", **SETTINGS)


def test_training_and_scoring_neither_heed_nor_change_them(corpus, usual, chosen, device, tmp_path):
    net = train(corpus, tmp_path, device=str(device), **SETTINGS)
    assert device.type == "cuda" or same_tensors(net.state_dict(), usual.state_dict())
    assert score(net, corpus)["top1"] > 0
    assert switches() == chosen


@pytest.mark.parametrize("chosen", ["newer, for convolutions", "bf16 for all"], indirect=True)
def test_exporting_does_not_mind_them(usual, chosen, tmp_path):
    export_onnx(usual, tmp_path / "model.onnx", threshold=0.5)
    assert switches() == chosen


@pytest.mark.parametrize("tf32", [False, True])
def test_cudnns_older_and_newer_switches_agree_while_they_are_borrowed(chosen, tf32):
    with convolutions(tf32=tf32):
        assert backends.cudnn.allow_tf32 == (backends.cudnn.conv.fp32_precision == "tf32") == tf32
    assert switches() == chosen


def test_a_callers_determinism_is_kept(corpus, tmp_path):
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        train(corpus, tmp_path, device="cpu", deterministic=True, **SETTINGS)
        assert torch.is_deterministic_algorithms_warn_only_enabled()
        assert torch.utils.deterministic.fill_uninitialized_memory
    finally:
        torch.use_deterministic_algorithms(False)

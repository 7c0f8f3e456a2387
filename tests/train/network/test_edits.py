"""One edit to the network or the loss is followed everywhere, or the fast path steps aside."""

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from training import ON_GPU, TINY, make_corpus, metrics, patchmill

from patchmill.train import DescriptorNet, load_model, loss
from patchmill.train.kernels.recognition import unrecognised
from patchmill.train.network import bodies, descriptor_net, heads
from patchmill.train.network.bodies import Conv, Layer


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(2, keepdim=True)


class SoftMaximum(nn.Module):
    """Our ONNX writer has no rule for this."""

    def forward(self, x):
        return x.logsumexp(2, keepdim=True)


@pytest.mark.parametrize("head", [Mean, SoftMaximum])
def test_a_new_body_head_and_loss_are_one_entry_each(tmp_path, monkeypatch, head):
    monkeypatch.setitem(bodies.BODIES, "new", [Conv(1, (1, 2), 5), Conv(1.5, (2, 1))])
    monkeypatch.setitem(heads.HEADS, "new", lambda *_: head())
    monkeypatch.setitem(loss.LOSSES, "new", lambda z, batch, _: loss.supcon_loss(z, batch.labels) + 100)
    corpus, run, tuned = make_corpus(tmp_path).path, tmp_path / "run", tmp_path / "tuned"
    flags = "--body", "new", "--head", "new", "--loss", "new", "--descriptor-length", 20, "--blur-pool"
    assert patchmill("train", corpus, "--out", run, *TINY, *flags, "--steps", 2) == 0
    assert metrics(run)[0]["loss"] > 100
    assert patchmill("train", corpus, "--out", tuned, *TINY, "--init", run, "--steps", 2) == 0
    assert patchmill("export", tuned, "--out", tmp_path / "model.onnx") == 0
    patches = torch.rand(3, 1, 16, 16)
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"patches": patches.numpy()})
    assert found.shape == (3, 20)
    np.testing.assert_allclose(found, load_model(tuned)(patches).detach(), atol=1e-5)


@pytest.mark.parametrize("head", heads.HEADS)
@pytest.mark.parametrize("design", [{}, {"wrap": True, "channels": 2, "descriptor_length": 64, "dropout": 0}], ids=str)
def test_the_fast_path_recognises_the_recipes_body_under_any_head(head, design):
    assert unrecognised(DescriptorNet(head=head, **design)) is None


def leaky(self, x):
    return F.leaky_relu(self.norm(self.conv(x)), 0.001)


def residual(self, x):
    y = torch.relu_(self.norm(self.conv(x)))
    return y + x if y.shape == x.shape else y


def noisy_in_training(self, x):
    return F.dropout(torch.relu_(self.norm(self.conv(x))), 0.01, self.training)


@pytest.mark.parametrize(
    ("owner", "name", "edit"),
    [
        (Layer, "forward", leaky),
        (Layer, "forward", residual),
        (Layer, "forward", noisy_in_training),
        (Layer, "forward", lambda self, x: self.norm(torch.relu_(self.conv(x)))),
        (heads.Maximum, "forward", lambda _, x: x.amin(2, keepdim=True)),
        (descriptor_net, "standardise", lambda patches: patches),
    ],
)
def test_it_does_not_recognise_an_edited_network(monkeypatch, owner, name, edit):
    monkeypatch.setattr(owner, name, edit)
    assert "changed from what the kernels compute" in unrecognised(DescriptorNet())


@pytest.mark.gpu
def test_on_a_gpu_an_edited_layer_trains_as_edited_and_says_why(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Layer, "forward", leaky)
    flags = make_corpus(tmp_path, side=64).path, "--out", tmp_path / "run", *ON_GPU, "--steps", 1
    assert patchmill("train", *flags, "--kernels", "fast") == 2
    assert "it has leaky_relu where they have relu_" in capsys.readouterr().err
    assert patchmill("train", *flags, "--steps", 10**8, "--time-limit", "1s", "--verbose") == 75
    assert "the fast path in" not in capsys.readouterr().err

"""The fast path against the reference: on the GPU where there is one, and otherwise under Triton's interpreter."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from training import make_corpus, metrics, patchmill, same_tensors

pytest.importorskip("triton")

from patchmill.train import DescriptorNet, plan, supcon_loss
from patchmill.train.engine import Engine
from patchmill.train.kernels.agreement import folded, relative_error, stage_errors
from patchmill.train.kernels.folding import FOLDS
from patchmill.train.kernels.forward import fast_forward
from patchmill.train.kernels.pool import norm_relu_pool
from patchmill.train.kernels.self_check import TOLERANCES

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")


@pytest.fixture(autouse=True)
def true_float32():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def smooth_patches(count, channels):
    return F.interpolate(torch.rand(count, channels, 12, 12), 64, mode="bilinear").to(DEVICE)


@pytest.mark.parametrize("fold", FOLDS)
def test_a_folded_convolution_is_the_same_convolution(fold):
    x, weight = torch.randn(2, 3, 12, 16), torch.randn(5, 3, 5, 5)
    wide = fold.weight(weight).permute(0, 3, 1, 2)
    found = F.conv2d(
        folded(x, fold.inner).permute(0, 3, 1, 2), wide, None, fold.strides, [n // 2 for n in wide.shape[2:]]
    )
    wanted = folded(F.conv2d(x, weight, None, fold.stride, 2), fold.outer)
    assert relative_error(found.permute(0, 2, 3, 1), wanted) < 1e-6


@pytest.mark.parametrize("design", [{}, {"channels": 2}, {"wrap": True, "head": "grid"}], ids=str)
@pytest.mark.slow
def test_the_whole_network_equals_the_reference_in_float32(design):
    plain = DescriptorNet(dropout=0, **design).to(DEVICE)
    fast, patches = copy.deepcopy(plain), smooth_patches(37 if GPU else 4, plain.channels)
    labels = torch.arange(len(patches), device=DEVICE) // 2
    wanted, found = plain(patches), fast_forward(fast, patches, torch.float32)
    assert relative_error(found, wanted) < 1e-4
    supcon_loss(wanted, labels).backward()
    supcon_loss(found, labels).backward()
    for (name, ours), theirs in zip(fast.named_parameters(), plain.parameters(), strict=True):
        # One ReLU in a million falls the other way, which alone moves a gradient by a few thousandths.
        assert relative_error(ours.grad, theirs.grad) < 1e-2, name
    for name, statistic in plain.named_buffers():
        assert relative_error(fast.get_buffer(name), statistic) < 1e-4, name

    state = copy.deepcopy(fast.state_dict())
    with torch.no_grad():
        assert relative_error(fast_forward(fast.eval(), patches[:1], torch.float32), plain.eval()(patches[:1])) < 1e-4
    assert all(torch.equal(state[name], value) for name, value in fast.state_dict().items())


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("wrap", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_stage_alone_equals_the_reference(dtype, wrap):
    errors = stage_errors(DEVICE, dtype, channels=2, patches=7 if GPU else 2, wrap=wrap)
    assert len(errors) == 7 + 5 * 3 + 5 * 7
    assert {name: error for name, error in errors.items() if not error < TOLERANCES[dtype]} == {}


@pytest.mark.slow
def test_recomputing_gives_the_very_same_gradients_and_statistics():
    kept = DescriptorNet(wrap=True).to(DEVICE)
    remade, patches, dtype = copy.deepcopy(kept), smooth_patches(2, 1), torch.bfloat16 if GPU else torch.float32
    for net in kept, remade:
        torch.manual_seed(1)
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            fast_forward(net, patches, dtype, recompute=net is remade)[:, :9].sum().backward()
    assert all(
        torch.equal(a.grad, b.grad) and a.grad.any()
        for a, b in zip(kept.parameters(), remade.parameters(), strict=True)
    )
    assert same_tensors(kept.state_dict(), remade.state_dict())


@pytest.mark.slow
def test_a_run_on_the_fast_path_follows_the_references(tmp_path, monkeypatch):
    corpus = make_corpus(tmp_path, views=(2,) * 4, confusers=1, side=64).path
    flags = "--steps", 2, "--dropout", 0, "--views", 2, "--optimizer", "sgd", "--learning-rate", 0.01
    for fast in False, True:
        monkeypatch.setattr(
            plan, "choose_engine", lambda net, *_, fast=fast: Engine(net.to(DEVICE), DEVICE, torch.float32, fast)
        )
        assert patchmill("train", corpus, "--out", tmp_path / str(fast), *flags) == 0
    for ours, theirs in zip(metrics(tmp_path / "True"), metrics(tmp_path / "False"), strict=True):
        assert ours == pytest.approx(theirs, rel=0.02, abs=1e-4)


@pytest.mark.slow
def test_dropout_has_its_rate_follows_the_seed_and_is_the_same_backward():
    norm = torch.nn.BatchNorm2d(128, eps=1e-12).to(DEVICE).eval()
    y = -torch.ones(4, 16, 16, 128, device=DEVICE)
    y[:, torch.arange(16), torch.arange(16)] = 1  # each column has one live row
    pooled = norm_relu_pool(y.requires_grad_(), norm, 0.25)
    kept = pooled > 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert (kept[0] == kept[1]).float().mean().item() == pytest.approx(0.75**2 + 0.25**2, abs=0.04)
    assert torch.allclose(pooled, kept / 0.75)
    pooled.sum().backward()
    assert torch.allclose(y.grad, (y > 0) * kept[:, None] / 0.75)

    assert not torch.equal(norm_relu_pool(y, norm, 0.25), pooled)
    torch.manual_seed(0)
    assert torch.equal(norm_relu_pool(y, norm, 0.25), pooled)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_is_not_swallowed():
    patches = smooth_patches(1, 1)
    patches[0, 0, 3, 3] = torch.nan
    with torch.no_grad():
        assert (
            fast_forward(DescriptorNet().to(DEVICE).eval(), patches, torch.bfloat16 if GPU else torch.float32)
            .isnan()
            .all()
        )


@pytest.mark.parametrize(
    ("architecture", "shared_memory"), [(80, 166_912), (90, 232_448), (100, 232_448), (120, 101_376)]
)
@pytest.mark.slow
def test_every_kernel_builds(architecture, shared_memory):
    script = Path(__file__).with_name("build_kernels.py")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, script, str(architecture)]
    environment.pop("TRITON_DEFAULT_FP_FUSION", None)
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    built = json.loads(result.stdout)
    names = {"gram", "stem", "sum", "apply", "pool", "unpool"}
    assert {kernel["name"] for kernel in built} == {f"{name}_kernel" for name in names}
    for kernel in built:
        assert kernel["cubin_bytes"] > 0
        assert kernel["shared_bytes"] <= shared_memory
        assert kernel["tensor_cores"] == (kernel["name"].startswith(("gram", "stem")) and kernel["bf16"])

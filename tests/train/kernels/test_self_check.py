"""The check that stands between a GPU that nobody has seen and a run on the fast path."""

import os
import textwrap

import pytest
import torch
import torch.nn.functional as F
from training import ON_GPU, make_corpus, metrics, patchmill

pytest.importorskip("triton")

from patchmill.train.job import normalisation
from patchmill.train.kernels import forward, self_check, whole
from patchmill.train.kernels.pool import norm_relu_pool
from patchmill.train.kernels.self_check import SelfCheck
from patchmill.train.network.bodies import Layer
from patchmill.train.race import Race

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def nothing_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHMILL_CACHE", str(tmp_path / "cache"))


@pytest.mark.slow
def test_the_kernels_themselves_pass_in_float32():
    """Without a GPU, under the interpreter."""
    check = SelfCheck(GPU if torch.cuda.is_available() else torch.device("cpu"), torch.float32, 1)
    state = torch.get_rng_state()
    assert check.judge(list(check.compare())) is None and torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu
def test_a_pass_is_remembered_for_that_network_and_that_software_alone(monkeypatch):
    check = SelfCheck(GPU, torch.bfloat16, 1)
    assert not check.has_passed() and check.run() is None and SelfCheck(GPU, torch.bfloat16, 1).has_passed()
    for other in (2,), (1, True), (1, False, "grid"):
        assert not SelfCheck(GPU, torch.bfloat16, *other).has_passed()
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert not SelfCheck(GPU, torch.bfloat16, 1).has_passed()


def a_gradient_a_twentieth_off(patch):
    backward = normalisation.Normalisation.backward
    patch(normalisation.Normalisation, "backward", lambda self, g, gy: backward(self, g * 1.05, gy))


def gelu_in_the_network(patch):
    patch(Layer, "forward", lambda self, x: F.gelu(self.norm(self.conv(x))))


def patches_left_unstandardised(patch):
    patch(forward, "standardise", lambda patches: patches)


def dropout_never_asked_for(patch):
    patch(forward, "norm_relu_pool", lambda y, norm, _: norm_relu_pool(y, norm, 0))


def dropout_at_half_its_rate(patch):
    patch(
        whole, "norm_relu_pool", lambda y, norm, rate: norm_relu_pool(y, norm, rate / 2) * (1 - rate / 2) / (1 - rate)
    )


def dropout_deaf_to_the_seed(patch):
    patch(torch, "randint", lambda _, size, device: torch.ones(size, dtype=torch.int64, device=device))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("plant", "found"),
    [
        (a_gradient_a_twentieth_off, "layer 2 BatchNorm"),
        (gelu_in_the_network, "the whole network: descriptors in training"),
        (patches_left_unstandardised, "the whole network: descriptors in training"),
        (dropout_never_asked_for, "the whole network: effect of dropout"),
        (dropout_at_half_its_rate, "dropout: rate"),
        (dropout_deaf_to_the_seed, "dropout: independence of seeds"),
    ],
)
def test_it_finds_a_fault_and_does_not_remember_it(monkeypatch, plant, found):
    plant(monkeypatch.setattr)
    check = SelfCheck(GPU, torch.bfloat16, 1)
    assert found in check.judge(list(check.compare())) and not check.has_passed()


@pytest.fixture
def train_with_triton_that(tmp_path, monkeypatch):
    """Only the check's own process imports Triton anew, and so finds this one."""

    monkeypatch.setattr(Race, "winner", lambda *_: "fast")

    def train(source, *flags):
        (tmp_path / "triton.py").write_text(textwrap.dedent(source))
        monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{os.environ.get('PYTHONPATH', '')}")
        corpus = make_corpus(tmp_path, side=64).path
        return patchmill("train", corpus, "--out", tmp_path / "run", *ON_GPU, "--steps", 1, *flags)

    return train


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("import os; os.abort()", "was killed by SIGABRT"),
        ("raise OSError('no C compiler')", "raised OSError: no C compiler"),
        ("import threading; threading.Event().wait()", "did not finish in 1 s"),
    ],
)
def test_a_check_that_dies_falls_back_loudly(train_with_triton_that, tmp_path, monkeypatch, capsys, source, told):
    if "finish" in told:
        monkeypatch.setattr(self_check, "SECONDS", 1)
    assert train_with_triton_that(source) == 0
    assert f"FALLING BACK to eager PyTorch, which is several times slower: its check {told}" in (
        capsys.readouterr().err
    )
    assert metrics(tmp_path / "run")[0]["loss"] > 0 and not list(tmp_path.glob("cache/self-check-*"))


@pytest.mark.gpu
def test_kernels_fast_does_not_fall_back(train_with_triton_that, capsys):
    assert train_with_triton_that("import ctypes; ctypes.string_at(0)", "--kernels", "fast") == 2
    assert "--kernels fast cannot be had: its check was killed by SIGSEGV" in capsys.readouterr().err


@pytest.mark.gpu
def test_a_gpu_in_exclusive_mode_is_checked_in_the_jobs_own_process(monkeypatch, logged):
    def refuse(_device):
        error = torch.AcceleratorError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
        error.error_code = 46
        raise error

    monkeypatch.setattr(torch.cuda, "set_device", refuse)
    monkeypatch.setattr(self_check, "isolated", lambda function, seconds: [function()])
    check = SelfCheck(GPU, torch.bfloat16, 1)
    assert check.run() is None and check.has_passed() and "takes no second process" in logged()

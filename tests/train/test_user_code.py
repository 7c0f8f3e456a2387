"""A network that shares nothing with ours, and a loss from another library, get all that ours get."""

import json
import shutil
import textwrap

import numpy as np
import onnxruntime
import pytest
import torch
from training import ON_GPU, OWN_LOSS, OWN_NETWORK, TINY, assert_same_run, make_corpus, metrics, patchmill

from patchmill.ingest import Corpus
from patchmill.train import load_model
from patchmill.train.run.checkpoint import Checkpoint

NETWORK = "--network", OWN_NETWORK
FLAGS = [*TINY, "--steps", 30, "--checkpoint-every", 15, "--validate-every", 10, "--optimizer", "muon"]
FLAGS += ["--augment", "log-polar", "--loss", OWN_LOSS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    corpus = make_corpus(folder, views=(4,) * 60, masked=True).path
    assert patchmill("train", corpus, "--out", folder / "run", *FLAGS, *NETWORK) == 0
    return folder


def test_it_learns_and_resumes_exactly_even_once_its_file_has_moved(folder, tmp_path):
    losses = [line["loss"] for line in metrics(folder / "run") if "loss" in line]
    assert np.mean(losses[-5:]) < np.mean(losses[:5])
    run = shutil.copytree(folder / "run", tmp_path / "run", ignore=shutil.ignore_patterns("last.pt"))
    moved = shutil.copy(OWN_NETWORK.partition(":")[0], tmp_path)
    assert patchmill("train", folder / "corpus", "--out", run, *FLAGS, "--network", f"{moved}:residual") == 0
    assert_same_run(run, folder / "run")


def test_eval_embed_export_and_report_agree_with_the_module(folder, tmp_path, capsys):
    run, corpus, flags = folder / "run", Corpus(folder / "corpus"), [*NETWORK, "--device", "cpu"]
    assert patchmill("eval", run, corpus.path, *flags, "--json") == 0
    assert json.loads(capsys.readouterr().out)["top1"] == pytest.approx(Checkpoint.load(run / "best.pt").scores["top1"])

    patches = np.random.default_rng(0).random((5, 2, 16, 16), np.float32)
    np.save(tmp_path / "patches.npy", patches)
    wanted = load_model(run, network=OWN_NETWORK)(torch.from_numpy(patches)).detach()
    assert wanted.shape == (5, 96) and wanted.norm(dim=1) == pytest.approx(1)
    for _ in "written", "replaced":
        assert (
            patchmill("embed", run, tmp_path / "patches.npy", "--axes", "nchw", "--out", tmp_path / "d.npy", *flags)
            == 0
        )
    np.testing.assert_allclose(np.load(tmp_path / "d.npy"), wanted, atol=0.01)  # masks are kept in eight bits

    assert patchmill("export", run, "--out", tmp_path / "model.onnx", "--channels", 2, *flags) == 0
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"patches": patches})
    np.testing.assert_allclose(found, wanted, atol=1e-5)

    assert patchmill("report", run, "--out", tmp_path / "report.html", *flags) == 0
    assert "has no scores" not in (tmp_path / "report.html").read_text()


def test_a_checkpoint_runs_no_code_unasked(folder, tmp_path, capsys):
    run, trap = shutil.copytree(folder / "run", tmp_path / "run"), tmp_path / "trap.py"
    trap.write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    checkpoint = Checkpoint.load(run / "best.pt")
    for name in "network", "loss":
        object.__setattr__(checkpoint.settings, name, f"{trap}:residual")
    (run / "best.pt").write_bytes(checkpoint.to_bytes())
    for command in (
        ["eval", run, folder / "corpus"],
        ["embed", run, folder / "corpus", "--out", tmp_path / "d.npy"],
        ["export", run, "--out", tmp_path / "model.onnx"],
        ["train", folder / "corpus", "--out", tmp_path / "tuned", "--init", run, *TINY],
    ):
        assert patchmill(*command) == 2 and "give --network" in capsys.readouterr().err
    assert patchmill("report", run, "--out", tmp_path / "report.html") == 0
    assert "give --network" in (tmp_path / "report.html").read_text() and not (tmp_path / "sprung").exists()


def test_fine_tuning_starts_from_its_weights(folder, tmp_path):
    flags = *TINY, *NETWORK, "--init", folder / "run", "--steps", 1, "--learning-rate", 1e-9
    assert patchmill("train", folder / "corpus", "--out", tmp_path, *flags) == 0
    ours, theirs = (Checkpoint.load(run / "best.pt").model["module.1.weight"] for run in (tmp_path, folder / "run"))
    torch.testing.assert_close(ours, theirs)


SOURCE = """
    import torch
    from torch import nn
    from pytorch_metric_learning.losses import ArcFaceLoss, ContrastiveLoss

    def raises(*_):
        return 1 / 0
    def no_module(*_):
        return "a network"
    def wrong_size(*_):
        return nn.Conv2d(3, 8, 3)
    def gives_maps(channels, _):
        return nn.Conv2d(channels, 8, 3)
    def weightless(*_):
        return nn.Flatten()
    def one_each(descriptors, _):
        return descriptors.sum(1)
    arc_face = ArcFaceLoss(10, 128)

    class Odd(nn.Module):
        def __init__(self, channels, size):
            super().__init__()
            self.gain, self.unused = nn.Parameter(torch.tensor(2.0)), nn.Linear(3, 3)
            self.frozen, self.last = nn.Conv2d(channels, 2, 3).requires_grad_(False), nn.LazyLinear(7)
            self.register_buffer("floor", torch.tensor(-torch.inf))
            self.register_buffer("half_zero", torch.zeros(2, dtype=torch.bfloat16))
        def forward(self, x):
            return self.last(self.frozen(x).flatten(1).maximum(self.floor) * self.gain)

    def checks_its_arguments(descriptors, labels):
        assert torch.allclose(descriptors.norm(dim=1), torch.tensor(1.0))
        assert len(labels[labels < 0].unique()) == 4 and len(labels.unique()) == 10
        return descriptors.sum()
"""


@pytest.fixture
def train_with(folder, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(textwrap.dedent(SOURCE))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "nowhere")  # so that the path is put back
    return lambda *flags: patchmill("train", folder / "corpus", "--out", "run", *TINY, "--steps", 2, *flags)


@pytest.mark.parametrize(
    ("flag", "code", "told"),
    [
        ("--network", "mine.py", "name a function, as FILE.py:NAME"),
        ("--network", "theirs.py:net", "there is no file theirs.py"),
        ("--network", "no.such.module:net", "No module named 'no'"),
        ("--network", "mine.py:absent", "has no function absent"),
        ("--network", "mine.py:raises", "mine.py:7: division by zero"),
        ("--network", "mine.py:no_module", "must give a torch.nn.Module, not str"),
        ("--network", "mine.py:wrong_size", "given patches of shape (3, 2, 16, 16), raised RuntimeError"),
        ("--network", "mine.py:gives_maps", "gives shape (3, 8, 14, 14)"),
        ("--network", "mine.py:weightless", "no weights to train"),
        ("--loss", "triplet", "choose supcon"),
        ("--loss", "mine.py:raises", "mine.py:7: division by zero"),
        ("--loss", "mine.py:one_each", "must give one number"),
        ("--loss", "mine.py:arc_face", "has weights or a memory of its own"),
        ("--head", "min", "choose from max, grid, fourier, harmonic"),
    ],
)
def test_a_mistake_is_named(train_with, capsys, flag, code, told):
    assert train_with(flag, code) == 2 and told in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        ["--network", "mine.py:Odd", "--optimizer", "muon"],
        ["--network", "mine:Odd", "--optimizer", "sgd", "--precision", "bf16"],
        ["--loss", "mine.py:checks_its_arguments"],
        ["--loss", "pytorch_metric_learning.losses:ContrastiveLoss"],
    ],
    ids=" ".join,
)
def test_code_as_people_write_it_trains(train_with, tmp_path, flags):
    assert train_with(*flags) == 0
    assert all(np.isfinite(line["loss"]) for line in metrics(tmp_path / "run")[:2])


@pytest.mark.gpu
def test_it_trains_on_a_gpu_beside_the_fast_path(tmp_path, capsys):
    """In float32, where its layout costs no copies. That is its author's choice, and the simulated GPU would object."""
    corpus = make_corpus(tmp_path, side=64).path
    assert (
        patchmill("train", corpus, "--out", tmp_path / "run", *ON_GPU, *NETWORK, "--steps", 2, "--precision", "fp32")
        == 0
    )
    assert "running eager PyTorch" in capsys.readouterr().err
    assert patchmill("train", corpus, "--out", tmp_path / "fast", *ON_GPU, *NETWORK, "--kernels", "fast") == 2
    assert "the fast path is for Patchmill's own network" in capsys.readouterr().err
    assert patchmill("embed", tmp_path / "run", corpus, "--out", tmp_path / "d.npy", *NETWORK) == 0
    assert np.linalg.norm(np.load(tmp_path / "d.npy"), axis=1) == pytest.approx(1, abs=1e-5)

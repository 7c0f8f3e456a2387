"""The commands' CUDA branches. Under the simulated GPU, any fault that it finds on the way fails the test too."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from training import AUGMENTED, ON_GPU, assert_same_run, make_corpus, metrics, patchmill, start_training, write_source

from patchmill.features import open_model
from patchmill.ingest import ingest
from patchmill.train import load_model

pytestmark = pytest.mark.gpu

STEADY = "--steps", 4, "--validate-every", 4
"""The third step and the fourth follow neither a start nor a validation."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("card")
    make_corpus(folder, side=64, ingest_with={"shard_size": 100_000})
    make_corpus(folder / "masked", side=64, masked=True, ingest_with={"compress": "lz4", "shard_size": 200_000})
    return folder


@pytest.fixture(scope="module")
def run(folder):
    """Unvalidated, so that `export` has to compute its threshold."""
    ingest(folder / "train.h5", folder / "val", split="val")
    flags = "--steps", 12, "--validate-every", 0, "--learning-rate", 1e-5  # BatchNorm's statistics settle
    assert patchmill("train", folder / "corpus", "--out", folder / "run", *ON_GPU, *flags) == 0
    return folder / "run"


@pytest.mark.parametrize(
    ("corpus", "flags", "path"),
    [
        ("corpus", ["--preset", "recipe"], "the fast path"),
        ("corpus", [*AUGMENTED], "the fast path"),
        pytest.param("corpus", ["--preset", "cartesian"], "the fast path", marks=pytest.mark.slow),
        pytest.param("corpus", [*AUGMENTED, "--head", "fourier"], "the fast path", marks=pytest.mark.slow),
        ("masked/corpus", [*AUGMENTED, "--head", "harmonic", "--masks", "ignore"], "the fast path"),
        ("masked/corpus", ["--preset", "compact"], "eager PyTorch"),
        ("corpus", ["--preset", "tiny"], "eager PyTorch"),
        ("corpus", ["--preset", "precise"], "eager PyTorch"),
        ("corpus", ["--preset", "blobboards", "--width", "8"], "eager PyTorch"),
        ("corpus", ["--width", 8], "eager PyTorch"),
        ("masked/corpus", [*AUGMENTED, "--recompute"], "the fast path"),
        ("masked/corpus", [*AUGMENTED, "--width", 8, "--blur-pool"], "eager PyTorch"),
        ("corpus", ["--width", 8, "--optimizer", "sgd", "--precision", "fp32"], "eager PyTorch"),
    ],
    ids=lambda value: " ".join(map(str, value)) if isinstance(value, list) else None,
)
def test_each_preset_trains(folder, tmp_path, capsys, corpus, flags, path):
    flags = *flags, "--kernels", "fast" if path == "the fast path" else "auto"
    assert patchmill("train", folder / corpus, "--out", tmp_path, *ON_GPU, *STEADY, *flags) == 0
    *steps, validation = metrics(tmp_path)
    assert f"running {path}" in capsys.readouterr().err
    assert [line["gradient_norm"] > 0 for line in steps] == [True] * 4 and 0 <= validation["top1"] <= 1


@pytest.mark.parametrize("corpus", ["corpus", "masked/corpus"])
def test_each_store_and_decoder_gives_the_same_run(folder, tmp_path, corpus):
    routes = [("resident", "torch"), *((store, by) for store in ("mapped", "streamed") for by in ("torch", "dali"))]
    for store, decoder in routes:
        flags = *ON_GPU, *STEADY, "--width", 2, "--store", store, "--decoder", decoder
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            assert patchmill("train", folder / corpus, "--out", tmp_path / f"{store}-{decoder}", *flags) == 0
        ours, theirs = (metrics(tmp_path / name)[0]["loss"] for name in (f"{store}-{decoder}", "resident-torch"))
        assert ours == pytest.approx(theirs, rel=1e-3)


@pytest.mark.parametrize("kernels", ["fast", pytest.param("reference", marks=pytest.mark.slow)])
def test_a_deterministic_run_resumes_to_the_bit(folder, tmp_path, kernels):
    flags = folder / "masked/corpus", *ON_GPU, *AUGMENTED, "--steps", 6, "--checkpoint-every", 3
    flags += "--deterministic", "--kernels", kernels, *["--width", 4] * (kernels == "reference")
    with start_training(*flags, "--out", tmp_path / "whole") as whole:
        assert "training for 6 steps" in whole.communicate()[1] and whole.returncode == 0
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed", ignore=shutil.ignore_patterns("last.pt", "best.pt"))
    with start_training(*flags, "--out", tmp_path / "resumed", "--store", "mapped") as resumed:
        assert "resuming from step 3" in resumed.communicate()[1] and resumed.returncode == 0
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


def test_eval_in_float32_agrees_with_the_cpus(folder, run, capsys):
    """In bf16 a near tie may go either way, so there the descriptors themselves are compared, below."""
    results = []
    for device in "cuda", "cpu":
        flags = "--json", "--device", device, "--precision", "fp32", "--patches", 48
        assert patchmill("eval", run, folder / "val", *flags) == 0
        results.append(json.loads(capsys.readouterr().out))
    for name in "threshold", "top1", "map":
        assert results[0][name] == pytest.approx(results[1][name], abs=1e-3), name


def test_eval_gives_the_scores_that_a_cpu_finds_for_the_same_descriptors(folder, run, tmp_path, capsys):
    """bf16 moves the descriptors, which the test of `embed` bounds. Given those, the scores are exact."""
    assert patchmill("embed", run, folder / "val", "--out", tmp_path / "d.npy", "--device", "cuda") == 0
    results = []
    for model, device in (run, "cuda"), (tmp_path / "d.npy", "cpu"):
        capsys.readouterr()
        assert patchmill("eval", model, folder / "val", "--json", "--device", device) == 0
        results.append(json.loads(capsys.readouterr().out))
    on_gpu, on_cpu = results
    assert 0 < on_cpu["map"] < 1
    for name, interval in on_cpu["intervals"].items():
        assert [on_gpu[name], *on_gpu["intervals"][name]] == pytest.approx([on_cpu[name], *interval], abs=1e-6), name


def test_a_model_leaves_its_descriptors_on_the_gpu(run):
    for model in run, "pixels":
        assert open_model(model, device="cuda")(torch.rand(3, 1, 64, 64, device="cuda")).is_cuda


@pytest.mark.parametrize("source", ["train.h5", "corpus"])
def test_embed_agrees_with_the_cpus(folder, run, tmp_path, source):
    for device in "cuda", "cpu":
        assert patchmill("embed", run, folder / source, "--out", tmp_path / f"{device}.npy", "--device", device) == 0
    ours, theirs = (np.load(tmp_path / f"{device}.npy") for device in ("cuda", "cpu"))
    assert (ours @ theirs.T).argmax(1).tolist() == list(range(140)) and (ours * theirs).sum(1).min() > 0.99


def test_export_computes_its_threshold_on_the_gpu(folder, tmp_path, capsys):
    write_source(tmp_path / "val.h5", side=64, masked=True, seed=1)
    corpus = ingest([folder / "train.h5", tmp_path / "val.h5"], tmp_path / "c")
    flags = "--steps", 2, "--validate-every", 0
    assert patchmill("train", corpus.path, "--out", tmp_path / "run", *ON_GPU, *flags) == 0
    capsys.readouterr()
    assert patchmill("export", tmp_path / "run", "--out", tmp_path / "model.onnx", "--device", "cuda") == 0
    said = capsys.readouterr()
    assert "95% recall of" in said.out and "running the fast path" in said.err
    session, patches = onnxruntime.InferenceSession(tmp_path / "model.onnx"), torch.rand(3, 1, 64, 64)
    (found,) = session.run(None, {session.get_inputs()[0].name: patches.numpy()})
    wanted = load_model(tmp_path / "run")(torch.cat([patches, torch.ones_like(patches)], 1))
    np.testing.assert_allclose(found, wanted.detach(), atol=1e-4)


def test_doctor_foretells_a_small_gpu(folder, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _=None: (int(7.3 * 2**30), 8 * 2**30))
    monkeypatch.chdir(folder)
    assert patchmill("doctor", "--json") == 0
    found = json.loads(capsys.readouterr().out)
    assert found["run"]["batch"] == "5,888 patches fit, by recomputing activations" and "cuda:0" in found["cards"]
    assert found["run"]["kernels"].startswith("the fast path")

"""The presets beyond the users' own recipe, and fine-tuning."""

import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from training import AUGMENTED, TINY, assert_same_run, make_corpus, metrics, patchmill, settings_of, write_source

from patchmill.ingest import Corpus, PatchmillError, ingest
from patchmill.pipeline.augment import AUGMENTATIONS
from patchmill.train import DescriptorNet, load_model, train
from patchmill.train.engine import Engine
from patchmill.train.fine_tuning import first_network, open_origin
from patchmill.train.network.making import new_network
from patchmill.train.network.operations import standardise, with_channels
from patchmill.train.optimisers import Muon, orthogonalised
from patchmill.train.run.checkpoint import Checkpoint
from patchmill.train.run.folder import RunFolder
from patchmill.train.settling import settle
from patchmill.train.step import Trainer

SHORT = [*TINY, "--steps", 4, "--validate-every", 2]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("recipes"), masked=True).path


@pytest.mark.parametrize("design", [{}, {"blur_pool": True}, {"channels": 2}, {"size": 32}, {"size": 128}], ids=str)
def test_with_wrapping_a_rotation_by_the_stride_changes_nothing(design):
    torch.manual_seed(0)
    net, plain = (DescriptorNet(width=4, wrap=wrap, **design).eval() for wrap in (True, False))
    patches = torch.rand(2, net.channels, *net.size)
    for rows in 4, 20, -12:
        torch.testing.assert_close(net(patches.roll(rows, 2)), net(patches))
        assert not torch.allclose(plain(patches.roll(rows, 2)), plain(patches), atol=1e-3)
    assert not torch.allclose(net(patches.roll(4, 3)), net(patches), atol=1e-3)


@pytest.mark.parametrize("preset", ["compact", "precise", "blobboards"])
@pytest.mark.parametrize("side", [32, 64, 128])
def test_a_preset_is_invariant_to_rotations_by_whole_strides(preset, side):
    torch.manual_seed(0)
    net = new_network(settings_of(preset, width=4), 2, (side, side)).double()
    patches = torch.rand(3, 1, side, side, dtype=torch.float64)
    for rows in 4, 20, -12:
        torch.testing.assert_close(net.eval()(patches.roll(rows, 2)), net(patches), atol=1e-6, rtol=0)
    assert not torch.allclose(net(patches.flip(3)), net(patches), atol=1e-3)


@pytest.mark.parametrize(("preset", "most"), [("tiny", 5e6), ("compact", 15e6), ("precise", 60e6)])
def test_a_small_preset_keeps_to_its_arithmetic(preset, most):
    net = new_network(settings_of(preset), 1, (64, 64)).eval()
    with FlopCounterMode(display=False) as counter:
        net(torch.rand(1, 1, 64, 64))
    assert 0.8 * most < counter.get_total_flops() <= most


def test_ignored_masks_leave_no_trace(corpus, tmp_path):
    write_source(tmp_path / "train.h5")
    unmasked = ingest(tmp_path / "train.h5", tmp_path / "corpus").path
    for name, given, masks in ("a", corpus, "ignore"), ("b", unmasked, "use"), ("c", corpus, "use"):
        assert patchmill("train", given, "--out", tmp_path / name, *SHORT, "--preset", "compact", "--masks", masks) == 0
    assert metrics(tmp_path / "a") == metrics(tmp_path / "b") != metrics(tmp_path / "c")
    assert [load_model(tmp_path / name).channels for name in "abc"] == [1, 1, 2]


def test_an_upright_head_tells_rotations_apart_and_is_trained_with_slight_ones(corpus):
    settings, _ = settle(["compact"], {"head": "upright", "width": 4}, Corpus(corpus))
    assert "max_rotation = 6.0" in settings.to_toml()
    net, patches = new_network(settings, 1, (32, 32)), torch.rand(8, 1, 32, 32)
    assert (net(patches) * net(patches.roll(8, 2))).sum(1).mean() < 0.5
    trainer = Trainer(Engine(net, torch.device("cpu"), torch.float32, False), settings)
    assert trainer.augmenter.limits == replace(AUGMENTATIONS["log-polar"], rotation=math.radians(6))


@pytest.mark.parametrize("has_bf16", [False, True])
def test_a_cpu_trains_in_bf16_if_it_has_it_and_describes_in_float32(corpus, tmp_path, monkeypatch, capsys, has_bf16):
    for name in "_is_avx512_bf16_supported", "_is_amx_tile_supported":
        monkeypatch.setattr(torch.cpu, name, lambda: has_bf16)
    assert patchmill("train", corpus, "--out", tmp_path, *SHORT, "--preset", "compact", "--precision", "auto") == 0
    assert f"eager PyTorch in {'bf16' if has_bf16 else 'fp32'}" in capsys.readouterr().err
    assert patchmill("eval", tmp_path, corpus, "--device", "cpu", "--json") == 0
    said, validated = capsys.readouterr(), Checkpoint.load(tmp_path / "best.pt").scores
    assert "in fp32" in said.err and json.loads(said.out)["threshold"] == pytest.approx(
        validated["threshold"], abs=1e-5
    )


def test_blur_pooling_softens_a_rotation_between_the_strides():
    def change(blur_pool):
        torch.manual_seed(0)
        net, patches = DescriptorNet(width=4, wrap=True, blur_pool=blur_pool, dropout=0), torch.rand(16, 1, 64, 64)
        return (net(patches.roll(2, 2)) - net(patches)).norm()

    assert change(True) < 0.5 * change(False)


@pytest.mark.parametrize("shape", [(8, 25), (32, 9), (16, 64)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -1, shape[1])
    u, _, v = torch.linalg.svd(matrix, full_matrices=False)
    inner = u.T @ orthogonalised([matrix])[0] @ v.T
    assert 0.6 < inner.diag().min() < inner.diag().max() < 1.25
    torch.testing.assert_close(inner, inner.diag().diag(), atol=1e-3, rtol=0)


def test_matrices_of_any_shapes_are_orthogonalised_together_as_they_are_alone():
    torch.manual_seed(0)
    matrices = [torch.randn(shape) for shape in [(8, 25), (32, 9), (16, 64), (1, 5)]]
    alone = [orthogonalised([matrix])[0] for matrix in matrices]
    torch.testing.assert_close(orthogonalised(matrices), alone, atol=1e-4, rtol=0)


def test_muon_follows_torchs_own_to_within_its_bf16():
    torch.manual_seed(0)
    start = torch.randn(40, 2, 3, 3)
    kernel, matrix = start.clone().requires_grad_(), start.flatten(1).clone().requires_grad_()
    ours, theirs = Muon([kernel], 0.02, 0.1, torch.float32), torch.optim.Muon([matrix], 0.02, 0.1)
    ours.found_inf = torch.zeros(())
    for _ in range(5):
        kernel.grad = torch.randn_like(kernel)
        matrix.grad = kernel.grad.flatten(1).clone()
        ours.step(), theirs.step()
    assert (kernel.flatten(1) - matrix).norm() < 0.03 * (kernel - start).norm()


@pytest.mark.parametrize("preset", ["tiny", "cartesian", "compact", "blobboards"])
def test_a_preset_learns_and_resumes_exactly(tmp_path, preset):
    assert patchmill("synth", "--out", tmp_path / "blobs.h5", "--identities", 8, "--views", 3, "--confusers", 4) == 0
    geometry = "cartesian" if preset == "cartesian" else "log-polar"
    ingest(tmp_path / "blobs.h5", tmp_path / "corpus", size=32, geometry=geometry)
    flags = tmp_path / "corpus", *TINY, "--preset", preset, "--steps", 30, "--validate-every", 15
    assert patchmill("train", *flags, "--out", tmp_path / "whole") == 0
    losses = [line["loss"] for line in metrics(tmp_path / "whole") if "loss" in line]
    assert sum(losses[-10:]) < 0.9 * sum(losses[:10])
    for limit in ["--time-limit", "1s"], ["--time-limit", "1s"], []:
        assert patchmill("train", *flags, "--out", tmp_path / "broken", *limit) == (75 if limit else 0)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize(
    ("side", "flags"),
    [
        (32, ["recipe", *AUGMENTED, "--blur-pool"]),
        (128, ["recipe", *AUGMENTED]),
        (65, ["cartesian"]),
        (32, ["precise"]),
        (128, ["compact"]),
        (65, ["tiny"]),
    ],
)
def test_other_patch_sizes_train(tmp_path, side, flags):
    corpus = make_corpus(tmp_path, views=(2,) * 5, confusers=1, side=side).path
    assert patchmill("train", corpus, "--out", tmp_path / "run", *TINY, "--steps", 1, "--preset", *flags) == 0
    assert metrics(tmp_path / "run")[0]["loss"] > 0 and load_model(tmp_path / "run").size == (side, side)


def test_presets_combine(corpus, tmp_path):
    presets = "--preset", "cartesian", "--preset", "small"
    assert patchmill("train", corpus, "--out", tmp_path, *presets, "--steps", 1) == 0
    settings = Checkpoint.load(tmp_path / "last.pt").settings
    assert (settings.views, settings.head) == (2, "grid")


def test_fine_tuning_starts_from_the_other_runs_model_and_outlives_it(corpus, tmp_path, capsys):
    first = tmp_path / "première étape"
    assert patchmill("train", corpus, "--out", first, *SHORT, "--wrap") == 0
    model = load_model(first)
    flags = corpus, "--out", tmp_path / "tuned", *SHORT[2:], "--init", first, "--learning-rate", 1e-6, "--seed", 1
    assert patchmill("train", *flags, "--width", 8) == 2
    assert "has --width 4, but this run has 8" in capsys.readouterr().err
    assert patchmill("train", *flags, "--time-limit", "1s") == 75
    shutil.rmtree(first)
    assert patchmill("train", *flags) == 0
    tuned = Checkpoint.load(tmp_path / "tuned/last.pt").network()
    assert (tuned.width, tuned.wrap) == (4, True)
    torch.testing.assert_close(dict(tuned.named_parameters()), dict(model.named_parameters()), atol=1e-5, rtol=0)

    assert patchmill("train", *flags, "--out", tmp_path / "another") == 2
    assert f"{first} does not exist" in capsys.readouterr().err


@pytest.mark.parametrize(("before", "after"), [("ignore", "use"), ("use", "ignore")])
def test_fine_tuning_goes_between_masks_and_none(corpus, tmp_path, capsys, before, after):
    first, tuned = tmp_path / "first", tmp_path / "tuned"
    assert patchmill("train", corpus, "--out", first, *SHORT, *AUGMENTED, "--masks", before) == 0
    assert patchmill("train", corpus, "--out", tuned, *SHORT, "--init", first, "--masks", after) == 0
    assert "not inherited: --augment is none, and was log-polar" in capsys.readouterr().err

    old, settings = load_model(first), RunFolder(tuned).settings()
    origin = open_origin(str(first), Corpus(corpus))
    new, patches = first_network(settings, Corpus(corpus), origin=origin).eval(), torch.rand(3, 1, 16, 16)
    ours, theirs = (net.body[0](standardise(with_channels(patches, net.channels))) for net in (new, old))
    inside = slice(None) if after == "use" else slice(1, -1)
    torch.testing.assert_close(ours[..., inside], theirs[..., inside], atol=1e-5, rtol=0)
    assert new.channels == 3 - old.channels == load_model(tuned).channels


def test_a_run_that_ends_in_a_collapse_has_failed(corpus, tmp_path, capsys):
    def flat(_channels, _size):
        layers = torch.nn.Flatten(), torch.nn.LazyLinear(4), torch.nn.Threshold(1e9, 1)
        return torch.nn.Sequential(*layers)

    assert patchmill("train", corpus, "--out", tmp_path / "hot", *TINY, "--steps", 25, "--temperature", 1000) == 0
    assert capsys.readouterr().err.count("the descriptors have collapsed: for 20 steps the loss has sat at 3.04") == 1
    assert patchmill("train", corpus, "--out", tmp_path / "sound", *TINY, "--steps", 25) == 0
    assert "collapsed" not in capsys.readouterr().err
    for _ in range(2):
        with pytest.raises(PatchmillError, match="ends with its descriptors collapsed"):
            train(corpus, tmp_path / "flat", network=flat, identities=6, views=3, steps=25, device="cpu")

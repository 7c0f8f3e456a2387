"""A trained model in other people's programs, as the README and the manual show it."""

import copy
import json
import pickle
import re
from pathlib import Path

import kornia.feature as KF
import numpy as np
import pytest
import torch
from training import TINY, make_corpus, patchmill

from patchmill.tools.inspect.unwarp import unwarp
from patchmill.tools.synth.blobs import PATTERN, Camera
from patchmill.train import load_model

ROOT = Path(__file__).parent.parent


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def execute(page, *marks):
    """Run the one snippet that holds each mark, one after another, and return their variables."""
    variables = {}
    for mark in marks:
        (snippet,) = (snippet for snippet in snippets(page) if mark in snippet)
        exec(snippet, variables)
    return variables


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The files that the snippets name."""
    folder = tmp_path_factory.mktemp("shipping")
    make_corpus(folder)
    for name, side, flags in ("run", 64, []), ("cartesian-run", 32, ["--head", "grid"]):
        corpus = make_corpus(folder / f"for-{name}", views=(3,) * 12, side=side)
        assert patchmill("train", corpus.path, "--out", folder / name, *TINY, "--steps", 30, *flags) == 0
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    torch.manual_seed(0)


def test_a_loaded_model_is_an_ordinary_module(device):
    net, patches = load_model("run"), torch.rand(10, 1, 64, 64)
    wanted = net(patches)
    assert not net.training and all(weight.requires_grad for weight in net.parameters())
    for twin in copy.deepcopy(net), pickle.loads(pickle.dumps(net)):
        assert torch.equal(twin(patches), wanted)
    moved = net.to(device, torch.float64)
    torch.testing.assert_close(moved(patches.to(device, torch.float64)).float().cpu(), wanted, atol=2e-5, rtol=0)
    blank = moved(torch.zeros(2, 1, 64, 64, dtype=torch.float64, device=device))
    torch.testing.assert_close(blank.norm(dim=1), blank.new_ones(2))


@pytest.mark.filterwarnings("ignore:var_mean", "ignore:LAF contains no keypoints")
def test_no_patches_give_no_descriptors():
    net = load_model("cartesian-run")
    assert net(torch.empty(0, 1, 32, 32)).shape == (0, 128)
    assert KF.LAFDescriptor(net, 32)(torch.rand(1, 1, 64, 64), torch.empty(1, 0, 2, 3)).shape == (1, 0, 128)


def test_a_cartesian_model_serves_kornia():
    variables = execute("docs/shipping.md", "cartesian-run")
    net, images, lafs = (variables[name] for name in ("net", "images", "lafs"))
    wanted = net(KF.extract_patches_from_pyramid(images, lafs, 32)[0])
    torch.testing.assert_close(variables["descriptors"], wanted[None])


def test_a_log_polar_model_serves_kornia_through_the_manuals_resampler():
    variables = execute("docs/shipping.md", "cartesian-run", "class LogPolar")
    assert variables["descriptors"].shape == (1, 2, 128)
    patches = Camera(torch.device("cpu")).photograph(torch.rand(6, *PATTERN), seed=0)
    images = torch.from_numpy(unwarp(patches.numpy(), 128))[:, None]
    whole = KF.laf_from_center_scale_ori(torch.full((6, 1, 2), 63.5), torch.full((6, 1, 1, 1), 64.0))
    again = KF.LAFDescriptor(variables["LogPolar"](64, 64, 5), 128)(images, whole)
    assert min(np.corrcoef(a.flatten(), b.flatten())[0, 1] for a, b in zip(again, patches, strict=True)) > 0.95

    similarity = variables["describe"](images, whole)[:, 0] @ variables["net"](patches[:, None]).T
    assert similarity.argmax(1).tolist() == list(range(6))


def test_an_exported_model_matches_at_its_own_threshold():
    assert patchmill("export", "run", "--out", "model.onnx", "--threshold", 0.9999) == 0
    variables = execute("docs/shipping.md", "onnxruntime")
    wanted = load_model("run")(torch.from_numpy(variables["patches"])).detach()
    np.testing.assert_allclose(variables["descriptors"], wanted, atol=2e-5)
    assert np.array_equal(variables["matches"], np.eye(10, dtype=bool))


def test_the_manuals_loop_learns():
    variables = execute("docs/own-code.md", "supcon_loss")
    assert variables["batch"].step == 19 and variables["loss"] < 2


def test_the_manuals_three_calls_train_score_and_export(folder, tmp_path, monkeypatch, capsys):
    (tmp_path / "corpus").symlink_to(folder / "corpus")
    monkeypatch.chdir(tmp_path)
    execute("docs/own-code.md", "export_onnx")
    assert 0 < float(capsys.readouterr().out) <= 1
    assert {"threshold", "geometry"} <= json.loads((tmp_path / "model.json").read_text()).keys()


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        return {
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
            for title in re.findall(r"(?m)^#+ (.*)", page.read_text())
        }

    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, file, anchor)

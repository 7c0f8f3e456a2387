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
    variables = execute("docs/reference/python.md", "cartesian-run")
    net, images, lafs = (variables[name] for name in ("net", "images", "lafs"))
    wanted = net(KF.extract_patches_from_pyramid(images, lafs, 32)[0])
    torch.testing.assert_close(variables["descriptors"], wanted[None])


def test_an_exported_model_matches_at_its_own_threshold():
    assert patchmill("export", "run", "--out", "model.onnx", "--threshold", 0.9999) == 0
    variables = execute("docs/patches.md", "onnxruntime")
    wanted = load_model("run")(torch.from_numpy(variables["patches"])).detach()
    np.testing.assert_allclose(variables["descriptors"], wanted, atol=2e-5)
    assert np.array_equal(variables["matches"], np.eye(10, dtype=bool))


def test_the_manuals_loop_learns():
    variables = execute("docs/reference/python.md", "supcon_loss")
    assert variables["batch"].step == 19 and variables["loss"] < 2


def test_the_manuals_three_calls_train_score_and_export(folder, tmp_path, monkeypatch, capsys):
    (tmp_path / "corpus").symlink_to(folder / "corpus")
    monkeypatch.chdir(tmp_path)
    execute("docs/reference/python.md", "export_onnx")
    assert 0 < float(capsys.readouterr().out) <= 1
    assert {"threshold", "geometry"} <= json.loads((tmp_path / "model.json").read_text()).keys()


def test_the_manuals_reading_ends_at_the_last_identity():
    variables = execute("docs/reference/python.md", "corpus[number]")
    assert variables["sample"].patches.shape == (4, 16, 16) and variables["number"] == 29


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        return {
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
            for title in re.findall(r"(?m)^#+ (.*)", page.read_text())
        }

    for page in ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md"):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, file, anchor)

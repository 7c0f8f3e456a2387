import hashlib
import itertools
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn
from training import TINY, make_corpus, patchmill

from patchmill.ingest import PatchmillError
from patchmill.train import DescriptorNet, export_onnx, load_model
from patchmill.train.export import onnx_file
from patchmill.train.export.onnx_file import check, to_onnx
from patchmill.train.export.wrapping import wrap_once
from patchmill.train.network.folding import fold
from patchmill.train.run.checkpoint import Checkpoint
from patchmill.train.settings import DESIGN, PRESETS

DESIGNS = [
    {"wrap": wrap, "blur_pool": blur, "head": head}
    for wrap, blur, head in itertools.product([False, True], [False, True], ["max", "grid"])
] + [
    {"wrap": True, "blur_pool": True, "head": "fourier"},
    {"wrap": True, "head": "harmonic", "body": "light", "descriptor_length": 33},
    {"blur_pool": True, "head": "harmonic", "body": "deep"},
    {"wrap": True, "head": "upright", "body": "light"},
]

PLAIN_OPERATORS = {
    *("Add", "Sub", "Mul", "Div", "Reciprocal", "Sqrt", "Clip", "Greater", "Cast"),
    *("ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2", "Conv", "MatMul", "Relu", "AveragePool"),
    *("Slice", "Split", "Concat", "Reshape", "Squeeze", "Unsqueeze", "Transpose"),
}
"""ONNX Runtime runs all of these on a GPU."""

CHANNELS = [(1, 1), (2, 1), (2, 2)]
"""Those that a network was trained with, and those that its file takes."""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def design_cases():
    """An export takes seconds, so the quick tests try each head and each body once, with one pair of channels."""
    for number, design in enumerate(DESIGNS):
        for channels in CHANNELS:
            quick = (number == 0 or number >= 7) and channels == CHANNELS[number % len(CHANNELS)]
            yield (pytest.param if quick else slow)(design, (21, 38), *channels)


def seasoned(**design):
    """A network whose BatchNorms are far from doing nothing."""
    torch.manual_seed(0)
    net = DescriptorNet(width=2, **design)
    with torch.no_grad():
        for norm in net.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.momentum = 1.0
                norm.weight.uniform_(0.5, 1.5)
                norm.bias.normal_(0.2, 0.2)
        net(torch.rand(8, net.channels, *net.size).cumsum(3) / net.size[1])
    return net.eval()


def run_onnx(model, patches):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options).run(None, {"patches": patches.numpy()})[0]


def metadata(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def export(run, out, *flags):
    return patchmill("export", run, "--out", out, "--device", "cpu", *flags)


def rewrite(path, **changes):
    path.write_bytes(replace(Checkpoint.load(path), **changes).to_bytes())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    make_corpus(folder, masked=True, ingest_with={"geometry": "log-polar"})
    assert patchmill("train", folder / "corpus", "--out", folder / "run", *TINY, "--steps", 6, "--wrap") == 0
    return folder / "run"


@pytest.fixture(scope="module")
def graphs():
    return {}


@pytest.fixture
def shared_graphs(graphs, monkeypatch):
    """The same weights are traced only once, however many commands export them."""

    def traced_once(net, channels):
        key = channels, *(values.numpy().tobytes() for values in net.state_dict().values())
        if key not in graphs:
            graphs[key] = to_onnx(net, channels).SerializeToString()
        return onnx.load_from_string(graphs[key])

    monkeypatch.setattr(onnx_file, "to_onnx", traced_once)


@pytest.fixture
def run(trained, shared_graphs, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.mark.parametrize("design", DESIGNS, ids=str)
def test_a_folded_copy_describes_alike_without_batch_norm(design, device):
    net, patches = seasoned(size=(20, 18), channels=2, **design).to(device), torch.rand(5, 2, 20, 18, device=device)
    with torch.backends.cudnn.flags(allow_tf32=False):
        wanted = net(patches)
        folded = fold(net.train()).to(device)
        assert net.training and torch.equal(net.eval()(patches), wanted)
        assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())
        torch.testing.assert_close(folded(patches), wanted, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("design", "size", "trained_with", "channels"),
    [
        *design_cases(),
        slow(DESIGNS[1], 32, 1, 1),
        slow(DESIGNS[0], 64, 1, 1),
        slow(DESIGNS[7], 65, 2, 2),
        (DESIGNS[4], 128, 1, 1),
    ],
    ids=str,
)
def test_the_graph_is_plain_and_equals_the_network(design, size, trained_with, channels):
    net = seasoned(size=size, channels=trained_with, **design)
    model = to_onnx(net, channels)
    onnx.checker.check_model(model, full_check=True)
    making_a_mask = {"Shape", "Expand"} if channels < trained_with else set()
    assert {node.op_type for node in model.graph.node} <= PLAIN_OPERATORS | making_a_mask
    patches = torch.rand(3, trained_with, *net.size)
    patches[:, 0] *= 255
    patches[:, channels:] = 1
    found = run_onnx(model.SerializeToString(), patches[:, :channels].contiguous())
    np.testing.assert_allclose(found, net(patches).detach(), atol=2e-5)


@pytest.mark.parametrize("channels", [slow(1), 2])
def test_flat_patches_of_any_brightness_share_one_descriptor(channels):
    net, patches = seasoned(size=33, channels=channels), torch.rand(40, channels, 33, 33)
    patches[:, 0], patches[:, 1:] = torch.linspace(0, 255, 40)[:, None, None], patches[0, 1:].clone()
    model = to_onnx(net, channels).SerializeToString()
    np.testing.assert_allclose(run_onnx(model, patches), net(patches[:1]).detach().expand(40, -1), atol=2e-5)
    assert run_onnx(model, patches[:0]).shape == (0, 128)
    assert 0 < check(model, net, channels) < 2e-5


@pytest.mark.parametrize("channels", [1, 2])
def test_export_writes_one_file_that_describes_itself(run, tmp_path, channels):
    out = tmp_path / "new/model.onnx"
    assert export(run, out, "--checkpoint", "last", "--threshold", 0.625, *["--channels", 2] * (channels == 2)) == 0
    assert sorted(out.parent.iterdir()) == [out.with_suffix(".json"), out]
    model, facts = onnx.load(out), metadata(out)
    assert (model.ir_version, [(o.domain, o.version) for o in model.opset_import]) == (8, [("", 18)])
    (given,) = model.graph.input
    assert [d.dim_param or d.dim_value for d in given.type.tensor_type.shape.dim] == ["batch", channels, 16, 16]
    (made,) = model.graph.output
    assert (made.name, [d.dim_param or d.dim_value for d in made.type.tensor_type.shape.dim]) == (
        "descriptors",
        ["batch", 128],
    )
    assert b".py" not in out.read_bytes()  # torch notes each node's stack trace, with this machine's paths

    patches = torch.rand(5, 2, 16, 16)
    patches[:, channels:] = 1
    found = run_onnx(out.read_bytes(), patches[:, :channels].contiguous())
    np.testing.assert_allclose(found, load_model(run, "last")(patches).detach(), atol=2e-5)

    assert facts["axes"] == "batch, channel, angle, log-radius"
    assert facts["axes_column_major"].split(", ") == facts["axes"].split(", ")[::-1]
    assert (facts["threshold"], facts["step"], facts["channels"]) == ("0.625", "6", str(channels))
    assert json.loads(facts["settings"])["wrap"] is True
    assert facts["corpus_fingerprint"] == Checkpoint.load(run / "last.pt").corpus["fingerprint"]


@pytest.mark.usefixtures("shared_graphs")
def test_the_threshold_is_computed_or_else_the_validations_or_else_left_out(tmp_path, capsys, monkeypatch):
    run, out, corpus = tmp_path / "run", tmp_path / "model.onnx", make_corpus(tmp_path, views=(9, 2, 3) * 40).path
    assert patchmill("train", corpus, "--out", run, *TINY, "--steps", 4) == 0
    capsys.readouterr()
    assert patchmill("eval", run, corpus, "--json") == 0
    whole = json.loads(capsys.readouterr().out)["threshold"]
    assert export(run / "best.pt", out) == 0 and "(95% interval " in capsys.readouterr().out
    assert float(metadata(out)["threshold"]) == pytest.approx(whole, abs=1e-6)
    monkeypatch.setattr("patchmill.train.export.threshold.PATCHES", 20)
    assert export(run, out) == 0 and "in a sample of" in metadata(out)["threshold_source"]

    shutil.rmtree(corpus)
    assert export(run, out) == 0 and "in the small sample of the validation" in capsys.readouterr().out
    assert float(metadata(out)["threshold"]) == Checkpoint.load(run / "best.pt").scores["threshold"]
    make_corpus(tmp_path, seed=1)
    for scores in None, {"fpr95": 0.5, "top1": 0.5}, {"fpr95": 1.0, "top1": 0.0, "threshold": None}:
        rewrite(run / "best.pt", scores=scores)
        assert export(run, out) == 0
        assert "threshold" not in metadata(out) and "no threshold can be computed" in capsys.readouterr().err

    assert export(run, out, "--channels", 2) == 2
    assert "trained without masks" in capsys.readouterr().err


def test_the_facts_lie_beside_the_model(run, tmp_path):
    for threshold in 0.25, 0.5:
        assert export(run, tmp_path / "model.onnx", "--threshold", threshold) == 0
    facts = json.loads((tmp_path / "model.json").read_text())
    assert (facts["threshold"], facts["height"], facts["axes"]) == (0.5, 16, "batch, channel, angle, log-radius")
    assert facts["onnx_sha256"] == hashlib.sha256((tmp_path / "model.onnx").read_bytes()).hexdigest()


@pytest.mark.parametrize("preset", [name if name == "recipe" else slow(name) for name in PRESETS if name != "small"])
@pytest.mark.parametrize(("precision", "tolerance"), [slow("fp32", 2e-5), ("fp16", 5e-3)])
def test_every_preset_exports_with_plain_operators_and_float32_ends(tmp_path, preset, precision, tolerance):
    design = {name: value for name, value in PRESETS[preset].items() if name in DESIGN and name != "width"}
    net, patches = seasoned(size=32, **design), 255 * torch.rand(3, 1, 32, 32)
    export_onnx(net, tmp_path / "model.onnx", precision=precision)
    graph, found = onnx.load(tmp_path / "model.onnx").graph, run_onnx(tmp_path / "model.onnx", patches)
    assert {node.op_type for node in graph.node} <= PLAIN_OPERATORS and found.dtype == np.float32
    kernels = {onnx.numpy_helper.to_array(weight).dtype for weight in graph.initializer if len(weight.dims) == 4}
    assert kernels == {np.dtype(precision.replace("fp", "float"))}
    np.testing.assert_allclose(found, net(patches).detach(), atol=tolerance)


@pytest.mark.parametrize(("size", "halos"), [((32, 32), 0), ((64, 16), 0), ((31, 32), 2), ((8, 8), 2)])
def test_wrapping_the_angle_once_changes_no_descriptor(size, halos):
    net, patches = seasoned(size=size, body="tiny", head="harmonic", wrap=True), torch.rand(3, 1, *size)
    wanted = net(patches)
    wrap_once(net)
    assert sum(layer.halo for layer in net.body) == halos
    torch.testing.assert_close(net(patches), wanted)


@pytest.mark.parametrize("channels", [slow(1), 2])
def test_float16_arithmetic_is_accurate_on_raw_pixels_and_empty_masks(tmp_path, channels):
    """On a CPU, ONNX Runtime computes a float16 graph in float32. ONNX's own evaluator rounds as a GPU does."""
    net = seasoned(size=64, channels=channels, body="tiny", head="harmonic", wrap=True)
    patches = torch.rand(4, channels, 64, 64)
    patches[0, 0], patches[1, 0], patches[2, 0] = 255 * patches[0, 0], 250 + patches[1, 0] / 4, 200.3
    patches[3, 1:] = 0
    export_onnx(net, tmp_path / "model.onnx", channels=channels, precision="fp16")
    (found,) = ReferenceEvaluator(onnx.load(tmp_path / "model.onnx")).run(None, {"patches": patches.numpy()})
    np.testing.assert_allclose(found, net(patches).detach(), atol=5e-3)


def test_each_weight_is_stored_once():
    net = DescriptorNet(body="light", width=16, head="harmonic", wrap=True)
    assert to_onnx(net, 1).ByteSize() < 1.02 * 4 * sum(weight.numel() for weight in net.parameters())


def test_a_network_that_torch_cannot_export_is_refused_with_the_cause(tmp_path):
    class ByNumPy(nn.Module):
        def forward(self, patches):
            return torch.from_numpy(np.sort(patches.numpy())).flatten(1)

    with pytest.raises(PatchmillError, match=r"torch cannot export this network to ONNX: \S"):
        export_onnx(ByNumPy(), tmp_path / "model.onnx", size=4)
    assert not list(tmp_path.iterdir())


def test_weights_beyond_float16_fail_its_check(run, tmp_path, capsys):
    assert export(run, tmp_path / "half.onnx", "--precision", "fp16", "--threshold", 0.5) == 0
    weights = Checkpoint.load(run / "best.pt").model
    rewrite(run / "best.pt", model=weights | {"norm.weight": weights["norm.weight"] * 1e7})
    assert export(run, tmp_path / "model.onnx", "--precision", "fp16", "--threshold", 0.5) == 2
    assert "Export in fp32" in capsys.readouterr().err and not (tmp_path / "model.onnx").exists()


def test_a_wrong_graph_fails_the_check_and_replaces_nothing(run, tmp_path, monkeypatch, capsys):
    def wrongly_wrapped(net, channels, trace=onnx_file.to_onnx):
        model = trace(net, channels)
        wrap = [node for node in model.graph.node if node.op_type == "Concat"][-1]
        wrap.input[:] = wrap.input[::-1]
        return model

    monkeypatch.setattr(onnx_file, "to_onnx", wrongly_wrapped)
    (tmp_path / "model.onnx").write_text("an older model")
    assert export(run, tmp_path / "model.onnx", "--threshold", 0.5, "--overwrite") == 2
    assert "failed its check" in capsys.readouterr().err
    assert (tmp_path / "model.onnx").read_text() == "an older model" and len(list(tmp_path.iterdir())) == 2


def test_export_refuses_a_diverged_model_and_to_overwrite_a_checkpoint(run, tmp_path, capsys):
    assert export(run, run / "best.pt") == 2
    assert "must end in .onnx" in capsys.readouterr().err
    weights = Checkpoint.load(run / "best.pt").model
    rewrite(run / "best.pt", model=weights | {"project.weight": weights["project.weight"] * torch.nan})
    assert export(run, tmp_path / "model.onnx", "--threshold", 0.5) == 2
    assert "diverged" in capsys.readouterr().err and not (tmp_path / "model.onnx").exists()


def test_importing_the_exporter_hides_none_of_the_modules_beside_a_users_network():
    program = "import importlib.util, patchmill.train.export.onnx_file; assert not importlib.util.find_spec('models')"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_export_names_its_extra(run, tmp_path, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "patchmill.train.export.onnx_file")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert export(run, tmp_path / "model.onnx") == 2
    assert "needs onnxruntime; `pip install 'patchmill[export]'`" in capsys.readouterr().err

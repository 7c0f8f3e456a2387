"""What export, embed, report, show, synth and demo may replace, and what they give away."""

import json
import os
import re
import resource
import shutil
import socket
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import onnx
import pytest
import torch
from corpora import floats, save_npz
from onnx import helper
from PIL import Image
from theirs import save_their_model
from training import TINY, make_corpus, patchmill, write_source

from patchmill.ingest import PatchmillError, ingest
from patchmill.ingest.base.handing_on import without_folders
from patchmill.train import export_onnx, load_model
from patchmill.train.export import onnx_file
from patchmill.train.run.checkpoint import Checkpoint

SECRET = "my secret client"
FEW = "--identities", 4, "--views", 2, "--confusers", 2, "--device", "cpu"
COMMANDS = {
    "model.onnx": ("export", "run", "--threshold", 0.5),
    "d.npy": ("embed", "run", "corpus", "--device", "cpu"),
    "page.html": ("report", "pixels", "--corpus", "corpus", "--mistakes", 1, "--device", "cpu"),
    "sheet.png": ("show", "corpus"),
    "blobs.h5": ("synth", *FEW),
}
NETWORK = """import torch
def make(channels, size):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(channels * size * size, 8))
def loss(descriptors, labels):
    return descriptors[0] @ descriptors[-1]
"""


def train(out, *flags):
    assert patchmill("train", "corpus", "--out", out, *TINY, *flags) == 0


def write(name, *flags):
    return patchmill(*COMMANDS[name], "--out", name, *flags)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    make_corpus(folder)
    for run, steps in ("run", 2), ("longer", 3):
        assert patchmill("train", folder / "corpus", "--out", folder / run, *TINY, "--steps", steps) == 0
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template, tmp_path / SECRET))


@pytest.fixture
def untraced(monkeypatch):
    """Tracing takes seconds, and the graph is not what these tests are about."""

    def flattening(net, channels):
        given = helper.make_tensor_value_info("patches", onnx.TensorProto.FLOAT, ["n", channels, *net.size])
        made = helper.make_tensor_value_info("descriptors", onnx.TensorProto.FLOAT, ["n", 256])
        graph = helper.make_graph([helper.make_node("Flatten", ["patches"], ["descriptors"])], "g", [given], [made])
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])

    monkeypatch.setattr(onnx_file, "to_onnx", flattening)
    monkeypatch.setattr(onnx_file, "check", lambda *_: 0.0)


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize(
    ("name", "theirs", "make"),
    [
        ("model.onnx", "model.onnx", save_their_model),
        ("d.npy", "d.npy", lambda path: np.save(path, floats(140, 128))),
        ("page.html", "page.html", lambda path: Path(path).write_text("<title>Patchmill report: my notes</title>")),
        ("sheet.png", "sheet.png", lambda path: Image.new("L", (9, 9)).save(path)),
        ("blobs.h5", "blobs.h5", write_source),
    ],
)
def test_another_programs_file_is_replaced_only_on_request_and_our_own_without(name, theirs, make, capsys):
    make(theirs)
    before = files()
    assert write(name) == 2 and files() == before
    said = capsys.readouterr().err
    assert theirs in said and "--overwrite" in said
    assert write(name, "--overwrite") == 0 and files()[Path(theirs)] != before[Path(theirs)]
    assert write(name) == 0


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_another_programs_json_keeps_its_name(flags):
    Path("model.json").write_text('{"threshold": 0.9}')
    assert write("model.onnx", *flags) == 0
    assert [json.loads(Path(name).read_text())["threshold"] for name in ("model.json", "model.onnx.json")] == [0.9, 0.5]


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize("name", COMMANDS)
def test_a_full_disk_changes_nothing(name, capsys):
    assert write(name) == 0
    before, limits = files(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path(name).stat().st_size - 100, limits[1]))
    try:
        status = write(name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2 and files() == before and "File too large" in capsys.readouterr().err


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize(
    ("command", "out"), [(("export", "--threshold", 0.5), "m.onnx"), (("embed", "corpus"), "d.npy")]
)
def test_only_the_same_run_replaces_what_a_run_gave(command, out, capsys):
    def made_by(run, *flags):
        return patchmill(command[0], run, *command[1:], "--out", out, "--device", "cpu", *flags)

    assert made_by("run") == 0
    assert made_by("longer") == 2 and re.search("another (model|run)", capsys.readouterr().err)
    train("run", "--steps", 4, "--extend")
    assert made_by(shutil.move("run", "elsewhere/run"), "--checkpoint", "last") == 0
    assert made_by(shutil.copy("elsewhere/run/last.pt", "kept.pt")) == 0


@pytest.mark.usefixtures("untraced")
def test_python_replaces_the_export_of_the_same_run_or_weights():
    assert write("model.onnx") == 0
    train("run", "--steps", 4, "--extend")
    export_onnx(net := load_model("run", "last"), "model.onnx", threshold=np.float32(0.25))
    assert json.loads(Path("model.json").read_text())["threshold"] == 0.25
    with torch.no_grad():
        net.project.weight += 1
    with pytest.raises(PatchmillError, match="exported from another run"):
        export_onnx(net, "model.onnx")
    export_onnx(net, "model.onnx", overwrite=True)
    export_onnx(net, "model.onnx")
    assert write("model.onnx") == 2
    with pytest.raises(PatchmillError, match="from -1 to 1"):
        export_onnx(net, "model.onnx", threshold=float("nan"))


@pytest.mark.usefixtures("untraced")
def test_an_export_that_a_tool_has_changed_is_the_users_work():
    assert write("model.onnx") == 0
    onnx.save(onnx.load("model.onnx"), "model.onnx")
    assert write("model.onnx") == 2


@pytest.mark.usefixtures("untraced")
def test_a_model_never_lies_beside_anothers_facts(monkeypatch):
    """A kill may come before or after any change of a name."""
    assert write("model.onnx") == 0
    states = []

    def watched(change):
        def call(*arguments, **options):
            change(*arguments, **options)
            facts = json.loads(Path("model.json").read_text()) if Path("model.json").exists() else {}
            recorded = {entry.key: entry.value for entry in onnx.load("model.onnx").metadata_props}
            states.append((float(recorded["threshold"]), facts.get("threshold")))

        return call

    for name in "replace", "link", "unlink":
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    assert write("model.onnx", "--threshold", 0.75) == 0
    assert list(dict.fromkeys(states)) == [(0.5, None), (0.75, None), (0.75, 0.75)]


@pytest.mark.usefixtures("untraced")
def test_a_file_that_appears_during_the_export_stays(monkeypatch):
    monkeypatch.setattr(onnx_file, "check", lambda *_: Path("model.json").write_text("mine"))
    before = files()
    assert write("model.onnx") == 2 and files() == before | {Path("model.json"): b"mine"}


def test_synth_does_not_turn_a_run_into_a_corpus(capsys):
    before = files()
    assert patchmill("synth", *FEW, "--out", "run", "--overwrite") == 2 and files() == before
    assert "holds a training run" in capsys.readouterr().err


def test_descriptors_are_replaced_only_by_those_of_the_same_patches(capsys):
    def embed(source, out, *flags):
        return patchmill("embed", "run", source, "--out", out, "--device", "cpu", *flags)

    write_source("val.h5", seed=1)
    assert embed("corpus", "d.npy", "--labels", "rows.csv") == 0
    assert embed("corpus", "e.npy", "--labels", "rows.csv") == 0
    ingest("val.h5", "corpus", append=True)
    assert embed("corpus", "d.npy", "--labels", "rows.csv") == 0
    assert np.array_equal(np.load("d.npy", mmap_mode="r"), np.load("d.npy")) and len(np.load("d.npy")) == 280
    assert embed("corpus", "d.npy", "--split", "val") == embed("val.h5", "d.npy") == 2
    assert capsys.readouterr().err.count("other patches") == 2
    assert embed("corpus", "v.npy", "--split", "val", "--labels", "rows.csv") == 2
    Path("rows.csv").write_text(Path("rows.csv").read_text().replace('"val"', '"test"', 1))
    assert embed("corpus", "d.npy", "--labels", "rows.csv") == 2
    assert embed("val.h5", "v.npy") == embed("val.h5", "v.npy") == 0 and embed("train.h5", "v.npy") == 2


def test_the_stored_descriptors_are_known_and_a_newer_format_is_kept(capsys):
    stored = Path(__file__).parent.parent / "data/shipped-v2/descriptors.npy"
    np.save("patches.npy", np.arange(8, dtype=np.float32).reshape(2, 2, 2))
    command = "embed", "pixels", "patches.npy", "--size", 2, "--out", shutil.copy(stored, "d.npy")
    assert patchmill(*command) == 0
    np.testing.assert_allclose(np.load("d.npy"), np.load(stored), atol=1e-6)
    Path("d.npy").write_bytes(stored.read_bytes().replace(b'"version": 1', b'"version": 2'))
    assert patchmill(*command) == 2 and "newer Patchmill" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [
        "export run --out run/run.onnx",
        "export run --out corpus/manifest.onnx",
        "embed run corpus --out run/best.pt",
        "embed run corpus --out longer/previous.pt",
        "embed run corpus --out corpus/train-g001-00000.tar",
        "embed run corpus --out d.npy --labels run/metrics.jsonl",
        "embed run train.h5 --out train.h5",
        "embed theirs.onnx corpus --out theirs.onnx",
        "show corpus --out photo.jpg",
    ],
)
def test_not_even_overwrite_replaces_an_input_or_a_file_of_a_run_or_a_corpus(command):
    save_their_model("theirs.onnx")
    Image.new("L", (9, 9)).save("photo.jpg")
    before = files()
    assert patchmill(*command.split(), "--overwrite") == 2 and files() == before


def test_synth_keeps_a_file_of_other_flags_or_one_that_was_added_to():
    assert write("blobs.h5") == 0 and write("blobs.h5", "--hard") == 2
    with h5py.File("blobs.h5", "r+") as file:
        file["notes"] = "mine"
    assert write("blobs.h5") == 2


def test_the_demo_leaves_a_users_corpus_and_run_alone(capsys):
    before = files()
    assert patchmill("demo", "--out", ".", "--device", "cpu") == 2 and files() == before
    assert "choose another --out" in capsys.readouterr().err


def test_transposed_patches_are_embedded_only_with_their_axes(capsys):
    angle, radius = np.ogrid[: 2 * np.pi : 2 * np.pi / 16, :16]
    phase = np.random.default_rng(0).uniform(0, 2 * np.pi, (40, 1, 1))
    patches = np.float32(np.sin(angle + phase + radius / 5))
    save_npz(Path("right.npz"), patches)
    save_npz(Path("turned.npz"), patches.mT)
    checkpoint = Checkpoint.load(Path("run/best.pt"))
    Path("m.pt").write_bytes(replace(checkpoint, corpus=checkpoint.corpus | {"log_polar": True}).to_bytes())
    assert patchmill("embed", "m.pt", "turned.npz", "--out", "a.npy") == 2 and "--axes" in capsys.readouterr().err
    assert patchmill("embed", "m.pt", "turned.npz", "--out", "a.npy", "--axes", "nwh") == 0
    assert patchmill("embed", "m.pt", "right.npz", "--out", "b.npy") == 0
    np.testing.assert_allclose(np.load("a.npy"), np.load("b.npy"), atol=1e-5)


def test_no_file_that_is_handed_on_names_this_machine(tmp_path):
    here, host = Path.cwd(), f"{socket.gethostname()}.cluster:29500"
    Path("net.py").write_text(NETWORK)
    network = "--network", here / "net.py:make"
    train("first", *network, "--steps", 1)
    train(here / "a/run", *network, "--loss", here / "net.py:loss", "--init", here / "first", "--steps", 1)
    Path("a/run/timing.json").write_text(json.dumps({f"meeting the other ranks at {host}": 1.0}))
    Path("longer/best.pt").write_text("damaged")
    about = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(about | {"corpus": str(here / "gone for good/corpus")}))

    assert patchmill("export", here / "a/run", *network, "--out", "out/m.onnx", "--device", "cpu") == 0
    models = (here / name for name in ("a/run", "run", "longer", "out/m.onnx"))
    assert patchmill("report", *models, *network, "--out", "out/r.html", "--device", "cpu") == 0
    assert patchmill("report", here / "a/run", "--out", "out/unscored.html", "--device", "cpu") == 0
    assert patchmill("embed", here / "out/m.onnx", here / "corpus", "--out", "out/d.npy", "--labels", "out/l.csv") == 0
    assert patchmill("show", here / "corpus", "--out", "out/s.png") == 0
    for path in *Path("out").iterdir(), *Path("a/run").glob("*.pt"):
        for secret in "secret", "client", "for good", tmp_path.name, host, "site-packages":
            assert secret.encode() not in path.read_bytes(), (path, secret)
    assert SECRET not in str(Image.open("out/s.png").info)
    settings, page = json.loads(Path("out/m.json").read_text())["settings"], Path("out/r.html").read_text()
    assert (settings["init"], settings["network"], settings["loss"]) == ("first", "net.py:make", "net.py:loss")
    assert all(words in page for words in ("run (1)", "run (2)", "longer/best.pt is damaged", "corpus does not exist"))


def test_images_that_a_list_names_from_elsewhere_keep_only_their_names(tmp_path):
    for number, pixels in enumerate(np.uint8(255 * floats(8, 16, 16))):
        Image.fromarray(pixels).save(f"{number}.png")
    lines = (f"{Path.cwd() / f'{number}.png'},{number // 2}\n" for number in range(8))
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/val.csv").write_text("file,label\n" + "".join(lines))
    ingest(tmp_path / "lists/val.csv", "listed")
    assert patchmill("embed", "pixels", "listed", "--out", "d.npy", "--labels", "rows.csv") == 0
    assert patchmill("report", "pixels", "--corpus", "listed", "--out", "page.html", "--device", "cpu") == 0
    for text in Path("rows.csv").read_text(), Path("page.html").read_text():
        assert ".png" in text and SECRET not in text


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("raised OSError at /srv/ann/net.py:7: no room", "raised OSError at net.py:7: no room"),
        ("No such file: '/srv/ann lee/w.pt'", "No such file: 'w.pt'"),
        ("https://files.lab:8000/ann/corpus/a.tar fails: files.lab is down", "corpus/a.tar fails: the server is down"),
        ("../../ann/run has 3/4 of its steps, and/or 5 MB/s", "run has 3/4 of its steps, and/or 5 MB/s"),
    ],
)
def test_a_message_loses_its_folders_and_nothing_else(message, shown):
    assert without_folders(message, "https://ann:word@files.lab:8000/ann/corpus") == shown

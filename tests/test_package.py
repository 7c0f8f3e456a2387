"""The package as it is installed, away from the checkout."""

import ast
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from training import TINY, make_corpus

ROOT = Path(__file__).parent.parent
LAYERS = ["ingest", "features", "pipeline", "train", "tools"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    copy = tmp_path_factory.mktemp("repository")
    for layer in *LAYERS, "package":
        shutil.copytree(ROOT / layer, copy / layer, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, copy)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for command in ["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Copy"]:
        subprocess.run(["git", *command], cwd=copy, check=True)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    out = tmp_path_factory.mktemp("dist")
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", out, repository], check=True, capture_output=True
    )
    return next(out.glob("*.whl"))


def test_the_wheel_holds_every_module_and_nothing_at_the_top_level(wheel):
    wanted = {f"patchmill/{path.relative_to(ROOT)}" for layer in LAYERS for path in (ROOT / layer).rglob("*.py")}
    wanted |= {"patchmill/__init__.py", *(f"patchmill/{layer}/py.typed" for layer in LAYERS)}
    wanted |= {f"patchmill/features/pretrained/{name}" for name in ("model.onnx", "best.pt")}
    wanted |= {f"patchmill/tools/report/{path.name}" for path in (ROOT / "tools/report").glob("*.*")}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == wanted


def test_the_wheel_describes_a_photo_with_its_own_model_and_no_torch(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    shutil.copy(ROOT / "tests/data/shipped-v1/photos/a.png", tmp_path)
    script = """
import sys, patchmill
keypoints, descriptors = patchmill.features.describe("pretrained", "a.png")
assert descriptors.shape == (len(keypoints), 128) and len(keypoints) and "torch" not in sys.modules
print(patchmill.features.__file__)
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).startswith(str(tmp_path))


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_copy_runs(wheel, repository, tmp_path, origin):
    # A new environment that sees this one's libraries, but not its editable Patchmill.
    venv.create(tmp_path / "env")
    site = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "env"}))
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""}

    def run(program, *arguments):
        command = [tmp_path / "env/bin" / program, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    what = wheel if origin == "wheel" else f"git+{repository.as_uri()}"
    run("python", "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", what)
    (tmp_path / "train.py").write_text("raise SystemExit('a user file must shadow nothing')")
    assert run("python", "-c", "import patchmill.train as t; print(t.__file__)").startswith(str(site))
    before, after = map(float, re.findall(r"FPR95 ([\d.]+)%", run("patchmill", "demo", "--steps", "12")))
    assert before > 30 and after < before


def imports():
    """Each module and one that it imports, anywhere in its text, as paths like ("train", "run", "folder")."""
    for path in (path for layer in LAYERS for path in (ROOT / layer).rglob("*.py")):
        module = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("patchmill."):
                for name in node.names:
                    target = (*node.module.split(".")[1:], name.name)
                    if not ROOT.joinpath(*target).with_suffix(".py").exists():
                        target = target[:-1]
                    yield module, (*target, "__init__") if ROOT.joinpath(*target).is_dir() else target


def test_imports_run_one_way():
    for module, target in imports():
        assert LAYERS.index(target[0]) <= LAYERS.index(module[0]), f"{module} imports {target}"
        assert {module[0], target[0]} != {"pipeline", "features"}


def test_no_modules_or_folders_import_each_other():
    """Among the entries of any one folder."""
    graph = defaultdict(set)
    for module, target in imports():
        if module != target:
            depth = next(n for n, (a, b) in enumerate(zip(module, target, strict=False), 1) if a != b)
            graph[module[:depth]].add(target[:depth])
    TopologicalSorter(graph).prepare()


def test_training_on_a_local_corpus_loads_no_code_that_builds_or_fetches_one(tmp_path):
    words = "train", make_corpus(tmp_path).path, "--out", tmp_path / "run", *TINY, "--steps", 1
    script = "import sys; from patchmill.tools.cli import main; assert not main(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script, *map(str, words)], text=True).split()
    foreign = r"patchmill\.(ingest\.(sources|build|photos|remote)|features|train\.export)|h5py|cv2|requests"
    assert "patchmill.train.loop" in loaded and not [name for name in loaded if re.match(foreign, name)]


@pytest.mark.parametrize("command", ["patchmill.tools", "patchmill.ingest", "patchmill.train"])
def test_help_does_not_import_torch(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", command, "--help"], capture_output=True, text=True
    )
    assert result.stdout.startswith("usage:")
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)

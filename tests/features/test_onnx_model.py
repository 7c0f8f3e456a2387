"""Damage to an ONNX file, and the devices that ONNX Runtime is given."""

import json
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import EPFail
from PIL import Image
from theirs import save_their_model
from training import make_corpus, patchmill

from patchmill.features import open_model
from patchmill.ingest import PatchmillError

DATA = Path(__file__).parent.parent / "data"
SEALED, UNSEALED = DATA / "shipped-v2/model.onnx", DATA / "shipped-v1/model.onnx"
PATCHES = np.random.default_rng(0).random((3, 1, 4, 4), np.float32)
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved_again(path, **metadata):
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {entry.key: entry.value for entry in model.metadata_props} | metadata)
    onnx.save(model, "again.onnx")
    return "again.onnx"


def test_damage_anywhere_in_an_export_is_noticed():
    whole = SEALED.read_bytes()
    damaged = [whole + b"\0" * 8, whole + whole]
    for at in *range(64), *range(64, len(whole), 13), *range(len(whole) - 64, len(whole)):
        flipped = whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]
        damaged += [flipped, whole[:at], whole[:at] + bytes(len(whole[at : at + 64])) + whole[at + 64 :]]
    for data in set(damaged) - {whole}:
        Path("model.onnx").write_bytes(data)
        with pytest.raises(PatchmillError, match="fails its checksum" if len(data) > 20 else "cannot load"):
            open_model("model.onnx")


def test_an_export_is_ordinary_onnx_and_opens_after_a_tool_has_changed_it():
    from onnxruntime.quantization import quantize_dynamic

    onnx.checker.check_model(SEALED, full_check=True)
    assert onnx.load(SEALED).producer_name == "patchmill"
    wanted = open_model(SEALED)(PATCHES)
    np.testing.assert_allclose(wanted, PATCHES.reshape(3, -1)[:, :2] / np.hypot(*PATCHES[:, 0, 0, :2].T)[:, None], 1e-5)
    assert np.array_equal(open_model(saved_again(SEALED, author="me", version="7"))(PATCHES), wanted)
    quantize_dynamic(SEALED, "small.onnx")
    np.testing.assert_allclose(open_model("small.onnx")(PATCHES), wanted, atol=0.02)


@pytest.mark.parametrize(
    ("metadata", "told"),
    [
        ({"patchmill_format_version": "2"}, "upgrade Patchmill"),
        ({"patchmill_format_version": "one"}, "damaged metadata"),
        ({"outer_radius_sigmas": "1x.0"}, "outer_radius_sigmas cannot be '1x.0'"),
        ({"outer_radius_sigmas": "0.1"}, "damaged metadata"),
        ({"inner_radius_sigmas": "nan"}, "damaged metadata"),
        ({"geometry": "log-polas"}, "damaged metadata"),
    ],
)
def test_metadata_that_cannot_be_right_is_refused(metadata, told):
    with pytest.raises(PatchmillError, match=told):
        open_model(saved_again(UNSEALED, **metadata))


def test_damage_to_the_names_in_a_file_without_a_checksum_ends_in_a_message():
    whole, refused = UNSEALED.read_bytes(), 0
    for name in b"patchmill", b"patches", b"descriptors", b"batch", b"log-polar", b"inner_radius", b"outer_radius":
        Path("model.onnx").write_bytes(whole.replace(name, b"\xff" + name[1:]))
        refused += 1
        with suppress(PatchmillError):
            open_model("model.onnx")(np.zeros((2, 1, 16, 16), np.float32))
            refused -= 1
    assert refused >= 4


@pytest.fixture
def gpus(monkeypatch):
    """A build with CUDA and two GPUs, beneath ONNX Runtime's own Python layer, which does the falling back."""
    started, create = [], onnxruntime.InferenceSession._create_inference_session

    def create_on_the_cpu(session, providers, *rest):
        options = dict(provider for provider in providers if isinstance(provider, tuple)).get(CUDA)
        create(session, [CPU], *rest)
        if options is not None:
            if int(options["device_id"]) > 1:
                raise RuntimeError("Invalid device ID")
            started.append(int(options["device_id"]))
            session._providers = [CUDA, CPU]

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Skip loading CUDA and cuDNN DLLs"))
    monkeypatch.setattr(onnxruntime.InferenceSession, "_create_inference_session", create_on_the_cpu)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    return started


@pytest.fixture(
    params=[
        "describe m.onnx a.png --radii 1,8 --max-keypoints 9 --out f.h5",
        "embed m.onnx corpus --out d.npy",
        "eval m.onnx corpus --json",
        "report m.onnx --corpus corpus --mistakes 1 --out r.html",
    ]
)
def command(request, tmp_path):
    make_corpus(tmp_path, views=(2,) * 8, confusers=0)
    save_their_model("m.onnx")
    Image.open(DATA / "shipped-v1/photos/a.png").save("a.png")
    return request.param.split()


def test_the_asked_gpu_is_used_or_refused(command, gpus, capsys):
    assert patchmill(*command, "--device", "cuda:2") == 2 and "Invalid device ID" in capsys.readouterr().err
    assert patchmill(*command, "--device", "cuda:1") == 0 and gpus == [1]
    assert "--json" not in command or json.loads(capsys.readouterr().out)


def test_without_cuda_only_auto_takes_the_cpu(command, device, monkeypatch, capsys):
    """Torch may have a GPU all the same."""
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    assert patchmill(*command, "--device", "cuda") == 2 and "onnxruntime-gpu" in capsys.readouterr().err
    assert patchmill(*command) == 0


def test_a_gpu_that_fails_later_is_not_left_for_the_cpu(gpus, monkeypatch):
    failures = [EPFail("the GPU is lost")]
    model, run = open_model(SEALED, device="cuda"), onnxruntime.capi._pybind_state.InferenceSession.run

    def failing_once(*arguments):
        if failures:
            raise failures.pop()
        return run(*arguments)

    monkeypatch.setattr(onnxruntime.capi._pybind_state.InferenceSession, "run", failing_once)
    with pytest.raises(PatchmillError, match="the GPU is lost"):
        model(PATCHES)


def test_opening_on_a_cpu_leaves_stdout_to_the_other_threads(monkeypatch):
    streams, session = [], onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *a, **k: streams.append(sys.stdout) or session(*a, **k))
    open_model(SEALED)
    assert streams == [sys.stdout]

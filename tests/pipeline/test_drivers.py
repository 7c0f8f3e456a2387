"""A GPU that is there, and a torch that cannot use it. `nvidia-smi` is a script that answers as the real one does."""

import json
import os

import pytest
import torch
from training import TINY, make_corpus, patchmill

from patchmill.ingest import PatchmillError
from patchmill.pipeline import drivers
from patchmill.pipeline.devices import resolve_device

NO_DRIVER = "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def has(answer, status=0, cuda="13.0", on_the_bus=True):
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if answer is not None:
            (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\necho "{answer}"\nexit {status}\n')
            (tmp_path / "nvidia-smi").chmod(0o755)
        (slot := tmp_path / "pci/0000:17:00.0").mkdir(parents=True)
        (slot / "vendor").write_text("0x10de\n" if on_the_bus else "0x8086\n")
        (slot / "class").write_text("0x030200\n")
        monkeypatch.setattr(drivers, "PCI_DEVICES", slot.parent)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    return has


@pytest.mark.parametrize(
    ("gpu", "cuda", "told"),
    [
        ("NVIDIA B200, 570.133.20, 10.0", "13.0", r"B200, driver 570.133.20.*needs driver 580.*TORCH=2.11.0\+cu128"),
        ("NVIDIA H100 80GB HBM3, 535.183.01, 9.0", "13.0", r"torch==2.13.0\+cu126 --index-url \S+/whl/cu126`"),
        ("NVIDIA GeForce RTX 4090, 580.65.06, 8.9", None, r"built without CUDA. torch 2.13.0\+cu130 would work"),
        ("NVIDIA A100, 470.82.01, 8.0", "12.6", "needs driver 525.*Any torch from 2.11 on needs driver 525"),
        ("Tesla K80, 470.82.01, 3.7", "12.6", "compute capability 5.0"),
        ("NVIDIA H100, 580.65.06, 9.0", "13.0", "cannot reach it, though it suits that driver"),
    ],
)
def test_the_driver_and_the_torch_that_would_work_are_named(machine, logged, gpu, cuda, told):
    machine(gpu, cuda=cuda)
    with pytest.raises(PatchmillError, match=told):
        resolve_device("cuda")
    assert resolve_device("auto").type == "cpu" and "this machine has an NVIDIA GPU" in logged()


@pytest.mark.parametrize(
    ("answer", "status", "told"),
    [
        (NO_DRIVER, 9, "couldn't communicate"),
        (None, 0, "there is no nvidia-smi"),
        ("Failed to initialize NVML", 18, "NVML"),
    ],
)
@pytest.mark.parametrize("on_the_bus", [True, False])
def test_a_gpu_without_a_driver_is_found_on_the_bus(machine, logged, answer, status, told, on_the_bus):
    machine(answer, status, on_the_bus=on_the_bus)
    resolve_device("auto")
    assert ("no working driver" in logged() and told in logged()) if on_the_bus else not logged()


def test_a_gpu_that_is_hidden_or_not_the_jobs_is_no_trouble(machine, logged, tmp_path, monkeypatch):
    machine("No devices were found", 6)
    resolve_device("auto")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA B200, 570.1, 10.0\n")
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "")
    resolve_device("auto")
    assert not logged()


@pytest.mark.parametrize(
    ("capability", "targets", "usable"),
    [
        ((10, 0), "sm_50 sm_80 sm_86 sm_90", False),
        ((7, 0), "sm_75 sm_80 sm_120 compute_120", False),
        ((8, 9), "sm_75 sm_80 sm_86 sm_90a", True),
        ((13, 0), "sm_90 compute_120", True),
    ],
)
def test_a_gpu_that_torch_sees_may_still_have_no_kernels(machine, monkeypatch, capability, targets, usable):
    machine("NVIDIA X, 580.65.06, {}.{}".format(*capability))
    answers = {"is_available": True, "current_device": 0, "get_device_capability": capability}
    for name, answer in (answers | {"get_arch_list": targets.split()}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    if usable:
        assert resolve_device("cuda") == torch.device("cuda", 0)
    else:
        with pytest.raises(PatchmillError, match=rf"no kernels .* torch 2.13.0\+cu{130 if capability[0] > 9 else 126}"):
            resolve_device("cuda")


def test_train_and_doctor_say_so(machine, tmp_path, capsys):
    corpus = make_corpus(tmp_path).path
    machine("NVIDIA B200, 570.133.20, 10.0", cuda=None)
    assert patchmill("train", corpus, "--out", tmp_path / "run", *TINY, "--device", "auto", "--steps", 1) == 0
    assert "warning: device auto: chose cpu" in (said := capsys.readouterr().err) and "2.11.0+cu128 would work" in said
    assert patchmill("doctor", corpus, "--json") == 0
    assert json.loads(capsys.readouterr().out)["cards"].startswith("CANNOT BE USED: this machine has an NVIDIA GPU")

"""`bench card` must not fail on a slip of its own when a GPU arrives, nor pass a GPU that computes wrongly."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from training import patchmill

from patchmill.tools.bench import card, verdicts
from patchmill.tools.bench.trial import Failure

STAND_INS = """
import os, time
from patchmill.tools.bench.trial import Failure, Skip

def set_up(trial): yield {"device": "cuda:3", "small": True, "fast_path": False, "size": {"views": 2}}
def crash(trial): yield {"before": 1}; os.abort()
def hang(trial): yield {"before": 2}; time.sleep(600)
def wrong(trial): yield {"error": float("nan")}; yield Failure("too far off")
def absent(trial): yield Skip("no such thing here")
def sound(trial): yield trial.flags("tiny")
tiny_step = hang
"""


@pytest.mark.slow
def test_every_part_runs_small_and_leaves_nothing_behind(device, tmp_path, monkeypatch):
    for name in "TMPDIR", "XDG_CACHE_HOME":
        monkeypatch.setenv(name, str(tmp_path))
    words = [sys.executable, "-m", "patchmill.tools", "bench", "card", "--json", "--small", "--minutes", "60"]
    result = subprocess.run([*words, "--device", device.type], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    parts, on_gpu = json.loads(result.stdout)["parts"], device.type == "cuda"
    wanted = dict.fromkeys(card.MOST_SECONDS, "pass")
    if not on_gpu:
        wanted |= dict.fromkeys(["self_check", "training", "memory"], "skipped")
    assert {name: part["status"] for name, part in parts.items()} == wanted
    assert not list(tmp_path.iterdir())

    assert torch.__version__.startswith(parts["set_up"]["versions"]["torch"])
    assert [route["equal_batches"] for route in parts["batches"].values() if isinstance(route, dict)] == [8] * 10
    assert parts["inference"]["recipe"]["descriptors"] == 40
    assert [parts["describing"][model]["descriptors"] for model in ("tiny", "compact", "pretrained")] == [50] * 3
    for preset in "recipe", "tiny", "compact":
        assert parts["resuming"][preset]["resumed_from"] == 2 and parts["resuming"][preset]["tensors"] > 30
        step = parts[f"{preset}_step"]["auto"]
        assert step["patches"] == 11 and not (on_gpu and failures(verdicts.compiles_correctly(step)))
        assert any("conv" in name.lower() or "xmma" in name for name in step["ms_by_kernel"])
    if on_gpu:
        assert parts["set_up"]["name"] == torch.cuda.get_device_name()
        for name in "first_loss", "first_gradient_norm":  # rounding counts for more in so small a batch
            assert parts["training"]["fast"][name] == pytest.approx(parts["training"]["reference"][name], rel=0.03)
        assert parts["recipe_step"]["uncompiled"]["ways"].keys() == {"fast", "reference"}
        assert parts["recipe_step"]["auto"]["floor"]["step_tflop"] == pytest.approx(11 * 3 * 846e-6, rel=0.01)


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    (tmp_path / "stand_ins.py").write_text(STAND_INS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(card, "PARTS_MODULE", "stand_ins")
    return lambda **limits: monkeypatch.setattr(card, "MOST_SECONDS", {"set_up": 60} | limits)


@pytest.mark.slow
def test_one_failure_hides_no_other(stand_ins, capsys):
    stand_ins(crash=60, hang=6, wrong=60, absent=60, tiny_step=6, sound=60)
    assert patchmill("bench", "card", "--json") == 1
    said = capsys.readouterr().out
    found = json.loads(said, parse_constant=pytest.fail)
    assert found["status"] == "fail" and len(said.splitlines()) == len(found["parts"]) + 1
    assert {name: (part["status"], part.get("why", "")[:24]) for name, part in found["parts"].items()} == {
        "set_up": ("pass", ""),
        "crash": ("fail", "it was killed by SIGABRT"),
        "hang": ("fail", "it did not finish in 6 s"),
        "wrong": ("fail", "too far off"),
        "absent": ("skipped", "no such thing here"),
        "tiny_step": ("incomplete", "it did not finish in 6 s"),
        "sound": ("pass", ""),
    }
    assert (found["parts"]["crash"]["before"], found["parts"]["hang"]["before"]) == (1, 2)
    assert (found["parts"]["sound"]["device"], found["parts"]["sound"]["views"]) == ("cuda:3", 2)


def test_results_are_written_as_they_come(stand_ins, capsys, monkeypatch):
    stand_ins(wrong=60, sound=60)
    written, isolated = [], card.isolated

    def noting_the_output(*arguments, seconds):
        written.append(capsys.readouterr().out.split()[:4])
        return isolated(*arguments, seconds=seconds)

    monkeypatch.setattr(card, "isolated", noting_the_output)
    assert patchmill("bench", "card") == 1
    assert written == [[], ["set", "up", "status", "pass"], ["wrong", "status", "fail", "seconds"]]
    assert "pass set_up, sound fail wrong" in " ".join(capsys.readouterr().out.split())


def test_parts_that_all_hang_each_get_some_time_and_end_within_eight_minutes(monkeypatch):
    limits = []

    def take_all_the_time(*_, seconds):
        limits.append(seconds)
        yield {"device": "cuda:0", "small": False, "fast_path": True, "size": {}}

    monkeypatch.setattr(card, "isolated", take_all_the_time)
    monkeypatch.setattr(card, "monotonic", lambda: sum(limits))
    assert patchmill("bench", "card") == 0
    assert len(limits) == 13 and min(limits) >= 20 and sum(limits) < 480


def test_a_device_that_is_not_there_is_a_failure(capsys):
    assert patchmill("bench", "card", "--device", "cuda:99", "--json") == 1
    assert "cuda:99" in json.loads(capsys.readouterr().out)["parts"]["set_up"]["why"]


def failures(*findings):
    return [finding.reason for some in findings for finding in some if isinstance(finding, Failure)]


EAGER = {"first_loss": 8.7, "first_gradient_norm": 2.0, "last_loss": 2.5, "top1": 0.99}


@pytest.mark.parametrize(
    ("ours", "told"),
    [
        ({"first_loss": 8.72, "first_gradient_norm": 2.1, "last_loss": 2.55, "top1": 0.98}, []),
        ({"first_loss": 9.0}, ["first loss"]),
        ({"first_gradient_norm": 1.0}, ["first gradient norm"]),
        ({"last_loss": 2.7}, ["last losses"]),
        ({"last_loss": math.nan}, ["last losses", "not learnt"]),
        ({"top1": 0.96}, ["top-1", "not learnt"]),
    ],
)
def test_a_run_that_strays_from_eager_pytorch_fails(ours, told):
    ours = EAGER | ours
    found = failures(
        verdicts.same_first_step("it", ours, EAGER), verdicts.same_ending(ours, EAGER), verdicts.has_learnt("it", ours)
    )
    assert all(words in reason for words, reason in zip(told, found, strict=True))


def test_one_wrong_descriptor_fails_and_so_do_descriptors_that_are_all_alike():
    on_cpu, ours, alike = np.eye(20), np.eye(20), np.full((20, 4), 0.5)
    assert not failures(verdicts.same_descriptors("it", ours, on_cpu))
    ours[7, [7, 8]] = np.cos(0.2), np.sin(0.2)
    assert failures(verdicts.same_descriptors("it", ours, on_cpu)) == ["it: its descriptors are not the CPU's"]
    assert "alike" in failures(verdicts.same_descriptors("it", alike, alike))[0]


@pytest.mark.parametrize(
    ("kernels", "change", "told"),
    [
        ("compiled", {"times_as_long": 0.95}, []),
        ("compiled", {"times_as_long": 0.8}, ["chose fast, but compiled is quicker"]),
        ("compiled", {"first_loss": 8.0}, ["first loss of the compiled step"]),
        ("compiled", {"not_measured": "no compiler"}, ["did not run: no compiler"]),
        ("fast", {"peak_gib": 10.5}, ["more memory"]),
    ],
)
def test_a_step_that_is_wrong_slow_or_too_large_fails(kernels, change, told):
    way = EAGER | {"times_as_long": 1, "peak_gib": 9, "estimated_gib": 10}
    ways = dict.fromkeys(["fast", "reference", "compiled"], way) | {kernels: way | change}
    step = {"kernels": "fast", "ways": ways}
    found = failures(
        verdicts.within_the_estimate(step), verdicts.compiles_correctly(step), verdicts.chose_the_quickest(step)
    )
    assert all(words in reason for words, reason in zip(told, found, strict=True))

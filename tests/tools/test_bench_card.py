"""The acceptance run must not fail on a slip of its own when a GPU arrives."""

import json
import subprocess
import sys

import pytest
from training import patchmill

from patchmill.tools.bench.card import command, correctness, runner
from patchmill.tools.bench.card.parts import PARTS, Part
from patchmill.train.settings import PRESETS, Settings

STAND_INS = """
import os, time
from patchmill.tools.bench.card.trial import Failure, Skip

def set_up(trial): yield {"device": "cpu", "small": True}
def crash(trial): yield {"before": 1}; os.abort()
def hang(trial, *_): yield {"before": 2}; time.sleep(600)
def wrong(trial): yield {"error": float("nan")}; yield Failure("too far off")
def absent(trial): yield Skip("no such thing here")
def sound(trial): yield {"seen": list(trial.earlier)}
"""


@pytest.mark.slow
def test_every_part_runs_small_and_leaves_nothing_behind(device, tmp_path, monkeypatch):
    for name in "TMPDIR", "XDG_CACHE_HOME":
        monkeypatch.setenv(name, str(tmp_path))
    words = [sys.executable, "-m", "patchmill.tools", "bench", "card", "--json", "--small", "--minutes", "60"]
    result = subprocess.run([*words, "--device", device.type], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    parts, on_gpu = json.loads(result.stdout)["parts"], device.type == "cuda"
    wanted = {"set_up": "pass"} | {part.name: "pass" for part in PARTS}
    wanted |= {} if on_gpu else {"self_check": "skipped", "kernels": "skipped"}
    assert {name: part["status"] for name, part in parts.items()} == wanted
    assert not list(tmp_path.iterdir())

    assert parts["training"]["fast" if on_gpu else "auto"].keys() == parts["training"]["reference"].keys()
    assert parts["resuming"]["best"]["tensors"] > 80 and parts["inference"]["embed_patches_per_second"] > 0
    for preset in "tiny", "compact":
        assert parts["learning"][preset]["last_loss"] > 0 and parts["resuming"][preset]["tensors_differing"] == 0
        assert parts["describing"][preset]["keypoints"] > 20
        assert not on_gpu or parts["kernels"][preset].keys() == {"reference", "compiled"}
    assert sum(isinstance(route, dict) and route["waiting_ms"] > 0 for route in parts["batches"].values()) == 10
    for preset in PRESETS.keys() - {"small"}:
        own = parts["steps"][preset]
        assert (own["path"] == "fast") == (on_gpu and preset in ("recipe", "best", "cartesian")) and own["floor"][
            "step_ms"
        ] > 0
        assert any("conv" in name.lower() or "xmma" in name for name in own["ms_by_kernel"])
        compiled = preset in (("recipe", "tiny", "compact") if on_gpu else ("recipe",))
        for baseline in ["stock", "tuned"] + ["compiled"] * compiled:
            assert parts[baseline][preset]["patchmill_is_faster_by"] > 0
    assert parts["memory"]["uncapped"]["peak_allocated_gib"] > 0 < parts["first_step"]["warm_s"]
    if on_gpu:
        assert parts["memory"]["capped"]["recompute"] and not parts["memory"]["uncapped"]["recompute"]


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    (tmp_path / "stand_ins.py").write_text(STAND_INS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(runner, "SET_UP", Part("set_up", "stand_ins:set_up", 60))

    def use(*parts):
        monkeypatch.setattr(command, "PARTS", parts)

    return use


@pytest.mark.slow
def test_one_failure_hides_no_other(stand_ins, capsys):
    shares = {"crash": 60, "hang": 2, "wrong": 60, "absent": 60}
    slow_baseline = Part("slow", "stand_ins:hang", 2, baseline="stock")
    parts = [Part(name, f"stand_ins:{name}", share) for name, share in shares.items()]
    stand_ins(*parts, slow_baseline, Part("sound", "stand_ins:sound", 60))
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
        "slow": ("incomplete", "it did not finish in 6 s"),
        "sound": ("pass", ""),
    }
    assert (found["parts"]["crash"]["before"], found["parts"]["hang"]["before"]) == (1, 2)
    assert found["parts"]["sound"]["seen"] == list(found["parts"])[:-1]


def test_results_are_written_as_they_come(stand_ins, capsys, monkeypatch):
    stand_ins(Part("wrong", "stand_ins:wrong", 60), Part("sound", "stand_ins:sound", 60))
    written, isolated = [], runner.isolated
    monkeypatch.setattr(
        runner, "isolated", lambda *a, **k: written.append(capsys.readouterr().out) or isolated(*a, **k)
    )
    assert patchmill("bench", "card") == 1
    assert [text.partition("\n")[0] for text in written] == ["", "set up: pass", "wrong: FAIL"]
    assert "2 passed, 1 failed (wrong)" in capsys.readouterr().out


def test_parts_that_all_hang_each_get_their_share_and_end_within_eight_minutes(monkeypatch, capsys):
    limits = []

    def take_all_the_time(_function, _part, _trial, seconds):
        limits.append(seconds)
        yield {"device": "cuda:0", "small": False}

    monkeypatch.setattr(runner, "isolated", take_all_the_time)
    monkeypatch.setattr(runner, "monotonic", lambda: sum(limits))
    assert patchmill("bench", "card") == 0
    assert sum(limits) < 480 and all(limit >= part.share for limit, part in zip(limits[1:], PARTS, strict=True))


def test_a_device_that_is_not_there_is_a_failure(capsys):
    assert patchmill("bench", "card", "--device", "cuda:99", "--json") == 1
    assert "cuda:99" in json.loads(capsys.readouterr().out)["parts"]["set_up"]["why"]


@pytest.mark.parametrize(
    ("first", "last", "top1", "told"),
    [(8.72, 2.55, 0.96, None), (9.0, 2.5, 0.97, "first"), (8.7, 2.8, 0.97, "last"), (8.7, 2.5, 0.85, "top1")],
)
def test_a_full_size_run_that_strays_from_the_reference_fails(first, last, top1, told):
    losses = [[first] + [last] * 199, [8.7] + [2.5] * 199]
    scores = [{"top1": top1, "fpr95": 0.002}, {"top1": 0.97, "fpr95": 0.001}]
    failures = [failure.reason for failure in correctness._agreement(losses, scores, Settings())]
    assert [told in reason for reason in failures] == ([True] if told else [])

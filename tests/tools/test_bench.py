"""The benchmarks, judged by what can be known without a clock: counts, bytes and arithmetic."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from training import TINY, make_corpus, metrics, patchmill

from patchmill.ingest import PatchmillError
from patchmill.tools.bench import breakdown, harness


@pytest.fixture(autouse=True)
def one_call_a_round(monkeypatch):
    monkeypatch.setattr(harness, "ROUND_SECONDS", 0)


@pytest.fixture
def bench(capsys):
    def run(*words):
        assert patchmill("bench", *words, "--json") == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_works_take_turns_and_each_gets_its_median(monkeypatch):
    now, calls = [0.0], []
    seconds = {"a": iter([9, 9, 1, 50, 3]), "b": iter([9, 9, 6, 4, 5])}

    def work(name):
        calls.append(name)
        now[0] += next(seconds[name])

    monkeypatch.setattr(harness.time, "perf_counter", lambda: now[0])
    assert harness.median_ms({"a": lambda: work("a"), "b": lambda: work("b")}, 3) == {"a": 3000, "b": 5000}
    assert "".join(calls) == "aabb" + "ababab"


def test_a_process_is_charged_for_its_own_memory_and_its_failure_is_told(tmp_path, monkeypatch):
    (tmp_path / "hog.py").write_text("import sys, time; held = b'x' * int(sys.argv[1]); time.sleep(0.5)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert 100e6 < harness.cost_of("hog", 10**8).peak_private_bytes < 120e6
    with pytest.raises(PatchmillError, match="invalid literal"):
        harness.cost_of("hog", "much")


def test_traffic_counts_what_each_operator_takes_and_gives():
    x = torch.ones(10, 100)
    assert breakdown.traffic(lambda: (x + x).T.sum()) == {"operators": 2, "moved_gb": (3 * 4000 + 4000 + 4) / 1e9}


def test_ingest_counts_the_bytes_and_leaves_nothing_behind(bench, tmp_path):
    found = bench("ingest", "--gigabytes", 0.02, "--folder", tmp_path)
    assert found["patches"] == 16 * 64 + 201
    assert found["source_bytes"] == pytest.approx(found["patches"] * 64 * 64 * 4, rel=0.01)
    assert 1 < found["output_bytes"] / (found["patches"] * 64 * 64) < 1.2
    assert not list(tmp_path.iterdir())


def test_tracks_are_ingested_at_two_sizes(bench, tmp_path):
    found = bench("ingest", "--tracks", 70, "--folder", tmp_path)
    assert (found["small"]["patches"], found["large"]["patches"]) == (256, 256 + 480)
    assert not list(tmp_path.iterdir())


def test_the_step_is_the_one_that_train_takes_and_its_floor_counts_the_layers(bench, tmp_path):
    corpus = make_corpus(tmp_path).path
    found = bench("step", corpus, "--preset", "recipe", *TINY, "--rounds", 1)
    assert patchmill("train", corpus, "--out", tmp_path / "run", *TINY, "--steps", 1, "--validate-every", 0) == 0
    (first,), way = metrics(tmp_path / "run"), found["ways"]["reference"]
    assert (way["first_loss"], way["first_gradient_norm"]) == pytest.approx((first["loss"], first["gradient_norm"]))
    assert any("conv" in name for name in found["ms_by_kernel"])

    # Each convolution's inputs, outputs, taps and pixels, at width 4 on 16×16 patches.
    layers = [(1, 4, 9, 256), (4, 4, 9, 256), (4, 8, 9, 64), (8, 8, 9, 64), (8, 16, 9, 16), (16, 16, 9, 16)]
    layers.append((16, 128, 4, 1))
    forward = [2 * np.prod(layer) for layer in layers]
    patches, values = 6 * 3 + 4, sum(outputs * pixels for _, outputs, _, pixels in layers)
    assert found["patches"] == patches
    assert 1e12 * found["floor"]["step_tflop"] == pytest.approx(patches * (3 * sum(forward) - forward[0]))
    assert 1e9 * found["floor"]["step_gb"] == pytest.approx(patches * (256 + 5 * 4 * values))


@pytest.mark.slow
def test_a_baseline_that_cannot_be_built_costs_no_other_figure(bench, tmp_path, monkeypatch):
    def no_compiler(*_, **__):
        raise PatchmillError("there is no compiler")

    monkeypatch.setattr(torch, "compile", no_compiler)
    found = bench("step", *TINY, "--rounds", 1, "--baselines", "compiled")
    assert found["ways"]["compiled"] == {"not_measured": "there is no compiler"}
    assert found["kernels"] == "reference" and "step_ms" in found["ways"]["reference"]


@pytest.mark.slow
def test_inference_runs_each_presets_own_network(bench):
    found = bench("inference", "--presets", "compact", "tiny", "--batch", 2, "--rounds", 1, "--device", "cpu")
    compact, tiny = found["models"].values()
    assert 13.5 < compact["mflop"] < 14.5 and 4 < tiny["mflop"] < 5
    assert tiny["file_mb"] < compact["file_mb"] and "times_as_fast_as_compact" in tiny


@pytest.mark.slow
def test_both_sides_describe_as_many_keypoints_of_the_photo(bench, tmp_path):
    texture = np.random.default_rng(0).integers(0, 256, (100, 150), np.uint8)
    Image.fromarray(texture).resize((600, 400), Image.Resampling.BICUBIC).save(tmp_path / "photo.png")
    found = bench("photos", tmp_path, "--rounds", 1)["describe"]
    assert found["size"] == "600×400"
    assert found["keypoints"] == 2048 == pytest.approx(found["sift_keypoints"], abs=3)

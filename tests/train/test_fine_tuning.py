"""`--init` never ends worse than it began."""

import json

import pytest
import torch
from training import TINY, assert_same_run, make_corpus, metrics, patchmill

from patchmill.train import load_model
from patchmill.train.run.checkpoint import Checkpoint

HARMFUL = [*TINY, "--steps", 4, "--validate-every", 2, "--learning-rate", 30, "--optimizer", "sgd"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("tuning"), views=(4,) * 100).path


@pytest.fixture(scope="module")
def first(corpus):
    flags = *TINY, "--identities", 24, "--steps", 40, "--learning-rate", 0.01
    assert patchmill("train", corpus, "--out", corpus.parent / "first", *flags) == 0
    return corpus.parent / "first"


def assert_same_model(run, other):
    patches = torch.rand(3, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    assert torch.equal(load_model(run)(patches), load_model(other)(patches))


@pytest.mark.parametrize("flags", [[], ["--wrap"], ["--blur-pool"]], ids=str)
def test_the_first_model_stays_the_best_of_a_harmful_run(corpus, first, tmp_path, capsys, flags):
    assert patchmill("train", corpus, "--out", tmp_path, "--init", first, *HARMFUL, *flags) == 0
    assert "none improved on the model of --init" in capsys.readouterr().out
    assert metrics(tmp_path)[0] == pytest.approx({"step": 0} | Checkpoint.load(first / "best.pt").scores, abs=1e-6)
    assert_same_model(tmp_path, first)


def test_a_model_that_is_no_worse_takes_its_place(corpus, tmp_path):
    assert patchmill("train", corpus, "--out", tmp_path / "poor", *TINY, "--steps", 1) == 0
    flags = "--init", tmp_path / "poor", *TINY, "--identities", 24, "--steps", 60, "--learning-rate", 0.01
    assert patchmill("train", corpus, "--out", tmp_path / "tuned", *flags) == 0
    assert Checkpoint.load(tmp_path / "tuned/best.pt").step > 0


def test_with_nothing_held_out_it_is_judged_on_the_training_identities(corpus, first, tmp_path, capsys):
    assert patchmill("train", corpus, "--out", tmp_path, "--init", first, *HARMFUL, "--validate-every", 0) == 0
    assert_same_model(tmp_path, first)
    # Those scores flatter, so they are no validation curve and give no threshold.
    assert "best validation" not in capsys.readouterr().out and all("loss" in line for line in metrics(tmp_path))
    assert Checkpoint.load(tmp_path / "best.pt").scores["threshold"] is None


def test_it_resumes_as_an_unbroken_run_from_a_stop_and_from_before_any_checkpoint(corpus, first, tmp_path):
    flags = corpus, "--init", first, *HARMFUL, "--wrap", "--out"
    assert patchmill("train", *flags, tmp_path / "whole") == 0
    assert patchmill("train", *flags, tmp_path / "broken", "--time-limit", "1s") == 75
    (tmp_path / "broken/last.pt").unlink()
    for limit in ["--time-limit", "1s"], []:
        assert patchmill("train", *flags, tmp_path / "broken", *limit) == (75 if limit else 0)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_the_commands_read_a_best_model_of_step_0(corpus, first, tmp_path, capsys):
    run = tmp_path / "run"
    assert patchmill("train", corpus, "--out", run, "--init", first, *HARMFUL, "--wrap") == 0
    capsys.readouterr()
    assert patchmill("eval", first, run, corpus, "--json") == 0
    printed = capsys.readouterr()
    assert f"the best model of {run} is still the one that it began with" in printed.err
    before, after = json.loads(printed.out)["models"].values()
    assert (after["step"], after["fpr95"]) == (0, before["fpr95"])
    assert patchmill("export", run, "--out", tmp_path / "model.onnx") == 0
    assert json.loads((tmp_path / "model.json").read_text())["step"] == 0
    assert patchmill("report", run, "--out", tmp_path / "report.html") == 0
    assert "<small>step 0</small>" in (tmp_path / "report.html").read_text()


def test_the_first_weights_are_blended_back_in_also_after_a_stop(corpus, first, tmp_path):
    flags = corpus, "--init", first, *TINY, "--steps", 2, "--learning-rate", 0.1, "--out"
    assert patchmill("train", *flags, tmp_path / "plain") == 0
    assert patchmill("train", *flags, tmp_path / "blended", "--blend", 0.25, "--time-limit", "1s") == 75
    assert patchmill("train", *flags, tmp_path / "blended") == 0
    plain, blended = (Checkpoint.load(tmp_path / name / "last.pt").model for name in ("plain", "blended"))
    for name, values in Checkpoint.load(first / "best.pt").model.items():
        if values.is_floating_point():
            torch.testing.assert_close(blended[name], 0.75 * plain[name] + 0.25 * values)

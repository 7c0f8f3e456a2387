"""`--kernels auto` on a GPU. Where a choice is tested, the times are given."""

import pytest
import torch
from training import ON_GPU, make_corpus, patchmill, settings_of

from patchmill.train import race
from patchmill.train.network.making import new_network
from patchmill.train.race import Race
from patchmill.train.settings import Placement

CPU = torch.device("cpu")
H100 = {"reference": 0.117, "fast": 0.045, "compiled": 0.078}


@pytest.fixture(autouse=True)
def nothing_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHMILL_CACHE", str(tmp_path / "cache"))


def race_of(**flags):
    settings = settings_of("tiny", **{"width": 2, "identities": 4, "views": 2, "confusers": 3} | flags)
    return Race(new_network(settings, 1, (16, 16)), settings, Placement(), CPU)


@pytest.fixture
def choose(monkeypatch):
    monkeypatch.setattr(race, "obstacle_to_fast_path", lambda *_: None)

    def choose(steps, seconds=H100, **flags):
        """The winner, and the ways that were timed."""
        timed = []

        def step_seconds(_, way):
            timed.append(way)
            return seconds[way]

        monkeypatch.setattr(Race, "_step_seconds", step_seconds)
        return race_of(**flags).winner(steps), timed

    return choose


@pytest.mark.parametrize(
    ("steps", "winner", "timed"),
    [
        (20, "reference", []),
        (500, "reference", ["reference"]),
        (2000, "fast", ["reference", "fast"]),
        (10**5, "fast", ["reference", "fast", "compiled"]),
    ],
)
def test_a_way_is_built_only_for_a_run_that_could_repay_it(choose, steps, winner, timed):
    assert choose(steps) == (winner, timed)


@pytest.mark.parametrize("quickest", H100)
def test_the_quickest_wins_and_is_remembered(choose, quickest):
    seconds = H100 | {quickest: 0.03}
    assert choose(10**5, seconds)[0] == quickest
    assert choose(10**5, seconds) == (quickest, ["compiled"] * (quickest == "compiled"))
    assert choose(10, seconds) == ("reference", [])
    assert choose(10**5, seconds, width=4)[1] == list(H100)


def test_a_way_that_fails_is_left_out_and_tried_again_next_time(choose, logged):
    assert choose(10**5, {"reference": 0.1, "compiled": 0.08}) == ("compiled", list(H100))
    assert "leaves out the fast path" in logged()
    assert choose(10**5) == ("fast", ["fast"])


def test_a_damaged_record_is_timed_again(choose, tmp_path):
    choose(2000)
    (record,) = tmp_path.glob("cache/timings-*.json")
    record.write_text(record.read_text()[:20])
    assert choose(2000) == ("fast", ["reference", "fast"])


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (1.6, False)])
def test_a_compiled_step_must_give_the_eager_gradient(monkeypatch, logged, factor, passes):
    def miscompile(function, **_):
        return lambda *arguments: (loss := function(*arguments)) * factor - loss.detach() * (factor - 1)

    monkeypatch.setattr(torch, "compile", miscompile)
    trial = race_of(dropout=0.1)
    before = {name: value.clone() for name, value in trial.net.state_dict().items()}
    assert trial.time("compiled") == passes == ("compiled" in race_of(dropout=0.1).seconds)
    assert ("its gradient is off by 0.6" in logged()) != passes
    torch.testing.assert_close(trial.net.state_dict(), before, atol=0, rtol=0)


@pytest.mark.gpu
def test_a_long_run_times_each_way_once(tmp_path, capsys):
    flags = make_corpus(tmp_path).path, "--out", tmp_path / "run", *ON_GPU, "--preset", "tiny", "--steps", 10**8
    for first in True, False:
        assert patchmill("train", *flags, "--time-limit", "1s") == 75
        said = capsys.readouterr().err
        assert ("timing eager PyTorch" in said) == first
        assert "kernels auto: chose" in said and "ms, compiled" in said

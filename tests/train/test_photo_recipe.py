"""A corpus from `cut` trains with no flags."""

import json
from dataclasses import asdict

import pytest
from cutting import cut
from photo_scenes import plain_photos, sequence
from training import ON_CPU, make_corpus, patchmill, settings_of

from patchmill.features import open_model
from patchmill.train import photo_recipe, train
from patchmill.train.photo_recipe import FEWEST_STEPS, MOST_STEPS, MOST_TUNING_STEPS, PHOTO_PRESETS, following_the_run
from patchmill.train.run.checkpoint import Checkpoint
from patchmill.train.settling import settle

LEARNING = "body", "head", "augment", "loss", "temperature", "optimizer", "learning_rate", "views"


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    return plain_photos(tmp_path_factory.mktemp("one photo"), [0])


@pytest.fixture(scope="module")
def corpus(photo, tmp_path_factory):
    return cut(photo, "--out", tmp_path_factory.mktemp("cut") / "corpus")


def learning(settings):
    return {name: asdict(settings)[name] for name in LEARNING}


@pytest.mark.parametrize(
    ("flags", "preset", "detector"),
    [
        ([], "photos", "corners"),
        (["--detector", "sift"], "photos", "sift"),
        (["--geometry", "cartesian"], "photos-cartesian", "sift"),
    ],
)
def test_one_photo_is_enough_and_the_model_records_its_detector(photo, tmp_path, monkeypatch, flags, preset, detector):
    monkeypatch.setattr(photo_recipe, "MOST_STEPS", 2)
    model = train(cut(photo, "--out", tmp_path / "corpus", *flags), tmp_path / "run", device="cpu")
    stored = Checkpoint.load(tmp_path / "run/last.pt")
    assert (stored.step, stored.presets, learning(stored.settings)) == (2, [preset], learning(settings_of(preset)))
    assert open_model(model).detector == open_model(tmp_path / "run").detector == detector


def test_the_length_follows_the_corpus_within_bounds():
    steps = [following_the_run(PHOTO_PRESETS["photos"], 10**power, False)["steps"] for power in range(1, 9)]
    assert steps == sorted(steps) and (steps[0], steps[-1]) == (FEWEST_STEPS, MOST_STEPS) and len(set(steps)) > 2


def test_tuning_is_short_and_is_bolder_on_real_views_than_on_distorted_photos(corpus, tmp_path):
    assert following_the_run(PHOTO_PRESETS["photos"], 10**8, True)["steps"] == MOST_TUNING_STEPS < MOST_STEPS
    real = cut(sequence(tmp_path / "sequence"), "--out", tmp_path / "corpus")
    gentle, bold = (settle([], {"init": "pretrained"}, some)[0] for some in (corpus, real))
    assert gentle.learning_rate < settle([], {}, corpus)[0].learning_rate < bold.learning_rate and bold.blend
    assert learning(settle([], {}, real)[0]) == learning(settings_of("photos"))


def test_harmful_tuning_leaves_the_first_model_the_best(photo, tmp_path):
    assert patchmill("cut", photo, "--out", tmp_path / "corpus") == 0
    flags = "--init", "pretrained", "--steps", 2, "--learning-rate", 30, *ON_CPU
    assert patchmill("train", tmp_path / "corpus", "--out", tmp_path / "run", *flags) == 0
    assert Checkpoint.load(tmp_path / "run/best.pt").step == 0


def test_a_preset_of_a_network_replaces_it_and_flags_and_small_adjust_it(corpus, tmp_path):
    for presets in ["recipe"], ["compact", "small"]:
        assert learning(settle(presets, {}, corpus)[0]) == learning(settings_of(*presets))
    assert settle(["small"], {}, corpus)[0] == settle(["photos", "small"], {}, corpus)[0]
    settings, sampler = settle([], {"head": "upright", "epochs": 3}, corpus)
    assert learning(settings) == learning(settings_of("photos", head="upright"))
    assert settings.steps == 3 * sampler.steps_per_epoch
    assert learning(settle([], {}, make_corpus(tmp_path))[0]) == learning(settings_of("recipe"))


@pytest.mark.parametrize(("first", "other"), [([], "recipe"), (["--preset", "recipe"], "photos")])
def test_a_run_resumes_as_it_began_and_not_under_the_other_recipe(corpus, tmp_path, monkeypatch, first, other):
    words = "train", corpus.path, "--out", tmp_path, "--steps", 2, "--width", 4, *ON_CPU
    assert patchmill(*words, *first, "--time-limit", "1s") == 75
    begun = Checkpoint.load(tmp_path / "last.pt").settings
    monkeypatch.setitem(PHOTO_PRESETS, "photos", PHOTO_PRESETS["photos"] | {"temperature": 3.0})
    assert patchmill(*words, "--preset", other) == 2
    assert patchmill(*words) == 0 and Checkpoint.load(tmp_path / "last.pt").settings == begun


def test_the_doctor_and_the_advice_for_a_cpu_know_it(corpus, tmp_path, capsys):
    assert patchmill("doctor", corpus.path, "--device", "cpu", "--json") == 0
    assert json.loads(capsys.readouterr().out)["run"]["preset"].startswith(f"photos: {FEWEST_STEPS:,} steps")
    assert patchmill("train", corpus.path, "--out", tmp_path, "--steps", 10**10, *ON_CPU) == 2
    assert capsys.readouterr().err.endswith("add --preset photos.\n")

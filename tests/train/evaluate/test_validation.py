import json

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_curve
from training import TINY, make_corpus, patchmill, write_source

from patchmill.ingest import ingest
from patchmill.train.evaluate.gallery import TILES
from patchmill.train.evaluate.holdout import training_sampler, validation_set
from patchmill.train.evaluate.validation import scores_from
from patchmill.train.settings import Settings


@pytest.mark.parametrize("tile", [(7, 30), (512, 4096)])
def test_the_scores_equal_scikit_learns_and_a_plain_search(device, monkeypatch, tile):
    monkeypatch.setitem(TILES, device.type, tile)
    rng = np.random.default_rng(0)
    labels = np.concatenate([np.repeat(np.arange(25), rng.integers(2, 5, 25)), np.full(30, -1)])
    vectors = rng.normal(size=(26, 8))[labels] * (labels >= 0)[:, None] + rng.normal(0, 0.6, (len(labels), 8))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    similarity, known = vectors @ vectors.T - 9 * np.eye(len(labels)), len(labels) - 30
    a, b = np.triu_indices(known, 1)
    fpr, recall, _ = roc_curve(labels[a] == labels[b], similarity[a, b], drop_intermediate=False)

    scores = scores_from(torch.from_numpy(vectors).to(device), labels)
    assert scores.fpr95 == pytest.approx(fpr[np.argmax(recall >= 0.95)], abs=1 / len(a))
    assert scores.top1 == pytest.approx(np.mean(labels[similarity.argmax(1)][:known] == labels[:known]))
    assert 0.05 < scores.fpr95 < 0.9 and 0.1 < scores.top1 < 0.9


@pytest.mark.parametrize("value", [0.5, torch.nan])
def test_a_collapsed_network_gets_the_worst_scores(value):
    scores = scores_from(torch.full((6, 4), value), np.array([0, 0, 0, 1, 1, 1]))
    assert (scores.fpr95, scores.top1) == (1.0, 0.0)


def test_whole_boards_are_held_out_where_there_are_enough(tmp_path):
    corpus = make_corpus(tmp_path, views=(2,) * 60, boards=12, side=8)
    eval_set, trained = validation_set(corpus), training_sampler(corpus, Settings()).pool
    held_boards, trained_boards = ({corpus.label(n)[0] for n in some} for some in (eval_set.identities, trained))
    assert (len(held_boards), len(trained_boards), len(eval_set.identities), len(trained)) == (2, 10, 10, 50)
    assert "2 whole boards" in eval_set.description
    assert np.array_equal(training_sampler(corpus, Settings(seed=5)).pool, trained)


def test_single_identities_are_held_out_of_a_few_boards(tmp_path):
    corpus = make_corpus(tmp_path, views=(2,) * 60, boards=2, side=8)
    held, trained = validation_set(corpus).identities, training_sampler(corpus, Settings()).pool
    assert len(held) == 6 and sorted([*held, *trained]) == list(range(60))
    assert len(training_sampler(corpus, Settings(validate_every=0)).pool) == 60


def test_the_sample_of_a_val_split_is_fixed_bounded_and_without_repeats(tmp_path):
    write_source(tmp_path / "train.h5", side=8)
    write_source(tmp_path / "val.h5", views=(1, 2, 3, 9) * 20, confusers=100, side=8, seed=1)
    corpus = ingest([tmp_path / "train.h5", tmp_path / "val.h5"], tmp_path / "corpus")
    assert len(training_sampler(corpus, Settings()).pool) == 30
    draw = validation_set(corpus).sample(corpus, 100)
    assert np.array_equal(draw, validation_set(corpus).sample(corpus, 100))
    assert 96 < len(draw.labels) == len(set(zip(draw.samples, draw.views, strict=True))) <= 100
    assert (draw.labels == -1).sum() == 20
    assert {corpus[n].split for n in draw.samples} == {"val"}
    assert set(np.unique(draw.labels[:-20], return_counts=True)[1]) == {2, 3, 4}


def corpus_with_namesakes(folder, shared, alike=True):
    """The first `shared` of val's 60 labels are in train too."""
    rng = np.random.default_rng(0)
    patterns = rng.random((180, 16, 16))
    for name, first in ("train", 0), ("val", 60 - shared):
        labels = first + np.arange(60).repeat(2)
        shown = patterns[labels + (0 if alike or name == "train" else 60)]
        np.savez(folder / f"{name}.npz", patches=np.float32(rng.normal(shown, 0.05)), labels=labels)
    return ingest([folder / "train.npz", folder / "val.npz"], folder / "corpus", trust_identities=True)


@pytest.mark.parametrize(
    ("shared", "alike", "scored"), [(2, True, 58), (25, True, 35), (25, False, 60), (60, False, 60)]
)
def test_identities_that_train_has_too_are_not_scored(tmp_path, capsys, shared, alike, scored):
    corpus = corpus_with_namesakes(tmp_path, shared, alike)
    assert patchmill("train", corpus.path, "--out", tmp_path / "run", *TINY, "--steps", 1) == 0
    assert f"a sample of {2 * scored} patches" in capsys.readouterr().err
    assert patchmill("eval", tmp_path / "run", corpus.path, "--json") == 0
    assert json.loads(capsys.readouterr().out)["identities"] == scored


def test_a_val_split_of_trained_identities_is_refused(tmp_path, capsys):
    flags = corpus_with_namesakes(tmp_path, 60).path, "--out", tmp_path / "run", *TINY, "--steps", 1
    assert patchmill("train", *flags) == 2
    assert "cannot validate: 60 of its identities are in train too" in capsys.readouterr().err
    assert patchmill("train", *flags, "--validate-every", 0) == 0

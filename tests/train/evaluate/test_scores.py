import numpy as np
import pytest
import torch
from pytorch_metric_learning.distances import CosineSimilarity
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from pytorch_metric_learning.utils.inference import CustomKNN
from sklearn.metrics import average_precision_score, roc_curve
from sklearn.metrics.pairwise import cosine_similarity

from patchmill.ingest import PatchmillError
from patchmill.train.evaluate import gallery as galleries
from patchmill.train.evaluate.gallery import Gallery, keep
from patchmill.train.evaluate.scores import estimate_scores, interval

CPU = torch.device("cpu")
VIEWS = (3, 1, 2, 17, 1, 5, 4, 2, 1, 6) * 3


def scatter(views=VIEWS, confusers=25, noise=0.7, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.r_[np.repeat(np.arange(len(views)), views), np.full(confusers, -1)]
    centres = np.r_[rng.normal(size=(len(views), 12)).repeat(views, 0), rng.normal(size=(confusers, 12))]
    return centres + rng.normal(0, noise, centres.shape), labels


def gallery_of(vectors, labels, device=CPU):
    descriptors = keep(torch.from_numpy(vectors).to(device).split(10), *vectors.shape, device)
    return Gallery(descriptors, np.arange(len(labels)), labels, device)


def values(estimates):
    return {name: estimate[0] for name, estimate in estimates.items()}


def at_95(similarity, same, weights=None):
    false, true, thresholds = roc_curve(same, similarity, sample_weight=weights, drop_intermediate=False)
    first = np.argmax(true >= 0.95)
    return {"fpr95": false[first], "threshold": thresholds[first]}


def pair_scores(vectors, labels):
    a, b = np.triu_indices(np.count_nonzero(labels >= 0), 1)
    return at_95(cosine_similarity(vectors)[a, b], labels[a] == labels[b])


def query_scores(vectors, labels, queries):
    similarity, hits, precisions = cosine_similarity(vectors), [], []
    for query in queries:
        same, others = np.delete(labels == labels[query], query), np.delete(similarity[query], query)
        if same.any():
            hits.append(same[others.argmax()])
            precisions.append(average_precision_score(same, others))
    return {"top1": np.mean(hits), "map": np.mean(precisions)}


@pytest.fixture
def small_tiles(monkeypatch):
    for kind in "cpu", "cuda":
        monkeypatch.setitem(galleries.TILES, kind, (43, 17))  # which gives identities of five views strips of their own


def test_the_scores_are_scikit_learns(small_tiles, device):
    vectors, labels = scatter()
    known = labels >= 0
    wanted = pair_scores(vectors, labels) | query_scores(vectors, labels, np.flatnonzero(known))
    accepted = cosine_similarity(vectors[~known], vectors[known]) >= wanted["threshold"]
    wanted |= {"confusers_accepted": accepted.any(1).mean(), "confuser_fpr95": accepted.mean()}
    assert 0.01 < wanted["fpr95"] < 0.9 and 0.1 < wanted["top1"] < 0.99
    assert values(estimate_scores(gallery_of(vectors, labels, device), {})[0]) == pytest.approx(wanted, abs=3e-7)


def test_a_confuser_is_accepted_when_any_labelled_patch_reaches_the_threshold():
    angles = np.radians([0, 10, 90, 100, 5, 15, 45, 46, 180])
    labels = np.array([0, 0, 1, 1, -1, -1, -1, -1, -1])
    found = values(estimate_scores(gallery_of(np.c_[np.cos(angles), np.sin(angles)], labels), {})[0])
    assert found["threshold"] == pytest.approx(np.cos(np.radians(10)))
    assert (found["confusers_accepted"], found["confuser_fpr95"], found["top1"]) == (2 / 5, 3 / 20, 2 / 4)


def test_retrieval_is_pytorch_metric_learnings(small_tiles):
    vectors, labels = scatter(seed=1)
    unique = torch.from_numpy(np.where(labels >= 0, labels, 1000 + np.arange(len(labels))))
    calculator = AccuracyCalculator(
        ("precision_at_1", "mean_average_precision"), knn_func=CustomKNN(CosineSimilarity()), device=CPU
    )
    wanted, found = (
        calculator.get_accuracy(torch.from_numpy(vectors), unique),
        estimate_scores(gallery_of(vectors, labels), {}),
    )
    assert found[0]["top1"][0] == pytest.approx(wanted["precision_at_1"])
    assert found[0]["map"][0] == pytest.approx(wanted["mean_average_precision"])


def test_a_board_has_its_own_pairs_and_queries_the_whole_gallery():
    vectors, labels = scatter()
    boards = {"a": labels % 2 == 0, "b": (labels % 2 == 1) & (labels > 3), "single": labels == 1, "one": labels == 3}
    boards = {name: np.flatnonzero(among & (labels >= 0)) for name, among in boards.items()}
    _, found = estimate_scores(gallery_of(vectors, labels), boards)
    for name in "ab":
        wanted = pair_scores(vectors[boards[name]], labels[boards[name]]) | query_scores(vectors, labels, boards[name])
        assert values(found[name]) == pytest.approx(wanted, abs=3e-7)
    assert found["single"] == {}
    assert values(found["one"]) == pytest.approx(query_scores(vectors, labels, boards["one"]))


def test_tiles_and_spilling_change_nothing(monkeypatch, request):
    vectors, labels = scatter()
    vectors[::3] = vectors[1]  # ties, within identities and across them

    def scores():
        found, _ = estimate_scores(gallery_of(vectors, labels), {})
        return {name: (estimate[0], interval(estimate)) for name, estimate in found.items()}

    held = scores()
    request.getfixturevalue("small_tiles")
    monkeypatch.setattr(galleries, "HELD_BYTES", 100)
    assert scores() == held


def test_descriptors_that_fit_no_disk_are_refused_before_any_is_made():
    with pytest.raises(PatchmillError, match="set TMPDIR"):
        keep(iter(()), 10**15, 128, CPU)


@pytest.mark.parametrize("point", [np.zeros(12), np.linspace(-1, 2, 12)])
def test_ties_never_flatter(small_tiles, point):
    _, labels = scatter(views=(2,) * 20, confusers=5)
    found = values(estimate_scores(gallery_of(np.tile(point, (45, 1)), labels), {})[0])
    assert (found["fpr95"], found["top1"], found["confusers_accepted"], found["confuser_fpr95"]) == (1, 0, 1, 1)
    assert found["map"] == pytest.approx(1 / 44)


@pytest.mark.parametrize("pools", [4096, 60])
def test_the_intervals_are_as_wide_as_a_plain_bootstraps(monkeypatch, pools):
    for module in "tally", "scores":
        monkeypatch.setattr(f"patchmill.train.evaluate.{module}.POOLS", pools)
    vectors, labels = scatter(views=(3,) * 120, confusers=0, noise=0.55)
    found = estimate_scores(gallery_of(vectors, labels), {})[0]
    a, b = np.triu_indices(len(labels), 1)
    similarity = cosine_similarity(vectors)
    order = np.argsort(-similarity[a, b])
    a, b = a[order], b[order]
    hits = (labels[(similarity - 2 * np.eye(len(labels))).argmax(1)] == labels).reshape(-1, 3).mean(1)
    same, resamples = labels[a] == labels[b], []
    for held in np.random.default_rng(0).multinomial(120, [1 / 120] * 120, 200):
        weights = held[labels[a]] * np.where(same, 1, held[labels[b]])
        recall = np.cumsum(weights * same) / weights[same].sum()
        last = np.argmax(recall >= 0.95)
        fpr95 = (weights * ~same)[:last].sum() / weights[~same].sum()
        resamples.append((fpr95, similarity[a[last], b[last]], held @ hits / 120))
    ends = np.quantile(resamples, [0.025, 0.975], 0).T
    for name, (low, high) in zip(("fpr95", "threshold", "top1"), ends, strict=True):
        assert interval(found[name])[0] < found[name][0] < interval(found[name])[1]
        assert interval(found[name]) == pytest.approx([low, high], abs=(high - low) / 4)

import math
from itertools import accumulate

import pytest
import torch
from pytorch_metric_learning.losses import SupConLoss
from pytorch_metric_learning.reducers import DoNothingReducer
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from patchmill.pipeline import Batch
from patchmill.train import supcon_loss
from patchmill.train.loss import LOSSES, collapsed_loss, loss_bytes
from patchmill.train.settings import Settings


def force_tiles(monkeypatch, tile):
    monkeypatch.setattr("patchmill.train.tiling.MOST_LOGITS", -1)
    monkeypatch.setattr("patchmill.train.tiling.TILE", tile)


@pytest.fixture(params=["plain", "tiled"])
def route(request, monkeypatch):
    if request.param == "tiled":
        force_tiles(monkeypatch, 3)


def value_and_gradient(loss, embeddings, *arguments, **options):
    embeddings = embeddings.clone().requires_grad_()
    value = loss(embeddings, *arguments, **options)
    return value, torch.autograd.grad(value, embeddings)[0]


def peer(embeddings, labels, temperature):
    own = torch.where(labels < 0, -1 - torch.arange(len(labels), device=labels.device), labels)
    losses = SupConLoss(temperature, reducer=DoNothingReducer())(embeddings, own)["loss"]["losses"]
    return losses[(own[:, None] == own).sum(1) > 1].mean()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-4)])
@pytest.mark.parametrize("temperature", [0.005, 0.07, 1.0])
def test_it_equals_pytorch_metric_learning(route, device, seed, dtype, tolerance, temperature):
    torch.manual_seed(seed)
    embeddings, labels = (3 * torch.randn(41, 16)).to(device, dtype), torch.randint(-3, 14, (41,)).to(device)
    found, wanted = (value_and_gradient(loss, embeddings, labels, temperature) for loss in (supcon_loss, peer))
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


def test_confusers_are_negatives_only(route):
    embeddings = torch.tensor([[1.0, 0], [1, 0], [0, 1], [0, 1]])
    assert supcon_loss(embeddings, torch.tensor([7, 7, -1, -1]), 1.0).item() == pytest.approx(math.log(math.e + 2) - 1)


def test_an_anchor_whose_loss_is_zero_still_counts(route):
    embeddings = torch.tensor([[1.0, 0], [1, 0], [-1, 0], [-1, 0], [-1, 0]])
    assert supcon_loss(embeddings, torch.tensor([0, 0, 1, 1, -1]), 0.01).item() == pytest.approx(math.log(2) / 2, 1e-4)


def test_skipping_the_confusers_rows_changes_nothing(route):
    torch.manual_seed(0)
    embeddings, labels = torch.randn(11, 8), torch.tensor([4, 4, 4, 2, 2, 9, -1, -1, -1, -1, -1])
    short = value_and_gradient(supcon_loss, embeddings, labels, labelled=6)
    torch.testing.assert_close(short, value_and_gradient(supcon_loss, embeddings, labels))


@pytest.mark.parametrize("labels", [[], [3], [0, 1, 2], [-1, -1, -1]])
def test_without_positives_it_is_zero(route, labels):
    value, gradient = value_and_gradient(
        supcon_loss, torch.randn(len(labels), 4), torch.tensor(labels, dtype=torch.long)
    )
    assert value == 0 and not gradient.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("zeros", [0, 3, 8])
def test_it_stays_finite_and_exact_in_half_precision_when_cold_and_with_zero_vectors(route, device, dtype, zeros):
    torch.manual_seed(0)
    embeddings, labels = (300 * torch.randn(8, 128)).to(device, dtype), torch.tensor([0, 0, 1, 1, 1, 2, -1, -1])
    embeddings[:zeros] = 0
    with torch.autocast(device.type, torch.bfloat16):
        value, gradient = value_and_gradient(supcon_loss, embeddings, labels, 0.005)
    assert gradient.isfinite().all()
    assert value.item() == pytest.approx(supcon_loss(embeddings.double(), labels, 0.005).item(), 1e-4)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="labels"):
        supcon_loss(torch.randn(4, 8), torch.zeros(3))
    with pytest.raises(ValueError, match="temperature"):
        supcon_loss(torch.randn(4, 8), torch.zeros(4), 0)


def batch(anchors, rows, length=128):
    torch.manual_seed(0)
    return torch.randn(rows, length), torch.cat([torch.arange(anchors) // 10, torch.full((rows - anchors,), -1)])


@pytest.mark.parametrize("tile", [1, 7, 30, 64])
@pytest.mark.parametrize("labelled", [None, 0, 30, 100])
def test_tiles_of_any_size_equal_the_plain_loss_and_repeat_exactly(device, monkeypatch, tile, labelled):
    torch.manual_seed(0)
    embeddings, labels = torch.randn(9, 41, dtype=torch.float64).to(device).T, torch.randint(-2, 9, (41,)) * 2**40

    def scaled(embeddings):
        return -3 * supcon_loss(embeddings, labels, labelled=labelled)

    wanted = value_and_gradient(scaled, embeddings)
    force_tiles(monkeypatch, tile)
    found = value_and_gradient(scaled, embeddings)
    torch.testing.assert_close(found, wanted, rtol=1e-11, atol=1e-12)
    torch.testing.assert_close(found, value_and_gradient(scaled, embeddings), rtol=0, atol=0)
    assert scaled(embeddings) == found[0]


@pytest.mark.parametrize("row", [0, 24])
def test_nan_is_passed_on(route, row):
    embeddings, labels = batch(20, 25)
    embeddings[row, 0] = torch.nan
    assert supcon_loss(embeddings, labels, labelled=20).isnan()


def test_it_never_reads_a_value_on_the_host(route):
    embeddings, labels = (tensor.to("meta") for tensor in batch(20, 25))  # which have no values to read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())  # it refuses this device
        assert value_and_gradient(supcon_loss, embeddings, labels)[1].shape == embeddings.shape


def test_tiles_refuse_a_second_derivative(monkeypatch):
    force_tiles(monkeypatch, 3)
    embeddings, labels = batch(20, 25)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(supcon_loss(embeddings.requires_grad_(), labels), embeddings, create_graph=True)


def test_the_gradient_in_tiles_at_most_triples_the_arithmetic(monkeypatch):
    force_tiles(monkeypatch, 16)
    with FlopCounterMode(display=False) as forward:
        supcon_loss(*batch(20, 200), labelled=20)
    with FlopCounterMode(display=False) as both:
        value_and_gradient(supcon_loss, *batch(20, 200), labelled=20)
    assert 2 < both.get_total_flops() / forward.get_total_flops() <= 3


def largest_and_peak_bytes(anchors, rows):
    embeddings, labels = batch(anchors, rows)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        value_and_gradient(supcon_loss, embeddings, labels, labelled=anchors)
    events = (event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]")
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(changes), max(accumulate(changes))


@pytest.mark.parametrize(("anchors", "rows"), [(600, 900), (900, 900), (100, 2000)])
@pytest.mark.parametrize("tile", [None, 256])
def test_the_estimate_of_its_memory_is_a_close_bound(monkeypatch, anchors, rows, tile):
    if tile:
        force_tiles(monkeypatch, tile)
    _, peak = largest_and_peak_bytes(anchors, rows)
    assert peak <= loss_bytes(anchors, rows, 128) <= 1.6 * peak


def test_just_beyond_the_default_batch_nothing_is_larger_than_a_tile():
    largest, peak = largest_and_peak_bytes(3840, 5889)
    assert largest == 4 * 256 * 5889 and peak < 4 * 3840 * 5889 / 2
    assert loss_bytes(38_400, 58_880, 128) <= 10 * loss_bytes(3840, 5889, 128) < 10 * loss_bytes(3840, 5888, 128)


@pytest.mark.parametrize(("identities", "views", "confusers"), [(5, 2, 4), (4, 3, 0), (1, 2, 1)])
@pytest.mark.parametrize(("loss", "of_margin", "of_second_order"), [("supcon-hard", 2, 1), ("supcon-harder", 3, 4)])
def test_the_hard_loss_equals_a_loop_over_the_views(
    route, identities, views, confusers, loss, of_margin, of_second_order
):
    torch.manual_seed(0)
    settings = Settings(identities=identities, views=views, confusers=confusers, loss=loss)
    labels = torch.tensor([n for n in range(identities) for _ in range(views)] + [-1] * confusers)

    def plain(z):
        def nearest(i):
            return sorted((z[j] for j in range(len(z)) if labels[j] != labels[i]), key=z[i].dist)[:8]

        total = torch.zeros((), dtype=z.dtype)
        for i in range(settings.labelled):
            partner = i // views * views + (i + 1) % views
            hardest = min(z[i].dist(nearest(i)[0]), z[partner].dist(nearest(partner)[0]))
            if z[i].dist(z[partner]) < hardest:
                total += of_margin * torch.relu(1 + z[i].dist(z[partner]) - hardest)
                differences = [z[i].dist(wrong) - z[partner].dist(wrong) for wrong in nearest(i)]
                total += of_second_order * torch.stack(differences).norm()
        assert total > 0
        return supcon_loss(z, labels) + total / settings.labelled

    def ours(z):
        return LOSSES[loss](z, Batch(patches=None, labels=labels, step=0), settings)

    vectors = (torch.randn(9, 5)[labels] + 0.6 * torch.randn(len(labels), 5)).double()
    found, wanted = (
        value_and_gradient(lambda x, f=f: f(torch.nn.functional.normalize(x)), vectors) for f in (ours, plain)
    )
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)
    assert ours(torch.full((len(labels), 4), 0.5)) == pytest.approx(collapsed_loss(settings), abs=1e-3)


@pytest.mark.parametrize(("identities", "views", "confusers"), [(5, 2, 4), (4, 10, 0), (1, 3, 1)])
def test_the_trainers_supcon_equals_pytorch_metric_learning(route, identities, views, confusers):
    torch.manual_seed(0)
    settings = Settings(identities=identities, views=views, confusers=confusers)
    labels = torch.tensor([n for n in range(identities) for _ in range(views)] + [-1] * confusers)

    def ours(x):
        return LOSSES["supcon"](torch.nn.functional.normalize(x), Batch(patches=None, labels=labels, step=0), settings)

    vectors = torch.randn(len(labels), 8, dtype=torch.float64)
    torch.testing.assert_close(value_and_gradient(ours, vectors), value_and_gradient(peer, vectors, labels, 0.07))

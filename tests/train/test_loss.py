import math

import pytest
import torch
from pytorch_metric_learning.losses import SupConLoss
from pytorch_metric_learning.reducers import DoNothingReducer

from patchmill.train import supcon_loss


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
def test_it_equals_pytorch_metric_learning(device, seed, dtype, tolerance, temperature):
    torch.manual_seed(seed)
    embeddings, labels = (3 * torch.randn(41, 16)).to(device, dtype), torch.randint(-3, 14, (41,)).to(device)
    found, wanted = (value_and_gradient(loss, embeddings, labels, temperature) for loss in (supcon_loss, peer))
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


def test_confusers_are_negatives_only():
    embeddings = torch.tensor([[1.0, 0], [1, 0], [0, 1], [0, 1]])
    assert supcon_loss(embeddings, torch.tensor([7, 7, -1, -1]), 1.0).item() == pytest.approx(math.log(math.e + 2) - 1)


def test_an_anchor_whose_loss_is_zero_still_counts():
    embeddings = torch.tensor([[1.0, 0], [1, 0], [-1, 0], [-1, 0], [-1, 0]])
    assert supcon_loss(embeddings, torch.tensor([0, 0, 1, 1, -1]), 0.01).item() == pytest.approx(math.log(2) / 2, 1e-4)


def test_skipping_the_confusers_rows_changes_nothing():
    torch.manual_seed(0)
    embeddings, labels = torch.randn(11, 8), torch.tensor([4, 4, 4, 2, 2, 9, -1, -1, -1, -1, -1])
    short = value_and_gradient(supcon_loss, embeddings, labels, labelled=6)
    torch.testing.assert_close(short, value_and_gradient(supcon_loss, embeddings, labels))


@pytest.mark.parametrize("labels", [[], [3], [0, 1, 2], [-1, -1, -1]])
def test_without_positives_it_is_zero(labels):
    value, gradient = value_and_gradient(
        supcon_loss, torch.randn(len(labels), 4), torch.tensor(labels, dtype=torch.long)
    )
    assert value == 0 and not gradient.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("zeros", [0, 3, 8])
def test_it_stays_finite_and_exact_in_half_precision_when_cold_and_with_zero_vectors(device, dtype, zeros):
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

"""The losses. To add one, write it here and give it an entry in `LOSSES`."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from patchmill.ingest.base.errors import PatchmillError
from patchmill.pipeline import Batch
from patchmill.pipeline.sampling import chance
from patchmill.train.network.operations import unit_length
from patchmill.train.settings import Settings
from patchmill.train.tiling import anchors_at_once, for_each_anchor, mean_over_anchors
from patchmill.train.user_code import Function, blamed, load, name_of

NEAREST, MARGIN = 8, 1.0

Loss = Callable[[Tensor, Batch, Settings], Tensor]
"""From the whole batch's unit descriptors to a scalar. Every rank calls it with the same ones."""


def supcon_loss(
    embeddings: Tensor, labels: Tensor, temperature: float = 0.07, *, labelled: int | None = None
) -> Tensor:
    """The supervised contrastive loss (Khosla et al. 2020): the mean, over the anchors i that have a positive, of

        log Σ_{a ≠ i} exp(s_ia)  −  mean_{p ∈ positives(i)} s_ip,        s = cosine similarity / temperature.

    Rows may come in any order. A negative label marks a confuser: a negative for every anchor, and nothing else.
    With no positives at all the loss is 0. It is computed in float32 at least, and never waits for the GPU.

    `labelled` promises that all rows from that one on are confusers, which saves computing their rows.
    Beyond the default batch's size it is computed in tiles, in memory linear in the batch, with no second derivative.
    """
    if embeddings.ndim != 2 or labels.shape != embeddings.shape[:1]:
        raise ValueError(
            f"need embeddings (N, D) and labels (N,), not {tuple(embeddings.shape)}, {tuple(labels.shape)}"
        )
    if not temperature > 0:
        raise ValueError(f"the temperature must be above 0, not {temperature}")
    with torch.autocast(embeddings.device.type, enabled=False):
        z = unit_length(embeddings.to(torch.promote_types(embeddings.dtype, torch.float32)))
        labels = labels[:labelled].to(z.device)
        return mean_over_anchors(partial(_supcon_terms, labels, temperature), z, len(labels))


def _supcon_terms(labels: Tensor, temperature: float, z: Tensor, tile: slice) -> tuple[Tensor, Tensor]:
    anchors = z[tile] / temperature

    positive = ((labels[tile, None] == labels) & (labels >= 0)).to(z.dtype)
    positive.diagonal(tile.start).zero_()
    positives = positive.sum(1)
    attraction = (anchors * (positive @ z[: len(labels)])).sum(1) / positives.clamp(min=1)
    return _logits(anchors, z, tile.start).logsumexp(1) - attraction, positives > 0


def _logits(anchors: Tensor, z: Tensor, first: int) -> Tensor:
    """Without each anchor's own, which for the first of them is in column `first`."""
    logits = anchors @ z.T
    with torch.no_grad():  # exp makes these zero, so their gradient is zero without autograd copying the matrix
        logits.diagonal(first).fill_(torch.finfo(z.dtype).min)
    return logits


def batch_supcon_loss(z: Tensor, batch: Batch, settings: Settings) -> Tensor:
    """`supcon_loss` of a training batch, in half of the passes over its logits. Its positives are adjacent rows."""

    def terms(z: Tensor, tile: slice) -> tuple[Tensor, Tensor]:
        anchors = z[tile] / settings.temperature
        views = torch.unflatten(z[: settings.labelled], 0, (-1, settings.views))
        positives = (views.sum(1, keepdim=True) - views).flatten(0, 1)[tile]
        attraction = (anchors * positives).sum(1) / (settings.views - 1)
        repulsion = _LogPartition.apply(anchors, z, tile.start)  # type: ignore[no-untyped-call]
        return repulsion - attraction, batch.labels[tile] >= 0

    return mean_over_anchors(terms, z, settings.labelled)


class _LogPartition(torch.autograd.Function):
    """The log-sum-exp of each anchor's logits. Its gradient is scaled after the products, where it is small."""

    @staticmethod
    def forward(ctx: Any, anchors: Tensor, z: Tensor, first: int) -> Tensor:
        logits = _logits(anchors, z, first)
        ctx.save_for_backward(anchors, z, logits)
        return logits.logsumexp(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        anchors, z, logits = ctx.saved_tensors
        shares = logits.softmax(1)
        return gradient[:, None] * (shares @ z), shares.T @ (gradient[:, None] * anchors), None


def hard_supcon_loss(z: Tensor, batch: Batch, settings: Settings, *, weights: tuple[float, float]) -> Tensor:
    """SupCon, and two terms on the wrong patches that are nearest to each view and to its partner, the next view.

    The partners are to be nearer to each other than to any wrong patch, by a margin (Mishchuk et al. 2017). And each
    near wrong patch is to be as far from one partner as from the other (after Tian et al. 2019).

    The two terms have these `weights`. They apply only to partners that the model already matches. On other pairs they
    would push all descriptors together.
    """
    labelled, views = settings.labelled, settings.views

    def partners(values: Tensor) -> Tensor:
        return torch.unflatten(values, 0, (-1, views)).roll(-1, 1).flatten(0, 1)

    def distance(similarity: Tensor) -> Tensor:
        return (2 - 2 * similarity).clamp(min=1e-6).sqrt()

    def nearest_wrong(tile: slice) -> Tensor:
        wanted = min(NEAREST, len(z) - views)
        similarities, rows = (z[tile] @ z.T).topk(wanted + views)  # enough, even if all right ones are among them
        similarities.masked_fill_(batch.labels[tile, None] == batch.labels[rows], -2)
        return rows.gather(1, similarities.topk(wanted).indices)

    own, nearest = z[:labelled], for_each_anchor(nearest_wrong, labelled, len(z))
    partner, wrong = partners(own), torch.unflatten(z.index_select(0, nearest.flatten()), 0, nearest.shape)
    near, from_partner = distance(torch.stack([own, partner], 1) @ wrong.mT).unbind(1)
    lead = torch.minimum(near[:, 0], partners(near[:, 0])) - distance((own * partner).sum(1))
    second_order = ((near - from_partner).square().sum(1) + 1e-8).sqrt()
    terms = weights[0] * torch.relu(MARGIN - lead) + weights[1] * second_order
    return batch_supcon_loss(z, batch, settings) + (terms * (lead > 0)).mean()


def reference_loss(z: Tensor, batch: Batch, settings: Settings) -> Tensor:
    """SupCon in which only references are anchors, and only image patches and confusers are set against them.

    Each identity's first row is its reference, and no other of its rows is one.
    """
    labels, views = batch.labels[: settings.labelled], settings.views

    def terms(z: Tensor, tile: slice) -> tuple[Tensor, Tensor]:
        rows = slice(tile.start * views, tile.stop * views, views)
        logits = z[rows] / settings.temperature @ z.T
        attraction = torch.unflatten(logits[:, rows.start : rows.stop], 1, (-1, views)).diagonal()[1:].mean(0)
        with torch.no_grad():
            logits[:, : len(labels) : views] = torch.finfo(z.dtype).min
        return logits.logsumexp(1) - attraction, labels[rows] >= 0

    return mean_over_anchors(terms, z, settings.identities)


def collapsed_loss(settings: Settings) -> float | None:
    """What the loss is when all descriptors are one, where that is known."""
    return {
        "supcon": math.log(settings.batch_size - 1),
        "supcon-hard": math.log(settings.batch_size - 1),
        "supcon-harder": math.log(settings.batch_size - 1),
        "reference": math.log(settings.batch_size - settings.identities),
    }.get(settings.loss)


def loss_bytes(anchors: int, rows: int, length: int) -> int:
    """The most memory that our loss of so many float32 descriptors takes, forward and backward."""
    # The descriptors; then the logits, three steps of their gradient, and the positives.
    return 5 * 4 * rows * length + anchors_at_once(anchors, rows) * (4 * 4 * rows + 5 * anchors)


LOSSES: dict[str, Loss] = {
    "supcon": batch_supcon_loss,
    "supcon-hard": partial(hard_supcon_loss, weights=(2.0, 1.0)),
    "supcon-harder": partial(hard_supcon_loss, weights=(3.0, 4.0)),
    "reference": reference_loss,
}


def own_loss(given: str | Function | None, settings: Settings) -> Loss | None:
    """A user's own `(descriptors, labels) → loss`, as the user has `given` it. None if the settings name ours."""
    if settings.loss in LOSSES:
        return None
    if given is None or ":" not in settings.loss:
        raise PatchmillError(f"--loss cannot be {given!r}; choose {', '.join(LOSSES)}, or your own as FILE.py:NAME")
    own: Any = load("--loss", given)
    name = f"--loss {name_of(given)}"
    with blamed(name):
        own = own() if inspect.isclass(own) else own
    if isinstance(own, nn.Module) and own.state_dict():
        raise PatchmillError(
            f"{name} has weights or a memory of its own, which would be neither trained nor saved; use a loss that "
            "depends on the batch alone"
        )

    def loss(descriptors: Tensor, batch: Batch, _: Settings) -> Tensor:
        # If it draws random numbers, they are the same on every rank, and after resuming.
        torch.manual_seed(chance.key(settings.seed, "loss", batch.step))
        # Each confuser has a negative label to itself, or a loss that knows nothing of them would pull them together.
        rows = torch.arange(len(descriptors), device=descriptors.device)
        with blamed(name):
            value = own(descriptors, torch.where(batch.labels < 0, -1 - rows, batch.labels))
        if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
            raise PatchmillError(f"{name} must give one number, as a tensor that depends on the descriptors")
        return value.reshape(())

    return cast(Loss, torch.compiler.disable(loss))  # type: ignore[no-untyped-call]

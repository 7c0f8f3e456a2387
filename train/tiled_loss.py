"""The loss of `loss.py` for large batches: a tile of anchors at a time, so that memory is linear in the batch.

A tile holds its anchors' whole rows of logits, so their softmax is known at once. Their share of the gradient is
therefore taken in the forward pass, and no logit is kept or computed twice.
"""

from typing import Any, cast

import torch
from torch import Tensor

from patchmill.train.job.ranks import ALONE, Ranks

TILE = 512
"""Anchors."""


def tiled_loss(z: Tensor, labels: Tensor, temperature: float, ranks: Ranks = ALONE) -> Tensor:
    """`z` has unit rows, and `labels` belong to the first of them: the anchors.

    Ranks that all have the same `z` share the anchors out, and each gets the whole loss and the whole gradient.
    """
    if z.requires_grad and torch.is_grad_enabled():
        return cast(Tensor, _TiledLoss.apply(z, labels, temperature, ranks))  # type: ignore[no-untyped-call]
    return _sweep(z, labels, temperature, ranks, None)


def _sweep(z: Tensor, labels: Tensor, temperature: float, ranks: Ranks, gradient: Tensor | None) -> Tensor:
    """The loss. Its gradient is written into `gradient`, which starts as zeros."""
    labelled, own = len(labels), ranks.share(len(labels))
    losses, counted = z.new_zeros(labelled), z.new_zeros(labelled)
    scratch = z.new_empty(min(TILE, labelled), len(z))
    for start in range(own.start, own.stop, TILE):
        tile = slice(start, min(start + TILE, own.stop))
        anchors, matrix = z[tile] / temperature, scratch[: tile.stop - start]

        positive = matrix[:, :labelled].copy_(labels[tile, None] == labels)
        positive.diagonal(start).zero_()
        positives = positive.sum(1, keepdim=True)
        centres = positive @ z[:labelled] / positives.clamp(min=1)
        counted[tile] = (positives[:, 0] > 0) & (labels[tile] >= 0)

        logits = torch.mm(anchors, z.T, out=matrix)
        logits.diagonal(start).fill_(torch.finfo(z.dtype).min)
        peaks = logits.amax(1, keepdim=True)
        odds = logits.sub_(peaks).exp_()
        totals = odds.sum(1, keepdim=True)
        losses[tile] = (peaks + totals.log())[:, 0] - (anchors * centres).sum(1)

        if gradient is not None:
            weights = counted[tile, None]
            # An anchor is as much a positive of its positives as they are of it, hence the 2.
            gradient[tile] += weights * (odds @ z / totals - 2 * centres) / temperature
            gradient.addmm_(odds.T, weights * anchors / totals)

    total, count = (losses * counted).sum(), counted.sum()
    ranks.sum_each([total, count] if gradient is None else [total, count, gradient])
    count.clamp_(min=1)
    if gradient is not None:
        gradient /= count
    return total / count


class _TiledLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, labels: Tensor, temperature: float, ranks: Ranks) -> Tensor:
        gradient = torch.zeros_like(z)
        ctx.save_for_backward(gradient)
        return _sweep(z, labels, temperature, ranks, gradient)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None, None, None]:
        if torch.is_grad_enabled():  # the saved gradient would pass for a constant
            raise RuntimeError("the loss of a batch this large has no second derivative; leave out create_graph")
        return outer * ctx.saved_tensors[0], None, None, None

"""The supervised contrastive loss of Khosla et al. (2020), with the sum over positives outside the logarithm."""

import torch
from torch import Tensor

from patchmill.train.network.descriptor_net import DESCRIPTOR_LENGTH, unit_length
from patchmill.train.tiled_loss import TILE, tiled_loss

MOST_LOGITS = 3840 * 5888
"""The default batch's anchors × rows. A larger matrix is never made, but swept in tiles."""


def supcon_loss(
    embeddings: Tensor, labels: Tensor, temperature: float = 0.07, *, labelled: int | None = None
) -> Tensor:
    """The mean, over the anchors i that have a positive, of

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
        if len(labels) * len(z) > MOST_LOGITS:
            return tiled_loss(z, labels, temperature)
        anchors = z[:labelled] / temperature

        positive = (labels[:, None] == labels) & (labels >= 0)
        positive.diagonal().fill_(False)
        positives = positive.sum(1)
        attraction = (anchors * (positive.to(z.dtype) @ z[:labelled])).sum(1) / positives.clamp(min=1)

        logits = anchors @ z.T
        with torch.no_grad():  # exp makes these zero, so their gradient is zero without autograd copying the matrix
            logits.diagonal().fill_(torch.finfo(z.dtype).min)
        repulsion = logits.logsumexp(1)

        counted = positives > 0
        return ((repulsion - attraction) * counted).sum() / counted.sum().clamp(min=1)


def loss_bytes(anchors: int, rows: int) -> int:
    """The most memory that the loss of so many float32 descriptors takes, forward and backward."""
    vectors = 5 * 4 * rows * DESCRIPTOR_LENGTH
    if anchors * rows > MOST_LOGITS:
        return vectors + min(TILE, anchors) * (4 * rows + anchors)  # a tile's logits, and which of its labels match
    return vectors + anchors * (4 * 4 * rows + 5 * anchors)  # the logits, three steps of their gradient, the positives

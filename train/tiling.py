"""A loss that is a mean over anchors, taken a tile of them at a time so that memory is linear in the batch.

Inside `shared_among`, the ranks share the anchors out, and each gets the whole loss and the whole gradient.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from patchmill.train.job.ranks import ALONE, Ranks

MOST_LOGITS = 3840 * 5888
"""The default batch's anchors × rows. A larger matrix is never made."""
TILE = 256
"""Anchors."""

Terms = Callable[[Tensor, slice], tuple[Tensor, Tensor]]
"""From all descriptors and some anchors, to those anchors' losses and which of them count."""


class _Sharing(threading.local):
    """`torch.compile` can read this, as it cannot a context variable."""

    ranks = ALONE


_sharing = _Sharing()


@contextmanager
def shared_among(ranks: Ranks) -> Iterator[None]:
    """For a loss that every rank calls with the same descriptors."""
    outer, _sharing.ranks = _sharing.ranks, ranks
    try:
        yield
    finally:
        _sharing.ranks = outer


def _own_tiles(anchors: int, rows: int) -> list[slice]:
    own, length = _sharing.ranks.share(anchors), anchors_at_once(anchors, rows)
    return [slice(start, min(start + length, own.stop)) for start in range(own.start, own.stop, length or 1)] or [own]


@torch.no_grad()
def for_each_anchor(work: Callable[[slice], Tensor], anchors: int, rows: int) -> Tensor:
    """`work` gives a row for each of some anchors."""
    return _sharing.ranks.gather(torch.cat(list(map(work, _own_tiles(anchors, rows)))), anchors)


def anchors_at_once(anchors: int, rows: int) -> int:
    return anchors if anchors * rows <= MOST_LOGITS else min(TILE, anchors)


def mean_over_anchors(terms: Terms, z: Tensor, anchors: int) -> Tensor:
    if anchors_at_once(anchors, len(z)) == anchors:
        ranks = _sharing.ranks
        losses, counted = terms(ranks.shared(z), ranks.share(anchors))
        total, count = ranks.total(torch.stack([(losses * counted).sum(), counted.sum()]))
        return cast(Tensor, total / count.clamp(min=1))
    return cast(Tensor, _Sweep.apply(z, terms, anchors, torch.is_grad_enabled()))  # type: ignore[no-untyped-call]


class _Sweep(torch.autograd.Function):
    """Each tile's gradient is taken at once, so that no logit is kept or computed twice."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, terms: Terms, anchors: int, wants_gradient: bool) -> Tensor:
        z = z.detach().requires_grad_(wants_gradient and z.requires_grad)
        total, count, gradient = z.new_zeros(()), z.new_zeros(()), torch.zeros_like(z)
        for tile in _own_tiles(anchors, len(z)):
            with torch.enable_grad():
                losses, counted = terms(z, tile)
                part = (losses * counted).sum()
            if z.requires_grad:
                gradient += torch.autograd.grad(part, z)[0]
            total, count = total + part, count + counted.sum()
        _sharing.ranks.sum_each([total, count, gradient])
        ctx.save_for_backward(gradient.div_(count.clamp_(min=1)))
        return total / count

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None, None, None]:
        if torch.is_grad_enabled():  # the saved gradient would pass for a constant
            raise RuntimeError("the loss of a batch this large has no second derivative; leave out create_graph")
        return outer * ctx.saved_tensors[0], None, None, None

"""BatchNorm's arithmetic on per-channel vectors, and the BatchNorm whose batch is spread over ranks.

The kernels, or a few PyTorch operations here, make the passes over the activations.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from patchmill.ingest.base.errors import PatchmillError
from patchmill.train.job.ranks import Ranks


class SharedBatchNorm(BatchNorm):
    """`norm`, with the statistics of a batch of `rows` of which this rank has a share. torch's own needs a GPU."""

    def __init__(self, norm: BatchNorm, ranks: Ranks, rows: int) -> None:
        super().__init__(norm.num_features, norm.eps, norm.momentum, norm.affine, norm.track_running_stats)
        for name, tensor in [*norm.named_parameters(), *norm.named_buffers()]:
            setattr(self, name, tensor)
        self.ranks, self.rows = ranks, rows

    def _check_input_dim(self, _: Tensor) -> None:
        """It stands in for the BatchNorm of any dimension."""

    def forward(self, y: Tensor) -> Tensor:
        if not self.training:
            return super().forward(y)
        if torch.compiler.is_compiling():
            return self._plainly(y)
        normalised: Tensor = _SharedNorm.apply(y, self, self.weight, self.bias)  # type: ignore[no-untyped-call]
        return normalised

    def _plainly(self, y: Tensor) -> Tensor:
        """The same, for a compiler to differentiate and fuse. Run eagerly, it would keep each step's whole map."""
        count, per_channel = whole_rows(self, y) * y[0, 0].numel(), (-1, *[1] * (y.ndim - 2))
        mean, square = self.ranks.shared(self.ranks.total(_sums(y))) / count
        scale, shift, _ = affine(self, *moments(self, mean, square, count))
        return torch.addcmul(shift.view(per_channel), y, scale.view(per_channel)).to(y.dtype)


def share_statistics(net: nn.Module, ranks: Ranks, rows: int) -> None:
    """Give each BatchNorm of `net` the whole batch's statistics."""
    for name, norm in list(net.named_modules(remove_duplicate=False)) if ranks.size > 1 else ():
        if isinstance(norm, BatchNorm):
            if type(norm).forward not in (BatchNorm.forward, nn.SyncBatchNorm.forward):
                raise PatchmillError(
                    f"{name} is a {type(norm).__name__} with a forward pass of its own, so several ranks cannot share "
                    "its statistics; use torch's BatchNorm, or one rank"
                )
            net.set_submodule(name, SharedBatchNorm(norm, ranks, rows))


def whole_sum(norm: BatchNorm, sums: Tensor) -> Tensor:
    """From sums over this rank's rows to sums over the batch."""
    return norm.ranks.sum(sums) if isinstance(norm, SharedBatchNorm) else sums


def whole_rows(norm: BatchNorm, own: Tensor) -> int:
    """A network may fold other axes into the batch's, so a patch may have several rows."""
    if not isinstance(norm, SharedBatchNorm):
        return len(own)
    share = norm.ranks.share(norm.rows)
    return norm.rows * len(own) // int(share.stop - share.start)


def moments(norm: BatchNorm, mean: Tensor, square: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A batch's mean and variance from its first two moments. They go into the running statistics, as in `norm`."""
    dtype = next((tensor.dtype for tensor in (norm.weight, norm.running_mean) if tensor is not None), torch.float32)
    mean, variance = mean.to(dtype), square.addcmul(mean, mean, value=-1).clamp(min=0).to(dtype)
    if norm.num_batches_tracked is not None:
        running_mean, running_variance = running_moments(norm)
        with torch.no_grad():
            norm.num_batches_tracked += 1
            weight = 1 / norm.num_batches_tracked.to(dtype) if norm.momentum is None else norm.momentum
            running_mean.lerp_(mean, weight)
            running_variance.lerp_(variance * (count / (count - 1)), weight)
    return mean, variance


def running_moments(norm: BatchNorm) -> tuple[Tensor, Tensor]:
    assert norm.running_mean is not None and norm.running_var is not None
    return norm.running_mean, norm.running_var


def affine(norm: BatchNorm, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """BatchNorm as `scale × y + shift`; and one over the deviation."""
    inverse_deviation = torch.rsqrt(variance + norm.eps)
    if not norm.affine:
        return inverse_deviation, -mean * inverse_deviation, inverse_deviation
    scale = norm.weight * inverse_deviation
    return scale, norm.bias.addcmul(mean, scale, value=-1), inverse_deviation


class Normalisation:
    """One call of a BatchNorm. Forward it is `scale × y + shift`; backward, `dy = scale × g + slope × y + offset`.

    `sums` are this rank's Σy and Σy² in float64. Without them, the running statistics apply.
    """

    def __init__(self, norm: BatchNorm, y: Tensor, sums: Tensor | None) -> None:
        self.norm, self.share = norm, 0.0  # running statistics do not depend on the batch
        if sums is None:
            self.mean, variance = running_moments(norm)
        else:
            count = whole_rows(norm, y) * y[0].numel() // norm.num_features
            mean, square = whole_sum(norm, sums) / count
            (self.mean, variance), self.share = moments(norm, mean, square, count), 1 / count
        self.scale, self.shift, self.inverse_deviation = affine(norm, self.mean, variance)

    def forward_coefficients(self) -> Tensor:
        return torch.stack([self.scale, self.shift])

    def backward(self, g: Tensor, gy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From this rank's Σg and Σg·y: (scale, shift, slope, offset), and its gradients of the weight and the bias."""
        own = torch.stack([gy.addcmul(g, self.mean, value=-1) * self.inverse_deviation, g]).to(self.scale.dtype)
        d_weight, d_bias = whole_sum(self.norm, own)
        pull = self.scale * -self.share
        slope = pull * self.inverse_deviation * d_weight
        offset = (pull * d_bias).addcmul_(slope, self.mean, value=-1)
        return torch.stack([self.scale, self.shift, slope, offset]), own[0], own[1]


def _sums(y: Tensor) -> Tensor:
    """Each channel's Σy and Σy², in float64."""
    precise = y.to(torch.promote_types(y.dtype, torch.float32))
    variance, mean = (v.double() for v in torch.var_mean(precise, (0, *range(2, y.ndim)), correction=0))
    return torch.stack([mean, variance + mean.square()]) * y[:, 0].numel()


class _SharedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, norm: SharedBatchNorm, _weight: Tensor | None, _bias: Tensor | None) -> Tensor:
        ctx.axes, ctx.shape = (0, *range(2, y.ndim)), (-1, y.shape[1], *[1] * (y.ndim - 2))
        ctx.normalisation = Normalisation(norm, y, _sums(y))
        ctx.save_for_backward(y)
        scale, shift = ctx.normalisation.forward_coefficients().view(ctx.shape)
        return torch.addcmul(shift, y, scale, out=torch.empty_like(y))

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (y,), g = ctx.saved_tensors, g.to(ctx.normalisation.scale.dtype)
        table, *own = ctx.normalisation.backward(g.sum(ctx.axes), (g * y).sum(ctx.axes))
        scale, _, slope, offset = table.view(ctx.shape)
        dy = torch.addcmul(offset, g, scale).addcmul_(y, slope).to(y.dtype)
        return dy, None, *(own if ctx.normalisation.norm.affine else (None, None))

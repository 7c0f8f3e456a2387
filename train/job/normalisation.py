"""BatchNorm's arithmetic on per-channel vectors, and the BatchNorm whose batch is spread over ranks.

The kernels, or a few PyTorch operations here, make the passes over the activations.
"""

from typing import Any

import torch
from torch import Tensor, nn

from patchmill.train.job.ranks import Ranks


class SharedBatchNorm(nn.BatchNorm2d):
    """`norm`, with the statistics of a batch of `rows` of which this rank has a share. torch's own needs a GPU."""

    def __init__(self, norm: nn.BatchNorm2d, ranks: Ranks, rows: int) -> None:
        super().__init__(norm.num_features, norm.eps, norm.momentum)
        self.load_state_dict(norm.state_dict(), assign=True)
        self.ranks, self.rows = ranks, rows

    def forward(self, y: Tensor) -> Tensor:
        if not self.training:
            return super().forward(y)
        normalised: Tensor = _SharedNorm.apply(y, self, self.weight, self.bias)  # type: ignore[no-untyped-call]
        return normalised


def share_statistics(net: nn.Module, ranks: Ranks, rows: int) -> None:
    for module in list(net.modules()) if ranks.size > 1 else ():
        for name, child in module.named_children():
            if isinstance(child, nn.BatchNorm2d):
                setattr(module, name, SharedBatchNorm(child, ranks, rows))


def whole_sum(norm: nn.BatchNorm2d, sums: Tensor) -> Tensor:
    """From sums over this rank's rows to sums over the batch."""
    return norm.ranks.sum(sums) if isinstance(norm, SharedBatchNorm) else sums


def whole_rows(norm: nn.BatchNorm2d, own: Tensor) -> int:
    return norm.rows if isinstance(norm, SharedBatchNorm) else len(own)


def moments(norm: nn.BatchNorm2d, mean: Tensor, square: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A batch's mean and variance from its first two moments. They go into the running statistics, as in `norm`."""
    assert norm.running_mean is not None and norm.running_var is not None
    assert norm.num_batches_tracked is not None and norm.momentum is not None
    mean, variance = mean.to(norm.weight.dtype), square.addcmul(mean, mean, value=-1).clamp(min=0).to(norm.weight.dtype)
    with torch.no_grad():
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (count / (count - 1)), norm.momentum)
        norm.num_batches_tracked += 1
    return mean, variance


def running_moments(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    assert norm.running_mean is not None and norm.running_var is not None
    return norm.running_mean, norm.running_var


def affine(norm: nn.BatchNorm2d, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """BatchNorm as `scale × y + shift`; and one over the deviation."""
    inverse_deviation = torch.rsqrt(variance + norm.eps)
    scale = norm.weight * inverse_deviation
    return scale, norm.bias.addcmul(mean, scale, value=-1), inverse_deviation


class Normalisation:
    """One call of a BatchNorm. Forward it is `scale × y + shift`; backward, `dy = scale × g + slope × y + offset`.

    `sums` are this rank's Σy and Σy² in float64. Without them, the running statistics apply.
    """

    def __init__(self, norm: nn.BatchNorm2d, y: Tensor, sums: Tensor | None) -> None:
        self.norm, self.share = norm, 0.0  # running statistics do not depend on the batch
        self.mean, variance = running_moments(norm)
        if sums is not None:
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


class _SharedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, norm: SharedBatchNorm, weight: Tensor, _bias: Tensor) -> Tensor:
        variance, mean = (v.double() for v in torch.var_mean(y.to(weight.dtype), (0, 2, 3), correction=0))
        ctx.normalisation = Normalisation(norm, y, torch.stack([mean, variance + mean.square()]) * y[:, 0].numel())
        ctx.save_for_backward(y)
        scale, shift = ctx.normalisation.forward_coefficients()[..., None, None]
        return torch.addcmul(shift, y, scale, out=torch.empty_like(y))

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        (y,), g = ctx.saved_tensors, g.to(ctx.normalisation.scale.dtype)
        table, d_weight, d_bias = ctx.normalisation.backward(g.sum((0, 2, 3)), (g * y).sum((0, 2, 3)))
        scale, _, slope, offset = table[..., None, None]
        return torch.addcmul(offset, g, scale).addcmul_(y, slope).to(y.dtype), None, d_weight, d_bias

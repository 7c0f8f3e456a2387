"""BatchNorm and ReLU over long rows, since PyTorch vectorises neither eight channels nor a batch that comes last."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable


def norm_relu(z: Tensor, norm: nn.BatchNorm2d, *, keep: bool) -> Tensor:
    """`z` is contiguous, (rows, before, channels, after), and best with several hundred values in a row.

    `keep` the output for the backward pass where its reader keeps it anyway; otherwise it is computed again.
    """
    if not norm.training:
        return cast(Tensor, norm(z.flatten(0, 1).unsqueeze(3))).relu_().view_as(z)
    return cast(Tensor, _NormRelu.apply(z, norm.weight, norm.bias, norm, keep))  # type: ignore[no-untyped-call]


def _statistics(z: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance, which also update the running ones."""
    columns = torch.batch_norm_update_stats(z.flatten(1), None, None, 0.0)  # far faster than `var_mean`
    means, variances = (moment.view(z.shape[1:]) for moment in columns)
    between, mean = torch.var_mean(means, (0, 2), correction=0)
    variance, count = variances.mean((0, 2)) + between, z.numel() // len(mean)
    norm.running_mean.lerp_(mean, norm.momentum)
    norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
    norm.num_batches_tracked += 1
    return mean, variance


def _spread(vector: Tensor, z: Tensor) -> Tensor:
    """A value for each channel, laid out as one row of `z`."""
    return vector[:, None].expand(z.shape[1:]).contiguous()


def _normalised(z: Tensor, mean: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return torch.addcmul(_spread(bias - mean * scale, z), z, _spread(scale, z))


class _NormRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, weight: Tensor, bias: Tensor, norm: nn.BatchNorm2d, keep: bool) -> Tensor:
        mean, variance = _statistics(z, norm)
        precision = torch.rsqrt(variance + norm.eps)
        x = _normalised(z, mean, weight * precision, bias).relu_()
        ctx.save_for_backward(z, x if keep else None, weight, bias, mean, precision)
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        z, x, weight, bias, mean, precision = ctx.saved_tensors
        x = _normalised(z, mean, weight * precision, bias) if x is None else x
        # In place, which is safe as long as the output's readers make their gradients anew, as the network's do.
        passed = torch.ops.aten.threshold_backward(gradient, x, 0, grad_input=gradient)
        del x
        # Each column is taken for a channel, since threads that sum only eight would share a cache line.
        by_column = (_spread(vector, z).flatten() for vector in (mean, precision))
        _, *sums = torch.ops.aten.native_batch_norm_backward(
            passed.flatten(1),
            z.flatten(1),
            z.new_ones(z[0].numel()),
            None,
            None,
            *by_column,
            True,
            0.0,
            [False, True, True],
        )
        d_weight, d_bias = (column_sums.view(z.shape[1:]).sum((0, 2)) for column_sums in sums)
        scale = weight * precision
        pull = scale * (-len(mean) / z.numel())
        slope = pull * precision * d_weight
        torch.addcmul(_spread(pull * d_bias - slope * mean, z), passed, _spread(scale, z), out=passed)
        return passed.addcmul_(z, _spread(slope, z)), d_weight, d_bias, None, None

"""BatchNorm's arithmetic on per-channel vectors, shared by the kernels that do its passes over the activations."""

import torch
from torch import Tensor, nn


def moments(norm: nn.BatchNorm2d, mean: Tensor, square: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A batch's mean and variance from its first two moments. They go into the running statistics, as in `norm`."""
    assert norm.running_mean is not None and norm.running_var is not None
    assert norm.num_batches_tracked is not None and norm.momentum is not None
    mean, variance = mean.float(), (square - mean.square()).clamp(min=0).float()
    with torch.no_grad():
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (count / (count - 1)), norm.momentum)
        norm.num_batches_tracked += 1
    return mean, variance


def running_moments(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    assert norm.running_mean is not None and norm.running_var is not None
    return norm.running_mean, norm.running_var


def affine(norm: nn.BatchNorm2d, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """BatchNorm as `scale × y + shift`."""
    scale = norm.weight * torch.rsqrt(variance + norm.eps)
    return scale, norm.bias - mean * scale


class Normalisation:
    """One call of a BatchNorm. Forward it is `scale × y + shift`; backward, `dy = scale × g + slope × y + offset`."""

    def __init__(self, norm: nn.BatchNorm2d, mean: Tensor, variance: Tensor, count: int) -> None:
        self.mean, self.inverse_deviation = mean, torch.rsqrt(variance + norm.eps)
        self.scale, self.shift = affine(norm, mean, variance)
        self.share = 1 / count if norm.training else 0.0  # running statistics do not depend on the batch

    def forward_coefficients(self) -> Tensor:
        return torch.stack([self.scale, self.shift])

    def backward(self, g: Tensor, gy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From Σg and Σg·y: (scale, shift, slope, offset), and the gradients of the weight and the bias."""
        d_weight, d_bias = ((gy - g * self.mean) * self.inverse_deviation).float(), g.float()
        pull = self.scale * -self.share
        slope = pull * self.inverse_deviation * d_weight
        return torch.stack([self.scale, self.shift, slope, pull * d_bias - slope * self.mean]), d_weight, d_bias

"""The descriptor network in plain PyTorch: the reference that the fast path in `kernels/` must equal."""

import math

import torch
from torch import Tensor, nn

DESCRIPTOR_LENGTH = 128

LAYERS = ((1, 1), (1, 1), (2, 2), (2, 1), (4, 2), (4, 1))
"""Each convolution's channels, as a multiple of the width, and its stride."""


def standardise(patches: Tensor) -> Tensor:
    """Give each patch zero mean and unit variance. A second channel is a mask: it weights both, and is passed on."""
    pixels, mask = patches[:, :1], patches[:, 1:]
    if patches.shape[1] == 1:
        variance, mean = torch.var_mean(pixels, (2, 3), correction=0, keepdim=True)
        return (pixels - mean) * torch.rsqrt(variance + 1e-7)
    weight = mask + 1e-12  # a patch with no valid pixel gets plain statistics
    weight = weight / weight.sum((2, 3), keepdim=True)
    centred = pixels - (weight * pixels).sum((2, 3), keepdim=True)
    variance = (weight * centred.square()).sum((2, 3), keepdim=True)
    return torch.cat([centred * torch.rsqrt(variance + 1e-7), mask], 1)


def unit_length(vectors: Tensor) -> Tensor:
    """L2-normalise rows. A zero vector stays zero and gets no gradient, where `F.normalize` would give it 1e12."""
    length: Tensor = torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
    return vectors * ((length > 0) / length.clamp(min=1e-12))


class Layer(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu_(self.norm(self.conv(x)))


class DescriptorNet(nn.Module):
    """Patches (N, channels, angle, log-radius) to unit descriptors (N, 128).

    `width` is the first layer's channel count, `channels` is 2 with a validity mask, and `size` is a patch's
    side, or its height and width.
    """

    def __init__(
        self, *, width: int = 32, channels: int = 1, size: int | tuple[int, int] = 64, dropout: float = 0.1
    ) -> None:
        super().__init__()
        self.width, self.channels = width, channels
        self.size = (size, size) if isinstance(size, int) else (size[0], size[1])
        kernel = max(3, 2 * (min(self.size) // 32) + 1)  # 3, 5 and 9 for sides of 32, 64 and 128

        self.body = nn.Sequential()
        for multiple, stride in LAYERS:
            self.body.append(Layer(channels, multiple * width, kernel, stride))
            channels = multiple * width
        self.dropout = nn.Dropout(dropout)
        self.project = nn.Conv2d(channels, DESCRIPTOR_LENGTH, (1, math.ceil(self.size[1] / 4)), bias=False)
        self.norm = nn.BatchNorm2d(DESCRIPTOR_LENGTH)

        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.orthogonal_(module.weight, gain=0.6)

    def forward(self, patches: Tensor) -> Tensor:
        self.check_input(patches)
        x = self.body(standardise(patches).to(memory_format=torch.channels_last))
        x = self.dropout(x).amax(2, keepdim=True)  # a turn of the blob shifts the rows, which their maximum ignores
        return unit_length(self.norm(self.project(x).to(self.norm.weight.dtype)).flatten(1))

    def check_input(self, patches: Tensor) -> None:
        if patches.shape[1:] != (self.channels, *self.size):
            wanted = ", ".join(map(str, (self.channels, *self.size)))
            raise ValueError(f"this network takes patches of shape (N, {wanted}), not {tuple(patches.shape)}")

"""The descriptor network in plain PyTorch: the reference that the fast path in `kernels/` must equal."""

import math

import torch
import torch.nn.functional as F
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
    centred = centred - (weight * centred).sum((2, 3), keepdim=True)  # or a flat patch would keep the mean's rounding
    variance = (weight * centred.square()).sum((2, 3), keepdim=True)
    return torch.cat([centred * torch.rsqrt(variance + 1e-7), mask], 1)


def unit_length(vectors: Tensor) -> Tensor:
    """L2-normalise rows. A zero vector stays zero and gets no gradient, where `F.normalize` would give it 1e12."""
    length: Tensor = torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
    return vectors * ((length > 0) / length.clamp(min=1e-12))


def wrapped(x: Tensor, rows: int) -> Tensor:
    """Continue the angle past both of its ends. Slices and a concatenation, unlike a circular pad, export well."""
    return torch.cat([x[:, :, -rows:], x, x[:, :, :rows]], 2)


def blur_pool(x: Tensor, wrap: bool) -> Tensor:
    """Every other row and column, after a binomial blur that keeps them from aliasing (Zhang 2019)."""
    taps = (2 - torch.arange(-1, 2, dtype=x.dtype, device=x.device).abs()) / 4  # ¼, ½, ¼, with no upload to wait for
    kernel = torch.outer(taps, taps).expand(x.shape[1], 1, 3, 3)
    return F.conv2d(wrapped(x, 1) if wrap else x, kernel, None, 2, (0 if wrap else 1, 1), groups=x.shape[1])


class Layer(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, wrap: bool, blur: bool) -> None:
        super().__init__()
        self.wrap, self.blur, self.reach = wrap, blur and stride > 1, kernel // 2
        padding = 0 if wrap else self.reach, self.reach
        self.conv = nn.Conv2d(inputs, outputs, kernel, 1 if blur else stride, padding, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.relu_(self.norm(self.conv(wrapped(x, self.reach) if self.wrap else x)))
        return blur_pool(x, self.wrap) if self.blur else x


class DescriptorNet(nn.Module):
    """Patches (N, channels, angle, log-radius) to unit descriptors (N, 128).

    `width` is the first layer's channel count, `channels` is 2 with a validity mask, and `size` is a patch's
    side, or its height and width. `wrap` pads around the angle in place of zeros, so that a turn by a multiple of
    four rows changes nothing. `blur_pool` replaces the strides. `head` is "max", over the angle, or "grid": 4×4
    averages, for oriented Cartesian patches.
    """

    def __init__(
        self,
        *,
        width: int = 32,
        channels: int = 1,
        size: int | tuple[int, int] = 64,
        dropout: float = 0.1,
        wrap: bool = False,
        blur_pool: bool = False,
        head: str = "max",
    ) -> None:
        super().__init__()
        if head not in ("max", "grid"):
            raise ValueError(f"the head cannot be {head!r}; choose max or grid")
        self.width, self.channels, self.wrap, self.blur_pool, self.head = width, channels, wrap, blur_pool, head
        self.size = (size, size) if isinstance(size, int) else (size[0], size[1])
        kernel = max(3, 2 * (min(self.size) // 32) + 1)  # 3, 5 and 9 for sides of 32, 64 and 128

        self.body = nn.Sequential()
        for multiple, stride in LAYERS:
            self.body.append(Layer(channels, multiple * width, kernel, stride, wrap, blur_pool))
            channels = multiple * width
        self.dropout = nn.Dropout(dropout)
        rows, columns = (math.ceil(side / 4) for side in self.size)
        cells = (1, columns) if head == "max" else (min(4, rows), min(4, columns))
        self.project = nn.Conv2d(channels, DESCRIPTOR_LENGTH, cells, bias=False)
        self.norm = nn.BatchNorm2d(DESCRIPTOR_LENGTH)

        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.orthogonal_(module.weight, gain=0.6)

    def forward(self, patches: Tensor) -> Tensor:
        self.check_input(patches)
        x = self.body(standardise(patches).to(memory_format=torch.channels_last))
        x = self.project(self.pool(self.dropout(x)))
        return unit_length(self.norm(x.to(self.norm.weight.dtype)).flatten(1))

    def pool(self, x: Tensor) -> Tensor:
        if self.head == "max":
            return x.amax(2, keepdim=True)  # a turn of the blob shifts the rows, which their maximum ignores
        axes = list(zip(x.shape[2:], self.project.kernel_size, strict=True))
        # Cells overlap where a side does not divide by four.
        return F.avg_pool2d(x, [side // n + side % n for side, n in axes], [side // n for side, n in axes])

    def check_input(self, patches: Tensor) -> None:
        if patches.shape[1:] != (self.channels, *self.size):
            wanted = ", ".join(map(str, (self.channels, *self.size)))
            raise ValueError(f"this network takes patches of shape (N, {wanted}), not {tuple(patches.shape)}")

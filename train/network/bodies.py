"""A body turns a patch into a map of features. To add one, give it an entry in `BODIES`."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from patchmill.train.network.operations import blur_pool, wrapped


class Conv(NamedTuple):
    """The description of a layer."""

    widths: float
    """Its channels, as a multiple of the network's width."""
    stride: tuple[int, int] = (1, 1)
    """Along the angle, and along the radius."""
    kernel: int | None = None
    """An odd side. None follows the patch's: 3, 5 and 9 for sides of 32, 64 and 128."""


BODIES = {
    "recipe": [Conv(1), Conv(1), Conv(2, (2, 2)), Conv(2), Conv(4, (2, 2)), Conv(4)],
    "light": [Conv(1, (2, 2), 5), Conv(2, (2, 2), 3), Conv(2, (1, 1), 3), Conv(4, (1, 2), 3)],
    "deep": [Conv(1, (2, 2), 5), Conv(2, (2, 2), 3), Conv(2, (1, 1), 3), Conv(4, (1, 2), 3), Conv(4, (1, 1), 3)],
}


class Layer(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: tuple[int, int], wrap: bool, blur: bool) -> None:
        super().__init__()
        self.wrap, self.blur, self.stride, self.reach = wrap, blur and max(stride) > 1, stride, kernel // 2
        padding = 0 if wrap else self.reach, self.reach
        self.conv = nn.Conv2d(inputs, outputs, kernel, 1 if blur else stride, padding, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.relu_(self.norm(self.conv(wrapped(x, self.reach) if self.wrap else x)))
        return blur_pool(x, self.stride, self.wrap) if self.blur else x


def make_body(layers: list[Conv], width: int, channels: int, side: int, wrap: bool, blur: bool) -> nn.Sequential:
    body, usual_kernel = nn.Sequential(), max(3, 2 * (side // 32) + 1)
    for widths, stride, kernel in layers:
        inputs, channels = channels, max(1, round(widths * width))
        body.append(Layer(inputs, channels, kernel or usual_kernel, stride, wrap, blur))
    return body

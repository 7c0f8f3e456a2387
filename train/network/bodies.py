"""A body turns a patch into a map of features. To add one, give it an entry in `BODIES`."""

from itertools import pairwise
from typing import NamedTuple, cast

from torch import Tensor, nn

from patchmill.train.network.operations import blur_pool, channels_last, relu_wrapped, wrapped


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
    "slim": [Conv(1, (2, 2), 5), Conv(2, (1, 2), 3), Conv(2, (1, 1), 1)],
    "tiny": [Conv(1, (2, 2), 5), Conv(2, (1, 2), 3), Conv(2, (1, 1), 3)],
    "light": [Conv(1, (2, 2), 5), Conv(2, (2, 2), 3), Conv(2, (1, 1), 3), Conv(4, (1, 2), 3)],
    "deep": [Conv(1, (2, 2), 5), Conv(2, (2, 2), 3), Conv(2, (1, 1), 3), Conv(4, (1, 2), 3), Conv(4, (1, 1), 3)],
}
LARGEST_SIDES = {"slim": 32, "tiny": 32}
"""For such a body, a larger patch is first averaged down."""


class Layer(nn.Module):
    """With `wrap`, its input comes wrapped by `reach` rows, and it wraps its output by the next layer's, `halo`."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: tuple[int, int], wrap: bool, blur: bool) -> None:
        super().__init__()
        self.wrap, self.blur, self.stride = wrap, blur and max(stride) > 1, stride
        self.reach = kernel // 2 if wrap else 0
        self.halo = 0
        padding = kernel // 2 - self.reach, kernel // 2
        self.conv = nn.Conv2d(inputs, outputs, kernel, 1 if blur else stride, padding, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(self.conv(x))
        if not self.blur:
            return relu_wrapped(y, self.halo)
        x = relu_wrapped(y, self.stride[0] - 1 if self.wrap else 0)
        return wrapped(blur_pool(x, self.stride, self.wrap), self.halo)


class Body(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        x = channels_last(wrapped(x, cast(Layer, self[0]).reach))
        return cast(Tensor, super().forward(x))  # type: ignore[no-untyped-call]


def make_body(convs: list[Conv], width: int, channels: int, side: int, wrap: bool, blur: bool) -> Body:
    layers, usual_kernel = [], max(3, 2 * (side // 32) + 1)
    for widths, stride, kernel in convs:
        inputs, channels = channels, max(1, round(widths * width))
        layers.append(Layer(inputs, channels, kernel or usual_kernel, stride, wrap, blur))
    for layer, following in pairwise(layers):
        layer.halo = following.reach
    return Body(*layers)

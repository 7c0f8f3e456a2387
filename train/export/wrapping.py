"""Wrapping the angle once, before the first layer, in place of before each.

Around every concatenation, ONNX Runtime copies the maps out of its own layout and back. A few more rows cost less.
"""

import math
from typing import cast

from patchmill.train.network.bodies import Layer
from patchmill.train.network.descriptor_net import DescriptorNet

MOST_GROWTH = 1 / 8
"""Of the rows that any layer but the first computes. The first has one channel, and costs little."""


def wrap_once(net: DescriptorNet) -> None:
    """Change `net` to compute the same in that way, where it pays."""
    layers, rows = cast(list[Layer], list(net.body)), net.working_size[0]
    map_rows, remainder = divmod(rows, math.prod(layer.stride[0] for layer in layers))
    if not net.wrap or net.blur_pool or remainder:
        return
    reach = 0
    for layer in reversed(layers):
        if layer is not layers[0] and 2 * reach > MOST_GROWTH * map_rows:
            return
        reach, map_rows = reach * layer.stride[0] + layer.reach, map_rows * layer.stride[0]
    if reach <= rows:
        layers[0].reach = reach
        for layer in layers:
            layer.halo = 0

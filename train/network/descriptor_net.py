"""Our network: a body, a head and a projection. The fast path, the ONNX file and the memory estimate follow from it."""

import torch
from torch import Tensor, nn

from patchmill.train.network.base import Network, evaluating
from patchmill.train.network.bodies import BODIES, LARGEST_SIDES, make_body
from patchmill.train.network.heads import HEADS
from patchmill.train.network.operations import averaged_down, standardise, unit_length


class DescriptorNet(Network):
    """Patches (N, channels, angle, log-radius) to unit descriptors (N, `descriptor_length`).

    `body` names a list of layers in `BODIES`, and `head` a way to pool in `HEADS`. `width` is the first layer's
    channel count, `channels` is 2 with a validity mask, and `size` is a patch's side, or its height and width.
    `wrap` pads around the angle in place of zeros, so that rotating by a multiple of four rows changes nothing.
    `blur_pool` replaces the strides.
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
        body: str = "recipe",
        descriptor_length: int = 128,
    ) -> None:
        super().__init__(channels, size)
        for part, name, known in ("body", body, BODIES), ("head", head, HEADS):
            if name not in known:
                raise ValueError(f"the {part} cannot be {name!r}; choose from {', '.join(known)}")
        self.width, self.wrap, self.blur_pool, self.head = width, wrap, blur_pool, head
        self.descriptor_length = descriptor_length
        if side := LARGEST_SIDES.get(body):
            self.working_size = min(side, self.size[0]), min(side, self.size[1])

        self.body = make_body(BODIES[body], width, channels, min(self.working_size), wrap, blur_pool)
        self.dropout = nn.Dropout(dropout)
        features = _shape_after(self.body, (channels, *self.working_size))
        self.pool = HEADS[head](*features)
        channels, rows, columns = _shape_after(self.pool, features)
        self.project = nn.Conv2d(channels, descriptor_length, (rows, columns), bias=False)
        self.norm = nn.BatchNorm2d(descriptor_length)

        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.orthogonal_(module.weight, gain=0.6)

    def forward(self, patches: Tensor) -> Tensor:
        self.check_input(patches)
        x = self.body(standardise(averaged_down(patches, self.working_size)))
        x = self.project(self.pool(self.dropout(x)))
        return unit_length(self.norm(x.to(self.project.weight.dtype)).flatten(1))


@torch.no_grad()
def _shape_after(module: nn.Module, shape: tuple[int, ...]) -> tuple[int, int, int]:
    with evaluating(module):
        _, channels, rows, columns = module(torch.zeros(1, *shape)).shape
    return channels, rows, columns

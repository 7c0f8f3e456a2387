"""Other views of the same patches, made on the device.

What happens to a patch follows from the seed, the step and its row in the whole batch, on any device and any rank.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from patchmill.pipeline.devices import upload
from patchmill.pipeline.plane import Plane, plane_of
from patchmill.pipeline.sampling import chance

DRAWS = 16
"""Random numbers for each row."""
NOISE_PATCHES = 1024
BLUR_SIGMA, GRAIN_SIGMA = 0.06, 0.012
"""In patch radii."""
UPRIGHT_TURN = math.radians(6)
"""For a network that does not ignore turns."""


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """How far each change may go. Lengths are in patch radii."""

    log_polar: bool
    turn: float
    """Radians, either way."""
    zoom: float = 0.2
    """Octaves, either way."""
    tilt: float = 1.0
    """Octaves between the two axes' scales."""
    shift: float = 0.02
    blur: float = 1.0
    """The share of the way to the blurred patch."""
    gamma: float = 0.6
    """Octaves, either way."""
    noise: float = 0.5
    """Relative to the patch's own deviation."""
    occlusion: float = 0.1
    """The share of patches that lose what lies beyond a straight edge."""
    twins: bool = False
    """Whether an identity may be mirrored, or made its negative, in all its views alike: four for the price of one."""

    def __call__(
        self,
        patches: Tensor,
        seed: int,
        step: int,
        first_row: int = 0,
        radii: tuple[float, float] | None = None,
        views: int = 1,
    ) -> Tensor:
        """A second channel is a mask, which moves with the pixels and ignores the light.

        `radii` are the corpus's, and `views` is how many rows an identity has.
        """
        plane = plane_of((patches.shape[2], patches.shape[3]), self.log_polar, patches.device, radii)
        draws = _uniform(chance.key(seed, "augment", step), first_row + len(patches), DRAWS)[first_row:]
        identities = torch.arange(first_row, first_row + len(patches)) // views
        twin = (_uniform(chance.key(seed, "twins", step), first_row + len(patches), 2)[identities] < 0.5) & self.twins
        values = upload(
            torch.cat([self._affine(draws[:, :6], twin[:, 0]), draws[:, 6:], twin[:, 1:]], 1), patches.device
        )
        patches = plane.warp(patches, values[:, :6].view(-1, 2, 3))
        blur, gamma, noise, grain = values[:, 6:10].T[..., None, None, None]

        mask = patches[:, 1:] if patches.shape[1] == 2 else None
        untouched = _to_unit_range(patches[:, :1], mask, values[:, DRAWS:, None, None])
        pixels = untouched if mask is None else untouched.clamp(0, 1)
        blurred = plane.blur(pixels if mask is None else pixels * mask, BLUR_SIGMA)
        if mask is not None:  # invalid pixels must not bleed into valid ones
            blurred = torch.lerp(pixels, blurred / plane.blur(mask, BLUR_SIGMA).clamp(min=1e-6), mask)
        pixels.lerp_(blurred, self.blur * blur**2).pow_(2 ** (self.gamma * (2 * gamma - 1)))

        # Few patches are occluded, and the host knows which.
        occluded = upload((draws[:, 10] < self.occlusion).nonzero()[:, 0], patches.device)
        side, reach, shade, known = values[occluded, 11:15].T[..., None, None, None]
        direction = torch.cat([torch.cos(math.tau * side), torch.sin(math.tau * side)], 1).flatten(1)
        covered = (direction @ plane.points[:2]).view(len(occluded), 1, *plane.shape) > 0.3 + 0.5 * reach
        pixels.index_copy_(0, occluded, torch.where(covered, shade, pixels.index_select(0, occluded)))

        grains = _grains(plane).index_select(0, (grain.flatten() * NOISE_PATCHES).long())
        valid = pixels if mask is None else torch.lerp(torch.full_like(pixels, 0.5), pixels, mask)
        pixels.addcmul_(grains, self.noise * noise**2 * _deviation(valid))
        if mask is not None:
            untouched.lerp_(pixels, mask)
            # A mask knows of some occlusions, as of an image's border, and not of others.
            mask.index_copy_(0, occluded, mask.index_select(0, occluded).masked_fill_(covered & (known < 0.5), 0))
        return patches

    def _affine(self, draws: Tensor, mirrored: Tensor) -> Tensor:
        """Flattened (2, 3) maps: a mirroring, a stretch along any axis, a zoom, a turn and a shift."""
        turn, zoom, tilt, axis, x, y = (2 * draws - 1).T
        scales = 2 ** (self.zoom * zoom[:, None] + self.tilt * tilt[:, None] * torch.tensor([0.5, -0.5]))
        linear = _rotation(self.turn * turn - math.pi * axis) * scales[:, None] @ _rotation(math.pi * axis)
        linear[mirrored, :, 1] *= -1
        return torch.cat([linear, self.shift * torch.stack([x, y], 1)[..., None]], 2).flatten(1)


AUGMENTATIONS = {
    "log-polar": Augmentation(log_polar=True, turn=math.pi),
    "log-polar-twins": Augmentation(log_polar=True, turn=math.pi, twins=True),
    "log-polar-mild": Augmentation(log_polar=True, turn=math.pi, twins=True, tilt=0.4, blur=0.5, noise=0.25),
    "cartesian": Augmentation(log_polar=False, turn=math.radians(15), shift=0.05),
}


def _uniform(key: int, rows: int, columns: int) -> Tensor:
    """In [0, 1). A row's numbers do not depend on how many rows follow it."""
    return torch.from_numpy((chance.bits(key, rows * columns) >> np.uint64(40)).astype(np.float32) / 2**24).view(
        rows, columns
    )


def _rotation(angle: Tensor) -> Tensor:
    return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)


def _to_unit_range(pixels: Tensor, mask: Tensor | None, negative: Tensor) -> Tensor:
    """In place, from 0 to 1 over the valid pixels, or from 1 to 0. A flat patch stays flat, despite any rounding."""
    valid = pixels
    if mask is not None:
        surest = pixels.flatten(2).gather(2, mask.flatten(2).argmax(2, keepdim=True))
        valid = torch.where(mask > 0.01, pixels, surest[..., None])
    low, high = valid.amin((2, 3), keepdim=True), valid.amax((2, 3), keepdim=True)
    gain = torch.where(high - low > 1e-5 * high.abs(), 1 / (high - low), 0)
    return pixels.sub_(torch.where(negative > 0, high, low)).mul_(gain * (1 - 2 * negative))


def _deviation(pixels: Tensor) -> Tensor:
    """Of each patch. A CPU takes `std` one value at a time."""
    if not pixels.is_cpu:
        return pixels.std((2, 3), correction=0, keepdim=True)
    centred = pixels - pixels.mean((2, 3), keepdim=True)
    return centred.square_().mean((2, 3), keepdim=True).sqrt_()


@cache
def _grains(plane: Plane) -> Tensor:
    """A sensor's noise as a patch sees it: coarse where its pixels crowd together, faint where they average many."""
    white = _uniform(chance.key("noise"), NOISE_PATCHES, math.prod(plane.shape)).view(-1, 1, *plane.shape) - 0.5
    grains = plane.blur((white / plane.pitch).to(plane.device), GRAIN_SIGMA).contiguous()
    return grains / grains.std(correction=0)

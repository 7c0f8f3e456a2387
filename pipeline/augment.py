"""Other views of the same patches, made on the device.

What happens to a patch follows from the seed, the step and its row in the whole batch, on any device and any rank.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from patchmill.ingest.base.errors import PatchmillError
from patchmill.pipeline.devices import upload
from patchmill.pipeline.plane import Plane, blurred
from patchmill.pipeline.sampling import chance

DRAWS = 16
"""Random numbers for each row."""
STEPS_AT_ONCE = 16
"""Drawing takes some seventy small operators, however many steps it is for."""
NOISE_PATCHES = 1024
BLUR_SIGMA, GRAIN_SIGMA = 0.06, 0.012
"""In patch radii."""


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """How far each change may go. Lengths are in patch radii."""

    log_polar: bool
    rotation: float
    """Radians, either way."""
    zoom: float = 0.2
    """Octaves, either way."""
    stretch: float = 1.0
    """The affine distortion, in octaves between the two axes' scales."""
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


class Augmenter:
    """An augmentation for patches of one `shape`. `radii` are the corpus's, and `views` an identity's rows.

    The light is changed in `dtype`, and the result has it. bf16 halves the bytes, and rounds as 8 bits do.
    """

    def __init__(
        self,
        limits: Augmentation,
        shape: tuple[int, int],
        device: torch.device,
        radii: tuple[float, float] | None = None,
        views: int = 1,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.limits, self.views, self.dtype = limits, views, dtype
        self.plane = Plane(shape, limits.log_polar, device, radii)
        self._blur = [weights.to(dtype) for weights in self.plane.blur_weights(BLUR_SIGMA)]
        self._grains = _grains(self.plane).to(dtype)
        self._drawn = lru_cache(maxsize=1)(self._draw_steps)

    def __call__(self, patches: Tensor, seed: int, step: int, first_row: int = 0) -> Tensor:
        return self.apply(patches, self.draw(seed, step, slice(first_row, first_row + len(patches))))

    def draw(self, seed: int, step: int, rows: slice) -> Tensor:
        """What is to happen to these rows of a step's batch, for `apply`."""
        return self._drawn(seed, step // STEPS_AT_ONCE, rows.start, rows.stop)[step % STEPS_AT_ONCE]

    def apply(self, patches: Tensor, changes: Tensor) -> Tensor:
        """A second channel is a mask, which moves with the pixels and ignores the light."""
        affine, edge, light, choices = torch.split(changes, [6, 3, 4, 3], 1)
        blur, gamma, noise, shade = light.to(self.dtype).T[..., None, None, None]
        negative, grain, edge_is_known = choices.T[..., None, None, None]
        patches = self.plane.warp(patches, affine.view(-1, 2, 3))

        mask = patches[:, 1:].to(self.dtype) if patches.shape[1] == 2 else None
        untouched = _in_unit_range(patches[:, :1], mask, negative, self.dtype)
        pixels = untouched if mask is None else untouched.clamp(0, 1)
        pixels.lerp_(self._blurred(pixels, mask), blur).pow_(gamma)

        covered = self.plane.beyond(edge[:, :2], edge[:, 2])[:, None]
        pixels = torch.where(covered, shade, pixels)

        valid = pixels if mask is None else torch.lerp(torch.full_like(pixels, 0.5), pixels, mask)
        pixels.addcmul_(self._grains.index_select(0, grain.flatten().long()), noise * _deviation(valid))
        if mask is None:
            return pixels
        # A mask knows of some occlusions, as of an image's border, and not of others.
        return torch.cat([untouched.lerp_(pixels, mask), mask.masked_fill(covered & (edge_is_known > 0), 0)], 1)

    def _draw_steps(self, seed: int, block: int, start: int, stop: int) -> Tensor:
        """(steps, rows, 16), in the order in which `apply` reads them."""
        limits, device = self.limits, self.plane.device
        steps = range(block * STEPS_AT_ONCE, (block + 1) * STEPS_AT_ONCE)
        draws = _uniform([chance.key(seed, "augment", step) for step in steps], stop, DRAWS, device)[:, start:]
        twins = _uniform([chance.key(seed, "twins", step) for step in steps], stop, 2, device) < 0.5 * limits.twins
        identities = torch.arange(start, stop, device=device) // self.views
        draws, (mirrored, negative) = draws.flatten(0, 1), twins[:, identities].flatten(0, 1).float().T

        blur, gamma, noise, grain, occlusion, side, reach, shade, known = draws[:, 6:15].T
        distance = torch.where(occlusion < limits.occlusion, 0.3 + 0.5 * reach, math.inf)
        edge = torch.cos(math.tau * side), torch.sin(math.tau * side), distance
        light = limits.blur * blur**2, torch.exp2(limits.gamma * (2 * gamma - 1)), limits.noise * noise**2, shade
        choices = negative, grain * NOISE_PATCHES, known < 0.5
        affine = self._affine(draws[:, :6], mirrored).flatten(1)
        return torch.column_stack([affine, *edge, *light, *choices]).view(STEPS_AT_ONCE, stop - start, 16)

    def _affine(self, draws: Tensor, mirrored: Tensor) -> Tensor:
        """(N, 2, 3) maps: a mirroring, a stretch along any axis, a zoom, a rotation and a shift."""
        limits, (rotation, zoom, stretch, axis, x, y) = self.limits, (2 * draws - 1).T
        scales = torch.exp2(limits.zoom * zoom[:, None] + limits.stretch / 2 * torch.stack([stretch, -stretch], 1))
        linear = _rotation(limits.rotation * rotation - math.pi * axis) * scales[:, None] @ _rotation(math.pi * axis)
        of_x, of_y = linear.unbind(2)
        return torch.stack([of_x, of_y * (1 - 2 * mirrored[:, None]), limits.shift * torch.stack([x, y], 1)], 2)

    def _blurred(self, pixels: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None:
            return blurred(pixels, *self._blur)
        # Invalid pixels must not bleed into valid ones.
        of_valid = blurred(pixels * mask, *self._blur) / blurred(mask, *self._blur).clamp(min=1e-6)
        return torch.lerp(pixels, of_valid, mask)


AUGMENTATIONS = {
    "log-polar": Augmentation(log_polar=True, rotation=math.pi),
    "log-polar-sharp": Augmentation(
        log_polar=True, rotation=math.pi, zoom=0.3, stretch=0.9, blur=0.4, gamma=1.0, noise=0.35
    ),
    "log-polar-mild": Augmentation(log_polar=True, rotation=math.pi, twins=True, stretch=0.4, blur=0.5, noise=0.25),
    "log-polar-faint": Augmentation(
        log_polar=True,
        rotation=math.pi,
        zoom=0.05,
        stretch=0.1,
        shift=0.005,
        blur=0.2,
        gamma=0.3,
        noise=0.1,
        occlusion=0,
    ),
    "cartesian": Augmentation(log_polar=False, rotation=math.radians(15), shift=0.05),
}


def check_augmentation(name: str, what: str) -> None:
    if name != "none" and name not in AUGMENTATIONS:
        raise PatchmillError(f"{what} cannot be {name!r}; choose from none, {', '.join(AUGMENTATIONS)}")


def _uniform(keys: list[int], rows: int, columns: int, device: torch.device) -> Tensor:
    """(keys, rows, columns) in [0, 1): the top 24 of `chance.bits`, on the device. No row depends on later ones."""

    def signed(number: int) -> int:
        return (number + 2**63) % 2**64 - 2**63

    def shifted(x: Tensor, bits: int) -> Tensor:  # torch has no unsigned shift
        return (x >> bits) & ((1 << 64 - bits) - 1)

    x = torch.arange(1, rows * columns + 1, device=device) * signed(chance.INCREMENT)
    x = x + upload(torch.tensor([[signed(key)] for key in keys]), device)
    for bits, factor in chance.ROUNDS:
        x = (x ^ shifted(x, bits)) * signed(factor)
    return torch.div(shifted(x, 40), 2**24).view(len(keys), rows, columns)


def _rotation(angle: Tensor) -> Tensor:
    return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)


def _in_unit_range(pixels: Tensor, mask: Tensor | None, negative: Tensor, dtype: torch.dtype) -> Tensor:
    """From 0 to 1 over the valid pixels, or from 1 to 0. A flat patch stays flat, despite any rounding."""
    valid = pixels
    if mask is not None:
        surest = pixels.flatten(2).gather(2, mask.flatten(2).argmax(2, keepdim=True))
        valid = torch.where(mask > 0.01, pixels, surest[..., None])
    low, high = valid.amin((2, 3), keepdim=True), valid.amax((2, 3), keepdim=True)
    span = high - low
    gain = torch.where(span > 1e-5 * high.abs(), (1 - 2 * negative) / span, 0)
    moved = torch.sub(pixels, torch.lerp(low, high, negative), out=torch.empty_like(pixels, dtype=dtype))
    return moved.mul_(gain.to(dtype))


def _deviation(pixels: Tensor) -> Tensor:
    """Of each patch, whose values are from 0 to 1. A CPU would take `std` one value at a time."""
    if not pixels.is_cpu:
        return pixels.std((2, 3), correction=0, keepdim=True)
    flat = pixels.flatten(1)
    square = torch.linalg.vector_norm(flat, dim=1, dtype=torch.float32).square() / flat.shape[1]
    variance: Tensor = square - flat.mean(1, dtype=torch.float32).square()
    return variance.clamp(min=0).sqrt().to(pixels.dtype)[:, None, None, None]


def _grains(plane: Plane) -> Tensor:
    """A sensor's noise as a patch sees it: coarse where its pixels crowd together, faint where they average many."""
    white = _uniform([chance.key("noise")], NOISE_PATCHES, math.prod(plane.shape), plane.device) - 0.5
    white = white.view(-1, 1, *plane.shape) / plane.pitch.to(plane.device)
    grains = blurred(white, *plane.blur_weights(GRAIN_SIGMA)).contiguous()
    return grains / grains.std(correction=0)

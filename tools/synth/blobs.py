"""Printed blob patterns, photographed in simulation and sampled into log-polar patches.

A pattern is a central blob among a few dozen neighbours. Blobs are Gaussians, which stay Gaussians under an affine
change of viewpoint and under blur, so a view is evaluated exactly, with no image in between.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

SIDE = 64
RADII = (0.6, 19.2)
"""The innermost and outermost columns, five octaves apart, in units of the central blob's size."""

BLOBS = 32
PATTERN = (BLOBS, 3)
"""A pattern is this many uniform numbers: each blob's distance, bearing and size."""


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """The worst that a view may meet."""

    viewing_angle: float = math.radians(55)
    octaves: float = 0.25
    """The error of the scale, either way."""
    shift: float = 0.3
    blur: float = 0.7
    noise: float = 0.05
    hidden: float = 0.0
    """The share of the neighbours that a view loses."""


EASY = Conditions()
HARD = Conditions(viewing_angle=math.radians(70), octaves=0.4, shift=0.5, blur=1.2, noise=0.12, hidden=0.15)


class Camera:
    def __init__(self, device: torch.device, conditions: Conditions = EASY) -> None:
        self.device, self.conditions = device, conditions
        angle = torch.arange(SIDE, device=device)[:, None] * (2 * math.pi / SIDE)
        radius = torch.logspace(math.log10(RADII[0]), math.log10(RADII[1]), SIDE, device=device)
        x, y = (radius * angle.cos()).flatten(), (radius * angle.sin()).flatten()
        self.points = torch.stack([x, y])
        self.monomials = torch.stack([x * x, x * y, y * y, x, y, torch.ones_like(x)])

    def photograph(self, patterns: Tensor, seed: int) -> Tensor:
        """One random view of each pattern: (N, angle, log-radius), with values near 0 to 1."""
        generator, count, worst = torch.Generator(self.device).manual_seed(seed), len(patterns), self.conditions

        def between(low: float, high: float, each: int = 1) -> Tensor:
            return low + (high - low) * torch.rand(count, each, generator=generator, device=self.device)

        distance, bearing, size = patterns.to(self.device, copy=True).unbind(2)
        distance, bearing, size = 2.5 + 19 * distance**0.75, 2 * math.pi * bearing, 0.45 + 0.75 * size
        distance[:, 0], size[:, 0] = 0, 0.7

        # The pattern is rotated, then distorted by an affine squeeze, and its scale and centre are misjudged.
        bearing, squeezed = bearing + between(0, 2 * math.pi), between(0, math.pi)
        scale, squeeze = 2 ** between(-worst.octaves, worst.octaves), between(0, worst.viewing_angle).cos().sqrt()
        u = distance * bearing.cos() * scale * squeeze + between(-worst.shift, worst.shift)
        v = distance * bearing.sin() * scale / squeeze + between(-worst.shift, worst.shift)
        # Samples lie further apart outwards, and a real pipeline smooths to match.
        blur = between(0.05, worst.blur) ** 2 + (u * u + v * v) * (math.pi / SIDE) ** 2
        across, along = (size * scale * squeeze) ** 2 + blur, (size * scale / squeeze) ** 2 + blur
        strength = (size * scale) ** 2 / (across * along).sqrt()
        if worst.hidden:
            strength[:, 1:] *= torch.where(between(0, 1, BLOBS - 1) < worst.hidden, 1e-9, 1)

        c, s, p, q = squeezed.cos(), squeezed.sin(), -0.5 / across, -0.5 / along
        quadratic = [p * c * c + q * s * s, 2 * c * s * (p - q), p * s * s + q * c * c]
        linear = [2 * (q * v * s - p * u * c), -2 * (p * u * s + q * v * c)]
        exponents = torch.stack([*quadratic, *linear, p * u * u + q * v * v + strength.log()], 2) @ self.monomials
        paper = torch.exp(-3 * exponents.clamp_(min=-30).exp_().sum(1))

        ink = between(0.05, 0.45)
        shading = torch.exp(between(-0.03, 0.03, 2) @ self.points)
        light = between(0.35, 0.9) * (shading * (ink + (1 - ink) * paper)) ** (2 ** between(-0.5, 0.5))
        noise = between(0.005, worst.noise) * torch.randn(light.shape, generator=generator, device=self.device)
        return (light + noise).view(count, SIDE, SIDE)

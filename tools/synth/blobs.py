"""Printed blob patterns, photographed in simulation and sampled into log-polar patches.

A pattern is a central blob among a few dozen neighbours. Blobs are Gaussians, which stay Gaussians under an affine
change of viewpoint and under blur, so a view is evaluated exactly, with no image in between.
"""

import math

import torch
from torch import Tensor

SIDE = 64
RADII = (0.6, 19.2)
"""The innermost and outermost columns, five octaves apart, in units of the central blob's size."""

BLOBS = 32
PATTERN = (BLOBS, 3)
"""A pattern is this many uniform numbers: each blob's distance, bearing and size."""

MOST_TILT = math.radians(55)


class Camera:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        angle = torch.arange(SIDE, device=device)[:, None] * (2 * math.pi / SIDE)
        radius = torch.logspace(math.log10(RADII[0]), math.log10(RADII[1]), SIDE, device=device)
        x, y = (radius * angle.cos()).flatten(), (radius * angle.sin()).flatten()
        self.points = torch.stack([x, y])
        self.monomials = torch.stack([x * x, x * y, y * y, x, y, torch.ones_like(x)])

    def photograph(self, patterns: Tensor, seed: int) -> Tensor:
        """One random view of each pattern: (N, angle, log-radius), with values near 0 to 1."""
        generator, count = torch.Generator(self.device).manual_seed(seed), len(patterns)

        def between(low: float, high: float, each: int = 1) -> Tensor:
            return low + (high - low) * torch.rand(count, each, generator=generator, device=self.device)

        distance, bearing, size = patterns.to(self.device, copy=True).unbind(2)
        distance, bearing, size = 2.5 + 19 * distance**0.75, 2 * math.pi * bearing, 0.45 + 0.75 * size
        distance[:, 0], size[:, 0] = 0, 0.7

        # The viewpoint turns the pattern, squeezes it along a second direction, and misjudges its scale and centre.
        bearing, squeezed = bearing + between(0, 2 * math.pi), between(0, math.pi)
        scale, squeeze = 2 ** between(-0.25, 0.25), between(0, MOST_TILT).cos().sqrt()
        u = distance * bearing.cos() * scale * squeeze + between(-0.3, 0.3)
        v = distance * bearing.sin() * scale / squeeze + between(-0.3, 0.3)
        # Samples lie further apart outwards, and a real pipeline smooths to match.
        blur = between(0.05, 0.7) ** 2 + (u * u + v * v) * (math.pi / SIDE) ** 2
        across, along = (size * scale * squeeze) ** 2 + blur, (size * scale / squeeze) ** 2 + blur
        strength = (size * scale) ** 2 / (across * along).sqrt()

        c, s, p, q = squeezed.cos(), squeezed.sin(), -0.5 / across, -0.5 / along
        quadratic = [p * c * c + q * s * s, 2 * c * s * (p - q), p * s * s + q * c * c]
        linear = [2 * (q * v * s - p * u * c), -2 * (p * u * s + q * v * c)]
        exponents = torch.stack([*quadratic, *linear, p * u * u + q * v * v + strength.log()], 2) @ self.monomials
        paper = torch.exp(-3 * exponents.clamp_(min=-30).exp_().sum(1))

        ink = between(0.05, 0.45)
        shading = torch.exp(between(-0.03, 0.03, 2) @ self.points)
        light = between(0.35, 0.9) * (shading * (ink + (1 - ink) * paper)) ** (2 ** between(-0.5, 0.5))
        noise = between(0.005, 0.05) * torch.randn(light.shape, generator=generator, device=self.device)
        return (light + noise).view(count, SIDE, SIDE)

"""Another view of a photo, as a second camera in other light might have taken it."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.photos.keypoints import Gray

ROTATION = math.radians(10)
"""It is slight, so that an upright head can learn from these views too. For other heads, training rotates patches."""
ZOOM = -0.3, 0.6
"""The range of the magnification, in octaves."""
DISTORTION = 0.9
"""The largest affine distortion: the octaves between the magnifications of the two axes."""
PERSPECTIVE = 0.25
"""The largest change of depth from the centre to the edge."""
SHIFT = 0.15
"""How far the centre may move, in half sides."""
BLUR = 1.5
"""The largest deviation, in pixels. Most views get much less. Noise is left to training: here it would make corners."""
GAMMA, SHADE = 0.6, 0.35
"""In octaves: the largest change of gamma, and the standard deviation of the light across the view."""


def another_view(image: Gray, rng: np.random.Generator) -> tuple[Gray, NDArray[np.float64]]:
    """The view, and the homography from it back to `image`. Beyond the image's border, it shows a reflection."""
    size, half = image.shape[::-1], max(image.shape) / 2
    angle, axis = rng.uniform(-ROTATION, ROTATION), rng.uniform(0, math.pi)
    scales = 2 ** (rng.uniform(*ZOOM) + rng.uniform(0, DISTORTION) * np.array([0.5, -0.5]))
    centred = np.eye(3)
    centred[:2, :2] = _rotation(angle - axis) / scales @ _rotation(axis)
    centred[:2, 2], centred[2, :2] = rng.uniform(-SHIFT, SHIFT, 2), rng.uniform(-PERSPECTIVE, PERSPECTIVE, 2)
    to_pixels = np.array([[half, 0, size[0] / 2], [0, half, size[1] / 2], [0, 0, 1]])
    back = to_pixels @ centred @ np.linalg.inv(to_pixels)

    against_aliasing = 0.25 * max(0, scales.min() ** -2 - 1)
    blur = math.sqrt(0.01 + against_aliasing + (BLUR * rng.random() ** 2) ** 2)
    tones = (255 * np.linspace(0, 1, 256) ** 2 ** rng.uniform(-GAMMA, GAMMA)).astype(np.float32)
    source = cv2.GaussianBlur(cv2.LUT(image, tones), (0, 0), blur)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    view = cv2.warpPerspective(source, back, size, flags=flags, borderMode=cv2.BORDER_REFLECT)
    light = 2 ** (SHADE * rng.standard_normal(rng.integers(2, 9, 2), np.float32))
    view = view * cv2.resize(light, size, interpolation=cv2.INTER_CUBIC)
    return np.rint(view.clip(0, 255, out=view), out=view).astype(np.uint8), back


def _rotation(angle: float) -> NDArray[np.float64]:
    return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])

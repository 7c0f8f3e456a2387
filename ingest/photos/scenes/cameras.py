"""What a COLMAP camera of any model sees: a pinhole, a fisheye or a whole sphere."""

from copy import copy

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.photos.colmap_library import pycolmap
from patchmill.ingest.photos.keypoints import Points
from patchmill.ingest.photos.scenes.colmap_files import Floats, Image

FIRST_PIXEL = 0.5
"""Where COLMAP has the centre that we have at 0."""
CORRECT_PIXELS = 1.5
REPROJECTION_PIXELS, REPROJECTION_SHARE = 8.0, 0.005
"""How far from its 3-D point an observation may lie: the larger of so many pixels and this share of the longer side."""


def points_of(image: Image) -> Points:
    x, y = (image.pixels - FIRST_PIXEL).T
    return np.asarray(x + 1j * y)


def is_scaled_from(size: tuple[int, int], camera: pycolmap.Camera) -> bool:
    """Whether a photo of this width and height has the camera's proportions, but for rounding."""
    (width, height), sides = size, (camera.width, camera.height)
    return bool(abs(width * sides[1] - height * sides[0]) <= max(width + height, sum(sides)))


def rescaled(image: Image, size: tuple[int, int]) -> Image:
    """For a copy of its photo that has this width and height."""
    camera = copy(image.camera)
    if (factors := np.divide(size, (camera.width, camera.height))).tolist() != [1, 1]:
        camera.rescale(*size)
    return image._replace(camera=camera, pixels=image.pixels * factors)


def reprojects(image: Image) -> NDArray[np.bool_]:
    """Whether each observation lies where the camera sees its 3-D point."""
    camera = image.camera
    with np.errstate(all="ignore"):
        projected = np.asarray(camera.img_from_cam(image.pose * image.places))
        errors = np.linalg.norm(projected - image.pixels, axis=1)
    return np.asarray(errors <= max(REPROJECTION_PIXELS, REPROJECTION_SHARE * max(camera.width, camera.height)))


def near_epipolar_curves(a: Image, b: Image, first: Points, second: Points) -> NDArray[np.bool_]:
    """Whether each point lies near the curve on which its photo shows the other's ray."""
    motion = b.pose * a.pose.inverse()
    baseline = motion.translation if motion.translation.any() else np.ones(3)  # any holds for a mere rotation
    essential = np.cross(baseline, motion.rotation.matrix().T).T

    def near(camera: pycolmap.Camera, points: Points, planes: Floats) -> NDArray[np.bool_]:
        gap, right, below = ((_rays(camera, points + step) * planes).sum(1) for step in (0, 1, 1j))
        return np.asarray(abs(gap) <= CORRECT_PIXELS * np.hypot(right - gap, below - gap))

    in_a, in_b = _rays(b.camera, second) @ essential, _rays(a.camera, first) @ essential.T
    return near(a.camera, first, in_a) & near(b.camera, second, in_b)


def _rays(camera: pycolmap.Camera, points: Points) -> Floats:
    pixels = np.stack([points.real, points.imag], 1) + FIRST_PIXEL
    if hasattr(camera, "cam_ray_from_img"):  # pycolmap 4.0 lacks it, and has no camera that looks backwards
        return np.asarray(camera.cam_ray_from_img(pixels), float)
    return np.column_stack([np.asarray(camera.cam_from_img(pixels), float), np.ones(len(points))])

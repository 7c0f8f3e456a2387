"""Logos, timestamps and whatever else was laid over two photos, and matches though it is no part of their scene.

An overlay is the same pixels in both photos, so its matches fit one shift to within a fraction of a pixel. So do those
of a copy, a crop or a photo from a tripod, but they fill what the two frames share, and an overlay's do not.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchmill.features.pairs import Size
from patchmill.ingest.base.errors import needing_the_extra
from patchmill.ingest.photos.detector import reduction
from patchmill.ingest.photos.keypoints import Points, inside

with needing_the_extra("photos"):
    import cv2

Mask = NDArray[np.bool_]

EXACT, CLOSE = 0.7, 3.0
"""In the pixels that a detector sees. Most of an overlay's close matches are exact, while a scene's spread out."""
FEWEST = 4
SCENE_SHARE, FRAME_SHARE = 0.5, 0.3
"""A scene's matches reach this much of the area that has keypoints, and this much of the whole shared frame."""
COPY_SHARE = 0.95
"""With this many of their keypoints matched, two photos are one picture, however little of the frame it fills."""
MARGIN_CELLS = 48


class Placement(NamedTuple):
    """A point of the first photo lies at `factor * point + shift` in the second."""

    factor: complex = 1
    shift: complex = 0


@dataclass(frozen=True)
class Frame:
    size: Size
    keypoints: Points
    matched: Points
    """This photo's end of each match."""

    def near(self, points: Points, marks: Points) -> Mask:
        """Whether each point lies in a cell that has a mark, or beside one."""
        step = max(self.size) / MARGIN_CELLS
        around = np.add.outer(np.arange(-1, 2), 1j * np.arange(-1, 2))
        return np.isin(_cells(points, step), np.add.outer(np.unique(_cells(marks, step)), around))


@dataclass(frozen=True)
class Overlays:
    first: Frame
    second: Frame

    def placement_of(self, matches: Mask) -> Placement | None:
        """That of a third or more of the matches, if an overlay could have it.

        An overlay may have any size, but is rotated only as EXIF does it, by right angles.
        """
        if matches.sum() < FEWEST:
            return None
        a, b = (frame.matched[matches].view(float).reshape(-1, 2) for frame in (self.first, self.second))
        matrix, fitting = cv2.estimateAffinePartial2D(a, b, ransacReprojThreshold=2 * EXACT * self._pixel)
        if matrix is None or fitting.mean() < 1 / 3:
            return None
        factor, shift = matrix[0, ::2] + 1j * matrix[1, ::2]
        is_square = abs(np.angle(factor**4, deg=True)) / 4 < 0.5
        return Placement(factor, shift) if is_square else None

    def covered(self, placement: Placement, known: Mask) -> Mask:
        """The matches on an overlay with this placement, if there is one. `known` are those on other overlays."""
        errors = abs(placement.factor * self.first.matched + placement.shift - self.second.matched) / self._pixel
        close = (errors < CLOSE) & ~known
        if (errors[close] < EXACT).sum() < max(FEWEST, close.sum() / 2) or self._is_scene(placement, close, known):
            return np.zeros_like(known)
        # Letters and digits repeat, so an overlay also has matches from one of its parts to another.
        first, second = (frame.near(frame.matched, frame.matched[close]) for frame in (self.first, self.second))
        return first & second & ~known

    def _is_scene(self, placement: Placement, close: Mask, known: Mask) -> bool:
        (factor, shift), first, second = placement, self.first, self.second
        if all(np.isin(frame.keypoints, frame.matched[close]).mean() > COPY_SHARE for frame in (first, second)):
            return True

        def shared(points: Points) -> Points:
            moved = factor * points + shift
            hidden = first.near(points, first.matched[known]) | second.near(moved, second.matched[known])
            return points[inside(points, first.size) & inside(moved, second.size) & ~hidden]

        (width, height), places = first.size, (np.arange(MARGIN_CELLS) + 0.5) / MARGIN_CELLS
        lattice = np.add.outer(width * places, 1j * height * places).ravel()
        area = width * height * max(1, len(shared(lattice))) / len(lattice)
        cells = np.clip(close.sum() / 2, 6**2, 24**2)  # few matches could not fill small cells
        keypoints = shared(np.concatenate([first.keypoints, (second.keypoints - shift) / factor]))
        step = np.sqrt(area / cells)
        reached, textured = (len(np.unique(_cells(points, step))) for points in (first.matched[close], keypoints))
        return bool(reached >= max(SCENE_SHARE * textured, FRAME_SHARE * cells))

    @property
    def _pixel(self) -> float:
        return reduction(self.second.size)


def _cells(points: Points, step: float) -> Points:
    return np.asarray(points.real // step + 1j * (points.imag // step))

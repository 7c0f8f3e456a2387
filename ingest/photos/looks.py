"""A photo's look: a mark that survives resizing and compression, by which its copies are known."""

import cv2
import numpy as np

from patchmill.ingest.photos.keypoints import Gray

SIDE = 48
FREQUENCIES = np.s_[4:20:2, 4:20]
LEVELS = 3.0
"""Detail is clipped to so many gray levels, so that a logo or a lens's rim does not outweigh a dull scene."""


def look_of(image: Gray) -> str | None:
    """None for a blank photo, which is like too many others."""
    step = max(1, min(image.shape) // (10 * SIDE))
    small = cv2.resize(
        image[step // 2 :: step, step // 2 :: step].astype(np.float32), (SIDE, SIDE), interpolation=cv2.INTER_AREA
    )
    detail = (small - cv2.GaussianBlur(small, (0, 0), 2)).clip(-LEVELS, LEVELS)
    if abs(detail).mean() < 0.1:
        return None
    return np.packbits(cv2.dct(detail)[FREQUENCIES] > 0).tobytes().hex()

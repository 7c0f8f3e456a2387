"""The models that have learnt nothing: the raw pixels, and RootSIFT."""

import numpy as np
from numpy.typing import NDArray

from patchmill.features.model import Array, Model, on_host
from patchmill.ingest.base.model_names import PIXELS, ROOT_SIFT

SIFT_WINDOW = 12
"""The side of SIFT's 4×4 cells, in σ."""


class RootSift(Model):
    """In a photo, it reads SIFT's own pyramid, and no patch is cut for it."""


def _standardised(patches: Array) -> Array:
    """The cosine of two results is the patches' normalised cross-correlation. Invalid pixels count as the mean."""
    pixels = patches[:, 0].reshape(len(patches), -1)
    mask = patches[:, 1].reshape(pixels.shape) if patches.shape[1] == 2 else pixels * 0 + 1
    weights = mask + 1e-12  # a patch may have no valid pixel
    weights = weights / weights.sum(1)[:, None]
    for _ in range(2):  # after one pass, a flat patch would keep the rounding of its mean
        pixels = pixels - (weights * pixels).sum(1)[:, None]
    variance = (weights * pixels**2).sum(1)[:, None]
    return mask * pixels / (variance + 1e-7) ** 0.5


def _root_sift(patches: Array) -> NDArray[np.float32]:
    """Of Cartesian patches, each of which fills SIFT's window. OpenCV takes only bytes."""
    from patchmill.ingest.photos.sift import root_descriptors  # here, since only this needs OpenCV

    pixels = on_host(patches)[:, 0]
    pixels = pixels - pixels.min((1, 2), keepdims=True)
    pixels = np.rint(255 * pixels / pixels.max((1, 2), keepdims=True).clip(min=1e-12)).astype(np.uint8)
    height, width = pixels.shape[1:]
    centre = np.array([[(width - 1) / 2, (height - 1) / 2, min(height, width) / SIFT_WINDOW, 0]], np.float32)
    return np.concatenate([root_descriptors(patch, centre) for patch in pixels])


BASELINES = {
    PIXELS: Model(name=PIXELS, function=_standardised, takes_masks=True, batch_pixels=2**20),
    ROOT_SIFT: RootSift(
        name=ROOT_SIFT, function=_root_sift, log_polar=False, detector="sift", length=128, device="cpu"
    ),
}

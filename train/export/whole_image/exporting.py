"""What `--whole-image` adds to an export: the models that it suits, its facts, and its check against `describe`."""

import cv2
import numpy as np
import onnx
import onnxruntime

from patchmill.features.describing import describe
from patchmill.features.onnx_model import KIND_KEY, WHOLE_IMAGE, extract, open_session
from patchmill.features.opening import open_model
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.photos.cutter import Geometry
from patchmill.ingest.photos.keypoints import Gray
from patchmill.train.export.facts import Facts
from patchmill.train.export.whole_image.extractor import LOWEST_SCORE, extractor
from patchmill.train.network.base import Network

OF_PATCHES = "axes", "axes_column_major", "julia", "height", "width", "channels", "mask", "intensities"

SHAPES, MOST = ((96, 160), (203, 131), (75, 2050), (1, 1)), 64
"""The trial photos: whole blocks, odd sides, one that is reduced, and one without corners. And their keypoints."""
FARTHEST, LEAST_SIMILARITY, LEAST_SHARE = 0.1, 0.998, 0.9
"""A keypoint agrees within so many pixels, and at such a cosine. Rounding can swap corners that score alike."""


class WholeImage:
    """Make this before any work. It refuses a network that the file's detector and cutter would not suit."""

    def __init__(self, net: Network, channels: int) -> None:
        self.net, self.model = net, open_model(net)
        remedy = "Train on a corpus that `patchmill cut` made with --detector corners, or export it for patches"
        if channels != 1:
            raise PatchmillError("a whole-image file takes a photo, which has no mask; leave out the channels")
        if self.model.detector == "sift":
            raise PatchmillError(f"the model learnt SIFT's keypoints, and a whole-image file finds corners. {remedy}")
        if self.model.detector is None or self.model.radii is None:
            raise PatchmillError(f"a whole-image file needs a model that records corners and radii. {remedy}")
        self.geometry = Geometry(net.size, self.model.radii)

    def around(self, network: onnx.ModelProto) -> onnx.ModelProto:
        return extractor(network, self.geometry, self.net.descriptor_length)

    def facts(self, of_network: Facts) -> Facts:
        facts = {
            KIND_KEY: WHOLE_IMAGE,
            "image": "float32 of shape (1, 3, height, width): red, green and blue from 0 to 1, at any size",
            "max_keypoints": "an int64 scalar",
            "min_score": f"a float32 scalar; {LOWEST_SCORE} or less keeps every corner",
            "keypoints": "(1, count, 2): x and y, from -1 to 1 between the centres of the outer pixels",
            "scores": f"(1, count): between {LOWEST_SCORE} and 1, highest first",
            "patches": str(self.geometry),
        }
        return facts | {name: value for name, value in of_network.items() if name not in OF_PATCHES}

    def check(self, file: bytes) -> None:
        session = open_session(file)
        for shape in SHAPES:
            photo = _trial_photo(shape)
            wanted, their_descriptors = describe(self.model, photo, max_keypoints=MOST)
            found, descriptors = extract(session, photo, MOST)
            near = np.linalg.norm(wanted[:, None, :2] - found, axis=2) < FARTHEST
            agreeing = (near & (their_descriptors @ descriptors.T > LEAST_SIMILARITY)).any(1).sum()
            if agreeing < LEAST_SHARE * max(len(wanted), len(found)):
                raise PatchmillError(
                    f"the export failed its check, so nothing was written: in a {shape[1]}×{shape[0]} photo, "
                    f"`describe` finds {len(wanted)} keypoints and ONNX Runtime {onnxruntime.__version__} finds "
                    f"{len(found)}, of which {agreeing} agree. Try another release of onnxruntime; if that fails "
                    "too, report it as Patchmill's fault"
                )


def _trial_photo(shape: tuple[int, int]) -> Gray:
    """Blots of all sizes."""
    rng, (height, width) = np.random.default_rng(0), shape
    grids = (rng.normal(size=(2 + height // side, 2 + width // side)) for side in (3, 6, 12, 24))
    blots = sum(cv2.resize(grid, (width, height), interpolation=cv2.INTER_CUBIC) for grid in grids)
    return np.asarray(128 + 127 * np.tanh(blots / 2), np.uint8)

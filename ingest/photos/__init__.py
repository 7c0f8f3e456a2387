"""Photos to keypoints and patches, for training and for describing alike."""

import zlib  # noqa: F401 (loaded after pycolmap, it would bind to that one's copy, and crash on writing a PNG)

from patchmill.ingest.base.errors import needing_the_extra

with needing_the_extra("photos"):
    import cv2  # noqa: F401
    import pycolmap

pycolmap.logging.minloglevel = 3  # its errors are raised as well

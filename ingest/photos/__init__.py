"""Photos to keypoints and patches, for training and for describing alike."""

from patchmill.ingest.base.errors import needing_the_extra

with needing_the_extra("photos"):
    import cv2  # noqa: F401

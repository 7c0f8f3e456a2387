"""The detectors by name, for code that must not load OpenCV."""

from patchmill.ingest.base.errors import PatchmillError

DETECTORS = "corners", "sift"


def detector_for(log_polar: bool, asked: str | None = None) -> str:
    """The one that was asked for, or the default for such patches."""
    if asked not in (None, *DETECTORS):
        raise PatchmillError(f"there is no detector {asked!r}; choose from {', '.join(DETECTORS)}")
    if asked == "corners" and not log_polar:
        raise PatchmillError("Cartesian patches need each keypoint's angle, and corners have none; use --detector sift")
    return asked or ("corners" if log_polar else "sift")

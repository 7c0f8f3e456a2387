"""The arguments that the commands on whole photos have in common."""

import argparse
from pathlib import Path
from typing import Any

from patchmill.features.pairs.neighbours import RATIO
from patchmill.ingest.base.arguments import radii
from patchmill.ingest.base.detectors import DETECTORS
from patchmill.ingest.base.entry import at_least
from patchmill.ingest.base.limits import DETECTED_SIDE, KEYPOINTS


def add_model_photos(parser: argparse._ActionsContainer) -> None:
    about = "the folder of a COLMAP model's photos (default: images/ beside the model, or up to three folders above)"
    parser.add_argument("--photos", type=Path, metavar="DIR", help=about)


def add_masks(parser: argparse._ActionsContainer) -> None:
    about = (
        "a folder of masks as COLMAP has them, a/b.jpg.png for the photo a/b.jpg, or one mask for all photos; no "
        "keypoint lies on black"
    )
    parser.add_argument("--masks", type=Path, metavar="FOLDER", help=about)


def add_describing_arguments(parser: argparse._ActionsContainer, keypoints: int = KEYPOINTS) -> None:
    add = parser.add_argument
    about = f"keep at most this many of a photo's strongest keypoints (default: {keypoints})"
    add("--max-keypoints", type=at_least(1), default=keypoints, metavar="N", help=about)
    about = f"detect keypoints in a copy whose longer side has at most this many pixels (default: {DETECTED_SIDE})"
    add("--max-side", type=at_least(16), default=DETECTED_SIDE, metavar="N", help=about)
    about = "the detector of keypoints (default: the one that the model records, or else sift)"
    add("--detector", choices=DETECTORS, help=about)
    about = (
        "the radii of the model's patches in a keypoint's sigmas, or 0,HALF_SIDE for Cartesian patches (default: those "
        "that the model records)"
    )
    add("--radii", type=radii, metavar="INNER,OUTER", help=about)


def describing_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("max_keypoints", "max_side", "detector", "radii")}


def add_ratio(parser: argparse.ArgumentParser) -> None:
    about = f"keep a match only if its distance is at most this share of the second nearest's (default: {RATIO})"
    parser.add_argument("--ratio", type=float, default=RATIO, metavar="X", help=about)

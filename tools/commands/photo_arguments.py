"""The arguments that the commands on whole photos have in common."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from patchmill.ingest.base.arguments import radii
from patchmill.ingest.base.entry import at_least
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import DETECTED_SIDE, KEYPOINTS
from patchmill.train.settings import from_values

if TYPE_CHECKING:
    from patchmill.features.describing import PhotoModel

RATIO = 0.9


def ratio(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError("must be above 0, and at most 1")
    return float(text)


def add_model_photos(parser: argparse._ActionsContainer) -> None:
    about = "where a COLMAP model's photos are (default: in images/ beside it, or above)"
    parser.add_argument("--photos", type=Path, metavar="DIR", help=about)


def add_describing_arguments(parser: argparse._ActionsContainer, keypoints: int = KEYPOINTS) -> None:
    add = parser.add_argument
    add("--max-keypoints", type=at_least(1), default=keypoints, metavar="N", help=f"of a photo (default: {keypoints})")
    about = f"detect in a copy that is no larger (default: {DETECTED_SIDE})"
    add("--max-side", type=at_least(16), default=DETECTED_SIDE, metavar="N", help=about)
    about = "of the patches that the model learnt from, in sigmas, if it records none; Cartesian ones start at 0"
    add("--radii", type=radii, metavar="INNER,OUTER", help=about)


def add_ratio(parser: argparse.ArgumentParser) -> None:
    about = f"the most that the nearest's distance may be of the second's (default: {RATIO})"
    parser.add_argument("--ratio", type=ratio, default=RATIO, metavar="X", help=about)


def check_output(out: Path, *inputs: Path | None) -> None:
    if out.is_dir() or not out.parent.is_dir():
        raise PatchmillError(f"{out} cannot be written; give a file in a folder that exists")
    if any(out.resolve() == path.resolve() for path in inputs if path):
        raise PatchmillError(f"{out} is given twice, and would be written over; choose another name")


def open_model(arguments: argparse.Namespace) -> "PhotoModel":
    from patchmill.features.describing import PhotoModel

    placement = from_values(vars(arguments))[1]
    return PhotoModel.open(arguments.run, arguments.radii, placement, arguments.checkpoint, arguments.network)

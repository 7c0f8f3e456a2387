"""Find keypoints in photos and describe them, into a file of features in hloc's layout."""

import argparse
from pathlib import Path

from patchmill.ingest.base.wording import counted
from patchmill.tools.commands.model_arguments import add_model_arguments, model_options
from patchmill.tools.commands.photo_arguments import add_describing_arguments, describing_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("photos", type=Path, metavar="PHOTOS", help="a folder of photos, with any subfolders, or one photo")
    add("--out", type=Path, required=True, metavar="FEATURES.h5", help="the file to write")
    about = "describe the keypoints of this file, which has hloc's layout (default: detect SIFT's keypoints)"
    add("--keypoints", type=Path, metavar="FILE.h5", help=about)
    add("--scale", type=float, metavar="SIGMA", help="the scale in pixels for --keypoints that have none")
    add_describing_arguments(parser)
    add("--skip-bad", action="store_true", help="leave out photos that cannot be read (default: stop at the first)")
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.features import describe_photos, open_model

    counts = describe_photos(
        open_model(arguments.model, **model_options(arguments)),
        arguments.photos,
        arguments.out,
        keypoints=arguments.keypoints,
        scale=arguments.scale,
        skip_bad=arguments.skip_bad,
        **describing_options(arguments),
    )
    print(f"{arguments.out}: {counted(sum(counts.values()), 'keypoint')} of {counted(len(counts), 'photo')}")

"""Find keypoints in photos and describe them, into a file of features in hloc's layout."""

import argparse
from pathlib import Path

from patchmill.ingest.base.entry import add_overwrite
from patchmill.ingest.base.wording import counted
from patchmill.tools.commands.model_arguments import add_model_arguments, model_options
from patchmill.tools.commands.photo_arguments import add_describing_arguments, add_masks, describing_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("photos", type=Path, nargs="+", metavar="PHOTOS", help="photos, or folders of them with any subfolders")
    add("--out", type=Path, required=True, metavar="FEATURES.h5", help="the file to write")
    add_masks(parser)
    about = "describe the keypoints of this file, which has hloc's layout (default: detect them)"
    add("--keypoints", type=Path, metavar="FILE.h5", help=about)
    about = "the scale in pixels for --keypoints that have none (default for a model of corners: that of its corners)"
    add("--scale", type=float, metavar="SIGMA", help=about)
    add_describing_arguments(parser)
    add("--skip-bad", action="store_true", help="leave out photos that cannot be read (default: they are an error)")
    add_overwrite(parser)
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.features import describe_photos, open_model
    from patchmill.ingest.photos.detector import use_threads

    model = open_model(arguments.model, **model_options(arguments))
    use_threads(model.threads)
    counts = describe_photos(
        model,
        arguments.photos,
        arguments.out,
        masks=arguments.masks,
        keypoints=arguments.keypoints,
        scale=arguments.scale,
        skip_bad=arguments.skip_bad,
        overwrite=arguments.overwrite,
        **describing_options(arguments),
    )
    print(f"{arguments.out}: {counted(sum(counts.values()), 'keypoint')} of {counted(len(counts), 'photo')}")

"""Draw the verified matches between two photos."""

import argparse
from pathlib import Path

from patchmill.ingest.base.entry import add_overwrite
from patchmill.tools.commands.model_arguments import add_model_arguments, model_options
from patchmill.tools.commands.photo_arguments import add_describing_arguments, add_ratio, describing_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("photos", type=Path, nargs=2, metavar="PHOTO", help="the two photos to match")
    parser.add_argument("--out", type=Path, required=True, metavar="PICTURE", help="the .png or .jpg to write")
    add_describing_arguments(parser)
    add_ratio(parser)
    add_overwrite(parser)
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.features import open_model
    from patchmill.features.drawing import draw
    from patchmill.ingest.photos.detector import use_threads

    model = open_model(arguments.model, **model_options(arguments))
    use_threads(model.threads)
    options = describing_options(arguments)
    verified, found = draw(model, arguments.photos, arguments.out, arguments.ratio, arguments.overwrite, **options)
    print(f"{arguments.out}: {verified:,} of {found:,} matches fit the two photos' geometry")

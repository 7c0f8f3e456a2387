"""Draw the verified matches between two photos."""

import argparse
from pathlib import Path

from patchmill.tools.commands.model_arguments import add_model_arguments
from patchmill.tools.commands.photo_arguments import add_describing_arguments, add_ratio, check_output, open_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, onnx=True)
    parser.add_argument("photos", type=Path, nargs=2, metavar="PHOTO")
    parser.add_argument("--out", type=Path, required=True, metavar="PICTURE", help="a .png or a .jpg")
    add_describing_arguments(parser)
    add_ratio(parser)
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.features.colmap import unknown_camera, verify
    from patchmill.features.drawing import check_picture, draw_matches, save_picture
    from patchmill.features.neighbours import mutual_neighbours
    from patchmill.ingest.photos.reading import Photo

    check_output(arguments.out, *arguments.photos)
    check_picture(arguments.out)
    model, (a, b) = open_model(arguments), map(Photo.read, arguments.photos)
    first, second = (model.detect(photo, arguments.max_keypoints, arguments.max_side) for photo in (a, b))
    matches = mutual_neighbours(model.describe(a, first), model.describe(b, second), arguments.ratio)
    _, kept = verify((unknown_camera(a.size), unknown_camera(b.size)), first[:, :2], second[:, :2], matches)
    save_picture(arguments.out, draw_matches((a, b), (first[kept.pairs[:, 0]], second[kept.pairs[:, 1]])))
    print(f"{arguments.out}: {len(kept.pairs):,} of {len(matches.pairs):,} matches fit the two photos' geometry")

"""Find keypoints in photos and describe them, into a file of features in hloc's layout."""

import argparse
import math
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.names import some_of
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.base.wording import counted
from patchmill.tools.commands.model_arguments import add_model_arguments
from patchmill.tools.commands.photo_arguments import add_describing_arguments, check_output, open_model

if TYPE_CHECKING:
    from patchmill.features.hloc import FeatureFile
    from patchmill.ingest.photos.keypoints import Keypoints
    from patchmill.ingest.photos.reading import Photo


def sigma(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, onnx=True)
    add = parser.add_argument
    add("photos", type=Path, metavar="PHOTOS", help="a folder, or one photo")
    add("--out", type=Path, required=True, metavar="FEATURES.h5")
    add("--keypoints", type=Path, metavar="FILE.h5", help="describe these, in hloc's layout, in place of SIFT's")
    add("--scale", type=sigma, metavar="SIGMA", help="in pixels, for given keypoints that have none")
    add_describing_arguments(parser)
    add("--skip-bad", action="store_true", help="leave out photos that cannot be read")
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.features.hloc import FeatureFile, write_features, writing
    from patchmill.ingest.photos.reading import BadPhotoError, Photo, check_photo, photos_in

    model, files, counts = open_model(arguments), photos_in(arguments.photos), {}
    check_output(arguments.out, arguments.keypoints, arguments.run, *files.values())

    def prepare(name: str) -> "tuple[Photo, Keypoints] | BadPhotoError":
        try:
            photo = Photo.read(files[name])
            if given is None:
                return photo, model.detect(photo, arguments.max_keypoints, arguments.max_side)
            return photo, _given_keypoints(given, name, files[name], photo, arguments.scale)
        except BadPhotoError as error:
            return error

    try:
        for file in () if arguments.skip_bad else files.values():
            check_photo(file)
    except BadPhotoError as error:
        error.unless_skipping(False)
    with ExitStack() as stack:
        given = stack.enter_context(closing(FeatureFile(arguments.keypoints))) if arguments.keypoints else None
        out = stack.enter_context(writing(arguments.out, "descriptors"))
        progress = stack.enter_context(Progress("describing", len(files), "photos"))
        for name, found in zip(files, stack.enter_context(closing(ordered_map(prepare, files, 1))), strict=True):
            if isinstance(found, BadPhotoError):
                found.unless_skipping(arguments.skip_bad)
                log.warning(f"skipped {found}")
            else:
                photo, keypoints = found
                write_features(out, name, photo.size, keypoints, model.describe(photo, keypoints, files[name]))
                counts[name] = len(keypoints)
            progress.advance()
        if not counts:
            raise PatchmillError(f"every photo in {arguments.photos} was skipped")
    if blank := [name for name, count in counts.items() if not count]:
        log.warning(f"there are no keypoints in {some_of(blank)}")
    print(f"{arguments.out}: {counted(sum(counts.values()), 'keypoint')} of {counted(len(counts), 'photo')}")


def _given_keypoints(given: "FeatureFile", name: str, file: Path, photo: "Photo", scale: float | None) -> "Keypoints":
    from patchmill.ingest.photos.reading import BadPhotoError

    if (own := given.find(name)) is None:
        raise BadPhotoError(file, f"{given.path} has no keypoints for {name}, only for {some_of(given.names, 3)}")
    if given.has(own, "image_size") and given.size(own) != photo.size:
        raise PatchmillError(
            f"{given.path}: the keypoints of {name} are for a width and height of {given.size(own)}, but the photo is "
            f"stored as {photo.size}; they must be at its full size, before any EXIF rotation"
        )
    keypoints = given.keypoints(own, scale)
    return keypoints if given.has(own, "oris") else photo.unturned(keypoints)

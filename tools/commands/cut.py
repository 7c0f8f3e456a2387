"""Turn photos, sequences with homographies and COLMAP models into a corpus. If it is cut off, it carries on."""

import argparse
from pathlib import Path

from patchmill.ingest.base.entry import at_least
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.threads import default_workers
from patchmill.ingest.build.arguments import boards, patch_size, radii
from patchmill.ingest.build.request import CHOICES, Request
from patchmill.ingest.command import add_corpus_arguments, split_choice, summary
from patchmill.ingest.corpus.manifest import Manifest
from patchmill.ingest.remote.url import folder_to_change
from patchmill.tools.commands.photo_arguments import add_model_photos

SHAPE, IDENTITIES = (64, 64), 100
RADII = {"log-polar": (0.5, 16.0), "cartesian": (0.0, 6.0)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="a folder with any mix of them, or one photo")
    add_corpus_arguments(parser)
    add("--geometry", choices=CHOICES["geometry"], help="(default: log-polar, unless --radii start at 0)")
    usual = "; ".join(f"{name}, {inner:g},{outer:g}" for name, (inner, outer) in RADII.items())
    add("--radii", type=radii, metavar="INNER,OUTER", help=f"in a keypoint's sigmas (default: {usual})")
    add("--size", type=patch_size, metavar="N|HxW", help=f"of a patch (default: {SHAPE[0]})")
    about = f"the most for each photo (default: {IDENTITIES})"
    add("--identities", type=at_least(1), default=IDENTITIES, metavar="N", help=about)
    add("--seed", type=at_least(0), default=0, metavar="N", help="decides the warps and the choice of keypoints")
    add_model_photos(parser)
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.ingest.photos.corpus import cut_corpus
    from patchmill.ingest.photos.cutter import Geometry
    from patchmill.ingest.photos.staging import Cutting

    out = folder_to_change(arguments.out, "cut into a folder, and upload that")
    geometry = Geometry(*_shape_and_radii(arguments, out))
    if arguments.geometry not in (None, "log-polar" if geometry.log_polar else "cartesian"):
        raise PatchmillError(
            f"--geometry {arguments.geometry} does not fit these radii: Cartesian ones start at 0, and no others"
        )
    plain = "compress", "shard_size", "skip_bad", "append", "overwrite"
    request = Request(
        split=split_choice(arguments.split or [], arguments.sources),
        radii=geometry.radii,
        val_boards=boards(arguments.val_boards),
        test_boards=boards(arguments.test_boards),
        **{name: getattr(arguments, name) for name in plain},
    )
    cutting = Cutting(geometry=geometry, identities=arguments.identities, seed=arguments.seed)
    sources, workers = list(map(Path, arguments.sources)), arguments.workers or default_workers()
    print(summary(cut_corpus(sources, out, cutting, request, arguments.photos, workers)))


def _shape_and_radii(arguments: argparse.Namespace, out: Path) -> tuple[tuple[int, int], tuple[float, float]]:
    """An append cuts as the corpus was cut."""
    Request(size=arguments.size, radii=arguments.radii)
    if not arguments.append:
        return arguments.size or SHAPE, arguments.radii or RADII[arguments.geometry or "log-polar"]
    stored = Manifest.of_corpus(out).encoding
    for flag, asked, held in ("--size", arguments.size, stored.shape), ("--radii", arguments.radii, stored.radii):
        if asked and held and asked != held:
            raise PatchmillError(f"{flag} {asked} differs from the corpus's {held}; an append cannot change it")
    if arguments.geometry not in (None, held_kind := "log-polar" if stored.log_polar else "cartesian"):
        raise PatchmillError(f"the corpus's patches are {held_kind}; an append cannot change --geometry")
    if not (known := stored.radii or arguments.radii):
        raise PatchmillError(f"{out} does not record its patches' radii; give them, like --radii 0.5,16")
    return stored.shape, known

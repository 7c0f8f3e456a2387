"""Match the photos of a file of features, into hloc's matches and, if asked, a COLMAP database."""

import argparse
from pathlib import Path

from threadpoolctl import threadpool_limits

from patchmill.ingest.base.entry import add_overwrite, at_least
from patchmill.ingest.base.wording import counted
from patchmill.tools.commands.photo_arguments import add_ratio


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("features", type=Path, metavar="FEATURES.h5", help="a file from `patchmill describe`, or from hloc")
    add("--out", type=Path, required=True, metavar="MATCHES.h5", help="the file to write")
    about = "`all`, or a list with two photos' names on each line (default: all of up to 50 photos, else chosen pairs)"
    add("--pairs", metavar="all|FILE", help=about)
    about = "the features of a map: match each photo with the map's photos only, for localisation"
    add("--against", type=Path, metavar="MAP.h5", help=about)
    add_ratio(parser)
    about = "keep only the matches that fit the two photos' geometry, and none if fewer than 15 do (default: yes)"
    add("--verify", action=argparse.BooleanOptionalAction, default=True, help=about)
    add("--pairs-out", type=Path, metavar="PAIRS.txt", help="also write the pairs that have matches, as hloc's list")
    add("--colmap", type=Path, metavar="DATABASE.db", help="also write a database for COLMAP's mapper")
    add("--photos", type=Path, metavar="DIR", help="the folder that was described; --colmap needs it for the cameras")
    modes = "auto", "single", "per-folder", "per-image"
    about = "which photos share a camera in the database (default: auto, which judges by EXIF)"
    add("--cameras", choices=modes, default="auto", help=about)
    add_overwrite(parser)
    add("--workers", type=at_least(1), metavar="N", help="the number of threads (default: the cores, up to 8)")
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.features import match_photos

    flags = "pairs", "against", "ratio", "verify", "pairs_out", "colmap", "photos", "cameras", "overwrite", "workers"
    with threadpool_limits(1, "blas"):  # its threads would only spin beside the workers
        counts = match_photos(arguments.features, arguments.out, **{name: getattr(arguments, name) for name in flags})
    what = "verified match" if arguments.verify else "match"
    matches, tried = counted(counts.matches, what, f"{what}es"), counted(counts.pairs_tried, "pair")
    print(f"{arguments.out}: {matches} in {counts.pairs_matched:,} of {tried}")
    if counts.groups:
        print(_groups(counts.groups))
    if arguments.pairs_out:
        print(f"{arguments.pairs_out}: {counted(counts.pairs_matched, 'pair')}")
    if arguments.colmap:
        print(f"{arguments.colmap}: ready for COLMAP's mapper")


def _groups(sizes: list[int]) -> str:
    if len(sizes) == 1:
        return f"the verified pairs join all {sizes[0]:,} photos in 1 group"
    largest = ", ".join(map(str, sizes[:5])) + (", …" if sizes[5:] else "")
    return f"the verified pairs leave {len(sizes):,} groups of photos, of the sizes {largest}"

"""Match the photos of a file of features, into hloc's matches and, if asked, a COLMAP database."""

import argparse
from pathlib import Path

from patchmill.ingest.base.entry import add_overwrite, at_least
from patchmill.ingest.base.wording import counted
from patchmill.tools.commands.photo_arguments import add_ratio


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("features", type=Path, metavar="FEATURES.h5", help="a file from `patchmill describe`, or from hloc")
    add("--out", type=Path, required=True, metavar="MATCHES.h5", help="the file to write")
    add("--pairs", type=Path, metavar="FILE", help="a list with two photos' names on each line (default: all pairs)")
    add_ratio(parser)
    about = "keep only the matches that fit the two photos' geometry, and none if fewer than 15 do (default: yes)"
    add("--verify", action=argparse.BooleanOptionalAction, default=True, help=about)
    add("--colmap", type=Path, metavar="DATABASE.db", help="also write a database for COLMAP's mapper")
    add("--photos", type=Path, metavar="DIR", help="the folder that was described; --colmap needs it for the cameras")
    modes = "auto", "single", "per-folder", "per-image"
    about = "which photos share a camera in the database (default: auto, which judges by EXIF)"
    add("--cameras", choices=modes, default="auto", help=about)
    add_overwrite(parser)
    add("--workers", type=at_least(1), metavar="N", help="the number of threads (default: the cores, up to 4)")
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.features import match_photos

    flags = "pairs", "ratio", "verify", "colmap", "photos", "cameras", "overwrite", "workers"
    counts = match_photos(arguments.features, arguments.out, **{name: getattr(arguments, name) for name in flags})
    what = "verified match" if arguments.verify else "match"
    matches, tried = counted(counts.matches, what, f"{what}es"), counted(counts.pairs_tried, "pair")
    print(f"{arguments.out}: {matches} in {counts.pairs_matched:,} of {tried}")
    if arguments.colmap:
        print(f"{arguments.colmap}: ready for COLMAP's mapper")

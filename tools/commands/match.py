"""Match the photos of a file of features, into hloc's matches and, if asked, a COLMAP database."""

import argparse
from contextlib import ExitStack, closing
from itertools import combinations
from math import comb
from pathlib import Path
from typing import Any

from patchmill.ingest.base.entry import at_least
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.names import some_of
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.threads import default_workers, ordered_map
from patchmill.ingest.base.wording import counted
from patchmill.tools.commands.photo_arguments import add_ratio, check_output

SQLITE = b"SQLite format 3\0"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("features", type=Path, metavar="FEATURES.h5", help="from `patchmill describe`, or from hloc")
    add("--out", type=Path, required=True, metavar="MATCHES.h5")
    add("--pairs", type=Path, metavar="FILE", help="two photos a line (default: all pairs)")
    add_ratio(parser)
    about = "keep only the matches that fit the two photos' geometry in MATCHES.h5 (default: yes)"
    add("--verify", action=argparse.BooleanOptionalAction, default=True, help=about)
    add("--colmap", type=Path, metavar="DATABASE.db", help="also write a database for COLMAP's mapper")
    add("--photos", type=Path, metavar="DIR", help="the folder that was described, for the database's cameras")
    modes = "auto", "single", "per-folder", "per-image"
    add("--cameras", choices=modes, default="auto", help="which photos share a camera (default: auto, by EXIF)")
    add("--overwrite", action="store_true", help="replace an existing database")
    add("--workers", type=at_least(1), metavar="N", help="threads (default: the cores, up to 4)")
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.features.colmap import new_database, unknown_camera, verify
    from patchmill.features.hloc import FeatureFile, read_pairs, write_matches, writing
    from patchmill.features.neighbours import mutual_neighbours

    _check(arguments)

    def match(pair: tuple[str, str]) -> Any:
        first, second = map(features.features, pair)
        if first.descriptors.shape[1] != second.descriptors.shape[1]:
            raise PatchmillError(f"{features.path}: the descriptors of {' and '.join(pair)} differ in length")
        matches = mutual_neighbours(first.descriptors, second.descriptors, arguments.ratio)
        geometry, kept = None, matches
        if arguments.verify or database:
            a, b = (database.cameras[name] if database else unknown_camera(features.size(name)) for name in pair)
            geometry, kept = verify((a, b), first.points, second.points, matches)
        return pair, len(first.points), matches, geometry, kept if arguments.verify else matches

    with ExitStack() as stack:
        features = stack.enter_context(closing(FeatureFile(arguments.features)))
        listed = read_pairs(arguments.pairs, features) if arguments.pairs else None
        if not (total := comb(len(features.names), 2) if listed is None else len(listed)):
            raise PatchmillError(f"{arguments.pairs or arguments.features} has no two photos to match")
        out, database = stack.enter_context(writing(arguments.out, "matches0")), None
        if arguments.colmap:
            database = stack.enter_context(
                new_database(arguments.colmap, features, arguments.photos, arguments.cameras)
            )
        progress = stack.enter_context(Progress("matching", total, "pairs"))
        results = ordered_map(match, listed or combinations(features.names, 2), arguments.workers or default_workers())
        count = linked = 0
        lonely = dict.fromkeys(features.names if listed is None else (name for pair in listed for name in pair))
        for pair, keypoints, matches, geometry, kept in stack.enter_context(closing(results)):
            write_matches(out, pair[0], pair[1], keypoints, kept)
            if database:
                database.add(pair[0], pair[1], matches, geometry)
            if len(kept.pairs):
                count, linked = count + len(kept.pairs), linked + 1
                for name in pair:
                    lonely.pop(name, None)
            progress.advance()
    if lonely:
        log.warning(f"nothing matches {some_of(list(lonely))}")
    what = "verified match" if arguments.verify else "match"
    print(f"{arguments.out}: {counted(count, what, what + 'es')} in {linked:,} of {counted(total, 'pair')}")
    if arguments.colmap:
        print(f"{arguments.colmap}: ready for COLMAP's mapper")


def _check(arguments: argparse.Namespace) -> None:
    check_output(arguments.out, arguments.features, arguments.pairs, arguments.colmap)
    if (arguments.colmap is None) != (arguments.photos is None):
        raise PatchmillError("--colmap and --photos go together: the database's cameras come from the photos")
    if arguments.colmap:
        check_output(arguments.colmap, arguments.features, arguments.pairs)
        if arguments.colmap.exists() and not _is_database(arguments.colmap):
            raise PatchmillError(f"{arguments.colmap} is no database, and would be lost; choose another name")
        if arguments.colmap.exists() and not arguments.overwrite:
            raise PatchmillError(f"{arguments.colmap} exists; replace it with --overwrite, or choose another name")


def _is_database(path: Path) -> bool:
    """An empty file is one to SQLite."""
    with path.open("rb") as file:
        return file.read(len(SQLITE)) in (SQLITE, b"")

"""A file of features to a file of matches and, if asked, a COLMAP database."""

import os
from contextlib import closing, nullcontext
from itertools import combinations
from math import comb
from pathlib import Path
from typing import Any, NamedTuple

from patchmill.features.colmap import new_database, unknown_camera, verify_matches
from patchmill.features.hloc import FeatureFile, read_pairs, write_matches, writing
from patchmill.features.neighbours import RATIO, Matches, match
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.text import some_of
from patchmill.ingest.base.threads import default_workers, ordered_map

Location = str | os.PathLike[str]


class MatchCounts(NamedTuple):
    matches: int
    pairs_matched: int
    pairs_tried: int


def match_photos(
    features: Location,
    out: Location,
    *,
    pairs: Location | None = None,
    ratio: float = RATIO,
    verify: bool = True,
    colmap: Location | None = None,
    photos: Location | None = None,
    cameras: str = "auto",
    overwrite: bool = False,
    workers: int | None = None,
) -> MatchCounts:
    """`patchmill match`, with its flags as keywords: write the matches of a file of features in hloc's layout."""
    if (colmap is None) != (photos is None):
        raise PatchmillError("--colmap and --photos go together: the database's cameras come from the photos")

    def match_pair(names: tuple[str, str]) -> tuple[tuple[str, str], int, Matches, Matches, Any]:
        first, second = map(file.points, names)
        found = match(file.descriptors(names[0], len(first)), file.descriptors(names[1], len(second)), ratio=ratio)
        geometry, verified = None, found
        if verify or database:
            a, b = (database.cameras[name] if database else unknown_camera(file.size(name)) for name in names)
            geometry, verified = verify_matches((a, b), first, second, found)
        return names, len(first), found, verified if verify else found, geometry

    matches, pairs_matched, tried, matched = 0, 0, set[str](), set[str]()
    with closing(FeatureFile(Path(features))) as file:
        listed = read_pairs(Path(pairs), file) if pairs else None
        total = comb(len(file.names), 2) if listed is None else len(listed)
        if not total:
            raise PatchmillError(f"{pairs or features} has no two photos to match")
        results = ordered_map(match_pair, listed or combinations(file.names, 2), workers or default_workers())
        opening = new_database(Path(colmap), file, Path(photos), cameras, overwrite) if colmap and photos else None
        with (
            writing(Path(out), "matches0", file.path, Path(colmap) if colmap else None) as out_file,
            opening or nullcontext() as database,
            Progress("matching", total, "pairs") as progress,
            closing(results),
        ):
            for names, first_keypoints, found, kept, geometry in results:
                write_matches(out_file, names, first_keypoints, kept)
                if database:
                    database.add(names, found, geometry)
                tried.update(names)
                if len(kept.pairs):
                    matches += len(kept.pairs)
                    pairs_matched += 1
                    matched.update(names)
                progress.advance()
    if unmatched := tried - matched:
        log.warning(f"nothing matches {some_of([name for name in file.names if name in unmatched])}")
    return MatchCounts(matches, pairs_matched, total)

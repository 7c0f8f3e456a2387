"""A file of features to a file of matches and, if asked, a COLMAP database."""

import os
from contextlib import ExitStack, closing
from itertools import combinations
from math import comb
from pathlib import Path
from typing import Any, NamedTuple

from patchmill.features.colmap import check_database, new_database, unknown_camera, verify_matches
from patchmill.features.hloc import FeatureFile, read_pairs, write_matches, writing
from patchmill.features.neighbours import RATIO, Matches, match
from patchmill.features.outputs import check_output
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.names import some_of
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.threads import default_workers, ordered_map

Location = str | os.PathLike[str]


class MatchCounts(NamedTuple):
    matches: int
    pairs_matched: int
    pairs_tried: int


class _MatchedPair(NamedTuple):
    names: tuple[str, str]
    first_keypoints: int
    found: Matches
    kept: Matches
    geometry: Any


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
    inputs = [Path(path) for path in (features, pairs) if path]
    check_output(Path(out), *inputs, Path(colmap) if colmap else None)
    if (colmap is None) != (photos is None):
        raise PatchmillError("--colmap and --photos go together: the database's cameras come from the photos")
    if colmap:
        check_output(Path(colmap), *inputs)
        check_database(Path(colmap), overwrite)

    def match_pair(names: tuple[str, str]) -> _MatchedPair:
        first, second = map(file.features, names)
        if first.descriptors.shape[1] != second.descriptors.shape[1]:
            raise PatchmillError(f"{features}: the descriptors of {' and '.join(names)} differ in length")
        found = match(first.descriptors, second.descriptors, ratio=ratio)
        geometry, verified = None, found
        if verify or database:
            a, b = (database.cameras[name] if database else unknown_camera(file.size(name)) for name in names)
            geometry, verified = verify_matches((a, b), first.points, second.points, found)
        return _MatchedPair(names, len(first.points), found, verified if verify else found, geometry)

    with ExitStack() as stack:
        file = stack.enter_context(closing(FeatureFile(Path(features))))
        listed = read_pairs(Path(pairs), file) if pairs else None
        total = comb(len(file.names), 2) if listed is None else len(listed)
        if not total:
            raise PatchmillError(f"{pairs or features} has no two photos to match")
        out_file, database = stack.enter_context(writing(Path(out), "matches0")), None
        if colmap and photos:
            database = stack.enter_context(new_database(Path(colmap), file, Path(photos), cameras))
        progress = stack.enter_context(Progress("matching", total, "pairs"))
        results = ordered_map(match_pair, listed or combinations(file.names, 2), workers or default_workers())
        matches, pairs_matched, tried, matched = 0, 0, set[str](), set[str]()
        for pair in stack.enter_context(closing(results)):
            write_matches(out_file, pair.names, pair.first_keypoints, pair.kept)
            if database:
                database.add(pair.names, pair.found, pair.geometry)
            tried.update(pair.names)
            if len(pair.kept.pairs):
                matches += len(pair.kept.pairs)
                pairs_matched += 1
                matched.update(pair.names)
            progress.advance()
    if unmatched := tried - matched:
        log.warning(f"nothing matches {some_of([name for name in file.names if name in unmatched])}")
    return MatchCounts(matches, pairs_matched, total)

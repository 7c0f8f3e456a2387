"""A file of features to a file of matches and, if asked, a COLMAP database and a list of pairs."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from patchmill.features.files.colmap import database_output, read_images, write_database
from patchmill.features.files.hloc import FeatureFile
from patchmill.features.files.interrupts import interruptible
from patchmill.features.files.keeping import Work, keeping
from patchmill.features.files.pair_lists import list_output, list_text
from patchmill.features.files.storage import Record, source_mark
from patchmill.features.jobs.matcher import Matcher
from patchmill.features.jobs.replacing_matches import matches_loss, pairs_in
from patchmill.features.jobs.selection import Selection
from patchmill.features.pairs.neighbours import RATIO, check_ratio
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.outputs import Output
from patchmill.ingest.base.progress import log
from patchmill.ingest.base.text import some_of
from patchmill.ingest.base.threads import default_workers

Location = str | os.PathLike[str]

MOST_WORKERS = 8


class MatchCounts(NamedTuple):
    matches: int
    pairs_matched: int
    pairs_tried: int
    groups: list[int]
    """The sizes of the groups that verified pairs connect, largest first. Empty if unverified, or against a map."""


@interruptible()
def match_photos(
    features: Location,
    out: Location,
    *,
    pairs: Location | None = None,
    against: Location | None = None,
    ratio: float = RATIO,
    verify: bool = True,
    pairs_out: Location | None = None,
    colmap: Location | None = None,
    photos: Location | None = None,
    cameras: str = "auto",
    overwrite: bool = False,
    workers: int | None = None,
) -> MatchCounts:
    """`patchmill match`, with its flags as keywords: write the matches of a file of features in hloc's layout.

    `pairs` is "all" or a list's path. Only what an earlier call with this `out` has not done is done.
    """
    check_ratio(ratio)
    if (colmap is None) != (photos is None):
        raise PatchmillError("--colmap and --photos go together: the database's cameras come from the photos")
    if colmap and against:
        raise PatchmillError(
            "--colmap cannot go with --against, as a database holds one set of photos. Localise with hloc, or add "
            "the queries to the map's folder, and describe and match that again"
        )

    def record(path: Location, **settings: object) -> Record:
        sources = {"source": features, "against": against}
        marks = {name: source_mark(Path(source), Path(path)) for name, source in sources.items() if source}
        return {**marks, "settings": {"ratio": float(ratio), **settings}}

    with ExitStack() as stack:
        first = stack.enter_context(closing(FeatureFile(Path(features))))
        second = stack.enter_context(closing(FeatureFile(Path(against)))) if against else first
        first.check_same_model(second)
        matcher = Matcher(first, second, float(ratio), bool(verify), workers or default_workers(MOST_WORKERS))
        selection = Selection(matcher, pairs)

        taken = [Path(path) for path in (features, against, pairs if selection.listed else None) if path]
        taken += [Path(photos, name) for name in first.names] if photos else []
        ours = record(out, verify=bool(verify))
        output = Output(Path(out), matches_loss(ours, matcher, selection.may_have), overwrite, taken)
        writers: dict[Path, Callable[[Work], None]] = {output.path: lambda work: work.write(ours, matcher.keys)}
        if colmap and photos:
            its = record(colmap, cameras=cameras)
            database = database_output(Path(colmap), its, first, selection.has, overwrite, [*taken, *writers])
            images = read_images(Path(photos), first, cameras)
            matcher.cameras = images.cameras
            writers[database.path] = lambda work: write_database(database, its, first, images, matcher.geometries(work))
        if pairs_out:
            listing = list_output(Path(pairs_out), first, second, selection.has, overwrite, [*taken, *writers])
            writers[listing.path] = lambda _: listing.write_bytes(list_text(matcher.matched()))

        with keeping(output, "match", 1) as work:
            selection.match(work, [] if overwrite else pairs_in(output.path, first, second))
            failures = _write_each(writers, work)
            if output.path in failures:  # raised here, it leaves the work kept
                raise failures[output.path]
    for failure in failures.values():
        raise failure
    return _counts(matcher, selection)


def _write_each(writers: dict[Path, Callable[[Work], None]], work: Work) -> dict[Path, Exception]:
    """One file's failure must not cost the others."""
    failures: dict[Path, Exception] = {}
    for path, write in writers.items():
        try:
            write(work)
        except (OSError, PatchmillError) as error:
            failures[path] = error
    if failures and (written := [str(path) for path in writers if path not in failures]):
        log.info(f"wrote only {' and '.join(written)}")
    return failures


def _counts(matcher: Matcher, selection: Selection) -> MatchCounts:
    """It warns of the photos, or of the queries, that were tried in vain."""
    names, matched = matcher.first.names, matcher.matched()
    ours = slice(1 if selection.is_against else 2)  # a map's photo may have a query's name
    tried = {name for pair in matcher.counts for name in pair[ours]}
    found = {name for pair in matched for name in pair[ours]}
    if unmatched := [name for name in names if name in tried and name not in found]:
        log.warning(f"nothing matches {some_of(unmatched)}")
    groups = Counter(group for name, group in zip(names, selection.graph.groups(), strict=True) if name in tried)
    sizes = sorted(groups.values(), reverse=True) if matcher.verify and not selection.is_against else []
    return MatchCounts(sum(matcher.counts.values()), len(matched), len(matcher.counts), sizes)

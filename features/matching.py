"""A file of features to a file of matches and, if asked, a COLMAP database and a list of pairs."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

from patchmill.features.colmap import database_output, read_images, write_database
from patchmill.features.hloc import FeatureFile, Pair
from patchmill.features.keeping import keeping
from patchmill.features.matcher import Matcher
from patchmill.features.neighbours import RATIO, check_ratio
from patchmill.features.pair_lists import list_output, list_text, read_pairs
from patchmill.features.pairing import Graph, rounds, rounds_against
from patchmill.features.replacing_matches import matches_loss, pairs_in
from patchmill.features.storage import Record, source_mark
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
        choice = _Choice(matcher, pairs)

        taken = [Path(path) for path in (features, against, pairs if choice.listed else None) if path]
        taken += [Path(photos, name) for name in first.names] if photos else []
        ours = record(out, verify=bool(verify))
        output = Output(Path(out), matches_loss(ours, matcher, choice.may_have), overwrite, taken)
        writers: dict[Path, Callable[[], None]] = {output.path: lambda: work.write(ours, matcher.keys)}
        if colmap and photos:
            its = record(colmap, cameras=cameras)
            database = database_output(Path(colmap), its, first, choice.has, overwrite, [*taken, *writers])
            images = read_images(Path(photos), first, cameras)
            matcher.cameras = images.cameras
            writers[database.path] = lambda: write_database(database, its, first, images, matcher.geometries(work))
        if pairs_out:
            listing = list_output(Path(pairs_out), first, second, choice.has, overwrite, [*taken, *writers])
            writers[listing.path] = lambda: listing.write_bytes(list_text(matcher.matched()))

        with keeping(output, "match", 1) as work:
            for some in choice.rounds([] if overwrite else pairs_in(output.path, first, second)):
                matcher.match(some, work)
            failures = _write_each(writers)
            if output.path in failures:  # which keeps the work
                raise failures[output.path]
    for failure in failures.values():
        raise failure
    return _counts(matcher, choice)


class _Choice:
    """Which pairs a run has: those of a list, all, or those that are chosen as it goes."""

    def __init__(self, matcher: Matcher, pairs: Location | None) -> None:
        self.matcher, first, second = matcher, matcher.first, matcher.second
        self.is_against, self.is_all = first is not second, pairs == "all" and not Path("all").is_file()
        self.listed = read_pairs(Path(pairs), first, second) if pairs and not self.is_all else None
        if self.listed == [] or (len(first.names) < 2 and not self.is_against):
            raise PatchmillError(f"{first.path if self.listed is None else pairs} has no two photos to match")
        self.graph, self._is_made = Graph(first.names), False
        self._listed = set(self.listed or ())

    def may_have(self, pair: Pair) -> bool:
        return self.listed is None or any(way in self._listed for way in self._ways(pair))

    def has(self, pair: Pair) -> bool:
        """Until the choice is made, whether it may."""
        return any(way in self.matcher.counts for way in self._ways(pair)) if self._is_made else self.may_have(pair)

    def rounds(self, earlier: list[Pair]) -> Iterator[list[Pair]]:
        """The `earlier` run's pairs come last, so that the others are those of a fresh run."""
        for pairs in self._fresh_rounds():
            yield from self._round(pairs)
        self._is_made = True
        yield from self._round([pair for pair in earlier if not self.has(pair)])
        if not self.matcher.counts:
            raise PatchmillError(f"{self.matcher.second.path} has no other photo to match")

    def _fresh_rounds(self) -> Iterator[list[Pair]]:
        matcher, names, mapped = self.matcher, self.matcher.first.names, self.matcher.second.names
        if self.listed:
            yield self.listed
        elif self.is_all:
            yield list(product(names, mapped) if self.is_against else combinations(names, 2))
        elif self.is_against:
            readers = matcher.reader(matcher.first), matcher.reader(matcher.second)
            yield from rounds_against(names, mapped, *readers, lambda: {query for query, _ in matcher.matched()})
        else:
            yield from rounds(self.graph, matcher.reader(matcher.first), matcher.verify)

    def _round(self, pairs: list[Pair]) -> Iterator[list[Pair]]:
        pairs = [pair for pair in pairs if not self.matcher.is_one_photo(pair)]
        yield pairs
        if not self.is_against:
            for pair in pairs:
                self.graph.add(pair, self.matcher.counts[pair])

    def _ways(self, pair: Pair) -> list[Pair]:
        """A query and a map's photo may have one name, so there the order matters."""
        return [pair] if self.is_against else [pair, (pair[1], pair[0])]


def _write_each(writers: dict[Path, Callable[[], None]]) -> dict[Path, Exception]:
    """One file's failure must not cost the others."""
    failures: dict[Path, Exception] = {}
    for path, write in writers.items():
        try:
            write()
        except (OSError, PatchmillError) as error:
            failures[path] = error
    if failures and (written := [str(path) for path in writers if path not in failures]):
        log.info(f"wrote only {' and '.join(written)}")
    return failures


def _counts(matcher: Matcher, choice: _Choice) -> MatchCounts:
    """It warns of the photos, or of the queries, that were tried in vain."""
    ends, names, matched = 1 if choice.is_against else 2, matcher.first.names, matcher.matched()
    tried, found = ({name for pair in pairs for name in pair[:ends]} for pairs in (matcher.counts, matched))
    if unmatched := [name for name in names if name in tried and name not in found]:
        log.warning(f"nothing matches {some_of(unmatched)}")
    groups = Counter(group for name, group in zip(names, choice.graph.groups(), strict=True) if name in tried)
    sizes = sorted(groups.values(), reverse=True) if matcher.verify and not choice.is_against else []
    return MatchCounts(sum(matcher.counts.values()), len(matched), len(matcher.counts), sizes)

"""A file of features to a file of matches and, if asked, a COLMAP database."""

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, closing
from itertools import combinations
from math import comb
from pathlib import Path
from typing import Any, NamedTuple

from patchmill.features.colmap import database_output, read_images, writing_database
from patchmill.features.hloc import FeatureFile, Pair, read_pairs, write_matches
from patchmill.features.neighbours import RATIO, Matches, match
from patchmill.features.replacing_matches import matches_loss
from patchmill.features.storage import Record, source_mark, writing
from patchmill.features.verifying import new_camera, verify_matches
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.outputs import Output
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

    def all_pairs() -> Iterable[Pair]:
        return listed or combinations(file.names, 2)

    def neighbours(names: Pair) -> Matches:
        return match(*(file.descriptors(name, len(file.points(name))) for name in names), ratio=ratio)

    def match_pair(names: Pair) -> tuple[Pair, int, Matches, Matches, Any]:
        (first, second), found = map(file.points, names), neighbours(names)
        geometry, verified = None, found
        if verify or images:
            a, b = (images.cameras[name] if images else new_camera(n, file.size(name)) for n, name in enumerate(names))
            geometry, verified = verify_matches((a, b), first, second, found)
        return names, len(first), found, verified if verify else found, geometry

    matches, pairs_matched, tried, matched = 0, 0, set[str](), set[str]()
    with closing(FeatureFile(Path(features))) as file, ExitStack() as stack:
        listed = read_pairs(Path(pairs), file) if pairs else None
        total = comb(len(file.names), 2) if listed is None else len(listed)
        if not total:
            raise PatchmillError(f"{pairs or features} has no two photos to match")
        inputs = [Path(path) for path in (features, pairs) if path]
        inputs += [Path(photos, name) for name in file.names] if photos else []
        settings: Record = {"ratio": float(ratio), "verify": bool(verify)}
        record = {"source": source_mark(file.path, Path(out)), "settings": settings}
        output = Output(Path(out), matches_loss(record, all_pairs, neighbours), overwrite, inputs)
        images, writers = None, [_Writer(output, writing(output, record))]
        if colmap and photos:
            settings = {"ratio": float(ratio), "cameras": cameras}
            record = {"source": source_mark(file.path, Path(colmap)), "settings": settings}
            database = database_output(Path(colmap), record, file, all_pairs(), overwrite, [*inputs, output.path])
            images = read_images(Path(photos), file, cameras)
            writers.append(_Writer(database, writing_database(database, record, file, images)))

        for writer in writers:
            stack.enter_context(writer)
        progress = stack.enter_context(Progress("matching", total, "pairs"))
        results = stack.enter_context(closing(ordered_map(match_pair, all_pairs(), workers or default_workers())))
        for names, first_keypoints, found, kept, geometry in results:
            writers[0].write(write_matches, names, first_keypoints, kept)
            if images:
                writers[1].write(names, found, geometry)
            if all(writer.error for writer in writers):
                break
            tried.update(names)
            if len(kept.pairs):
                matches += len(kept.pairs)
                pairs_matched += 1
                matched.update(names)
            progress.advance()
    _raise_any_failure(writers)
    if unmatched := tried - matched:
        log.warning(f"nothing matches {some_of([name for name in file.names if name in unmatched])}")
    return MatchCounts(matches, pairs_matched, total)


class _Writer:
    """One of the two files. Once the work has begun, its failure is kept for the end, so that the other is finished."""

    def __init__(self, output: Output, writing: AbstractContextManager[Callable[..., None]]) -> None:
        self.path, self._writing, self._open = output.path, writing, ExitStack()
        self.error: Exception | None = None

    def __enter__(self) -> None:
        self._write = self._open.enter_context(self._writing)

    def write(self, *what: Any) -> None:
        try:
            if not self.error:
                with self._open:  # closes the file only if this fails
                    self._write(*what)
                    self._open = self._open.pop_all()
        except (OSError, PatchmillError) as error:
            self.error = error

    def __exit__(self, *raised: Any) -> None:
        try:
            self._open.__exit__(*raised)
        except (OSError, PatchmillError) as error:
            self.error = error


def _raise_any_failure(writers: list[_Writer]) -> None:
    for error in filter(None, (writer.error for writer in writers)):
        for written in (writer.path for writer in writers if not writer.error):
            log.info(f"only {written} was written")
        raise error

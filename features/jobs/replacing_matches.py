"""What would be lost if a new match file took the place of an old one."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np

from patchmill.features.files.hloc import FeatureFile
from patchmill.features.files.match_file import MatchFile
from patchmill.features.files.storage import Record
from patchmill.features.jobs.matcher import Matcher
from patchmill.features.jobs.replacing import narrower, once
from patchmill.features.pairs import Pair
from patchmill.features.pairs.neighbours import Matches
from patchmill.ingest.base.outputs import FOREIGN, Loss
from patchmill.ingest.base.text import some_of


def matches_loss(record: Record, matcher: Matcher, is_wanted: Callable[[Pair], bool]) -> Loss:
    """Matches mean nothing without their feature file, so those of an earlier file of the same name are no loss."""

    def loss(path: Path) -> str | None:
        with closing(MatchFile(path, matcher.first, matcher.second)) as old:
            if old.holds_more:
                return FOREIGN
            if any(old.file[group]["matches0"].dtype != np.int32 for group in old.groups):
                return "holds another matcher's matches"
            pairs = {group: old.pair(group) for group in old.groups}
            if others := [group for group, pair in pairs.items() if not (pair and is_wanted(pair))]:
                return f"holds the matches of other pairs: {some_of(others)}"
            has_our_sources = all(old.record.get(name) == record.get(name) for name in ("source", "against"))
            if (lack := narrower(old.record, record)) or has_our_sources:
                return lack
            for group, pair in pairs.items():  # the first that has matches speaks for all
                theirs = old.matches(group)
                if pair and len(theirs.pairs):
                    is_same = _are_among(theirs, matcher.neighbours(pair))
                    return None if is_same else "holds the matches of other features or another matcher"
        return None

    return once(loss)


def pairs_in(path: Path, first: FeatureFile, second: FeatureFile) -> list[Pair]:
    """Those of a file that `matches_loss` has passed, if there is one. The new file keeps them."""
    if not (path.exists() and path.stat().st_size):
        return []
    with closing(MatchFile(path, first, second)) as old:
        return list(filter(None, map(old.pair, old.groups)))


def _are_among(some: Matches, others: Matches) -> bool:
    shared = np.isin(others.pairs[:, 0], some.pairs[:, 0])
    is_same = np.array_equal(others.pairs[shared], some.pairs)
    return is_same and np.allclose(others.similarities[shared], some.similarities, atol=2e-4)

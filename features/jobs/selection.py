"""The pairs of a run of `match`: those of a list, all of them, or those that are chosen as it goes."""

import os
from collections.abc import Iterable
from itertools import combinations, product
from pathlib import Path

from patchmill.features.files.keeping import Work
from patchmill.features.files.pair_lists import read_pairs
from patchmill.features.jobs.matcher import Matcher
from patchmill.features.pairs import Pair
from patchmill.features.pairs.pairing import Graph, rounds, rounds_against
from patchmill.ingest.base.errors import PatchmillError


class Selection:
    def __init__(self, matcher: Matcher, pairs: str | os.PathLike[str] | None) -> None:
        self.matcher, first, second = matcher, matcher.first, matcher.second
        self.is_against = first is not second
        self.is_all = pairs == "all" and not Path("all").is_file()
        self.listed = read_pairs(Path(pairs), first, second) if pairs and not self.is_all else None
        if self.listed == [] or (len(first.names) < 2 and not self.is_against):
            raise PatchmillError(f"{first.path if self.listed is None else pairs} has no two photos to match")
        self.graph = Graph(first.names)
        self._listed, self._is_settled = set(self.listed or ()), False

    def may_have(self, pair: Pair) -> bool:
        return self.listed is None or any(way in self._listed for way in self._ways(pair))

    def has(self, pair: Pair) -> bool:
        """Before the pairs are chosen, whether it may."""
        if not self._is_settled:
            return self.may_have(pair)
        return any(way in self.matcher.counts for way in self._ways(pair))

    def match(self, work: Work, earlier: list[Pair]) -> None:
        """An `earlier` run's pairs come last, so that the others are those of a fresh run."""
        for pairs in self._rounds():
            self._match(pairs, work)
        self._is_settled = True
        self._match([pair for pair in earlier if not self.has(pair)], work)
        if not self.matcher.counts:
            raise PatchmillError(f"{self.matcher.second.path} has no other photo to match")

    def _rounds(self) -> Iterable[list[Pair]]:
        matcher, names, mapped = self.matcher, self.matcher.first.names, self.matcher.second.names
        read, read_map = map(matcher.reader, (matcher.first, matcher.second))
        if self.listed:
            return [self.listed]
        if self.is_all:
            return [list(product(names, mapped) if self.is_against else combinations(names, 2))]
        if self.is_against:
            return rounds_against(names, mapped, read, read_map, lambda: {query for query, _ in matcher.matched()})
        return rounds(self.graph, read, matcher.verify)

    def _match(self, pairs: list[Pair], work: Work) -> None:
        self.matcher.match([pair for pair in pairs if not self.matcher.is_one_photo(pair)], work)
        if not self.is_against:
            for pair in pairs:
                self.graph.add(pair, self.matcher.counts[pair])

    def _ways(self, pair: Pair) -> list[Pair]:
        """A query and a map's photo may have one name, so there the order matters."""
        return [pair] if self.is_against else [pair, (pair[1], pair[0])]

"""Which pairs of photos to try. Each round of pairs is chosen by what the rounds before it have verified."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations, islice, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.features.pairs import Pair
from patchmill.features.pairs.retrieval import Read, Summaries, Vocabulary, similarities
from patchmill.ingest.base.progress import log
from patchmill.ingest.base.text import natural_order

Numbers = tuple[int, int]
"""A pair, by its photos' places in the order of names."""

FEW = 50
"""Up to this many photos, all pairs are tried."""
BUDGET = 15
"""The pairs for each photo. A pair has two, so the average photo is in twice as many."""
NEAREST, FOLLOWING = 7, 2
JOINING_BUDGET, JOINING_TRIES, NEAREST_GROUPS, PATIENCE = 3, 32, 3, 2
GROWING_ROUNDS = 3
QUERY_NEAREST, QUERY_MOST = 20, 30


class Graph:
    """The pairs that were tried, each with its number of verified matches."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self.tried = names, 0
        self.links: list[dict[int, int]] = [{} for _ in names]
        self._numbers = {name: number for number, name in enumerate(names)}

    def add(self, pair: Pair, matches: int) -> None:
        a, b = (self._numbers[name] for name in pair)
        self.links[a][b] = self.links[b][a] = matches
        self.tried += 1

    def untried(self, pairs: Iterable[Numbers], most: int) -> list[Pair]:
        """The first `most` that are new, in the order in which all pairs would come."""
        new = dict.fromkeys((min(a, b), max(a, b)) for a, b in pairs if b not in self.links[a])
        return [(self.names[a], self.names[b]) for a, b in sorted(islice(new, max(0, most)))]

    def groups(self) -> NDArray[np.intp]:
        """For each photo, the first of those that verified pairs connect it with."""
        groups = [-1] * len(self.names)
        for first in range(len(groups)):
            reached = [first]
            while reached:
                if groups[photo := reached.pop()] < 0:
                    groups[photo] = first
                    reached += [other for other, matches in self.links[photo].items() if matches]
        return np.array(groups, np.intp)


def choose_pairs(descriptors: Mapping[str, NDArray[Any]]) -> list[Pair]:
    """The pairs that are worth trying, from each photo's descriptors alone."""
    graph = Graph(sorted(descriptors, key=natural_order))
    return [pair for pairs in rounds(graph, descriptors.__getitem__, verified=False) for pair in pairs]


def rounds(graph: Graph, read: Read, verified: bool = True) -> Iterator[list[Pair]]:
    """Add each round's pairs to `graph` before asking for the next. Unless they are `verified`, there is one round."""
    count = len(graph.names)
    if count <= FEW:
        yield list(combinations(graph.names, 2))
        return
    summaries, budget = Vocabulary(graph.names, read).summarise(graph.names, read), BUDGET * count
    nearest = _nearest_in_other_groups(graph, summaries, NEAREST if verified else BUDGET - FOLLOWING)
    following = [(a, a + step) for step in range(1, FOLLOWING + 1) for a in range(count - step)]
    yield graph.untried([*following, *(pair for _, pair in nearest)], budget)
    if not verified:
        return

    limit, fruitless = graph.tried + JOINING_BUDGET * count, 0
    if (groups := len(set(graph.groups()))) > 1:
        log.info(f"the verified pairs leave {groups:,} groups of photos; trying pairs between them")
    while groups > 1 and fruitless < PATIENCE and graph.tried < limit:
        yield graph.untried(_between_groups(graph, summaries), min(count // 2, limit - graph.tried))
        before, groups = groups, len(set(graph.groups()))
        fruitless = fruitless + 1 if groups == before else 0

    for rounds_left in range(GROWING_ROUNDS, 0, -1):
        most = (budget - graph.tried) // rounds_left
        # A pair may be offered by both of its photos.
        yield graph.untried((pair for *_, pair in heapq.nsmallest(2 * most, _through_a_third(graph))), most)


def rounds_against(
    queries: Sequence[str], mapped: Sequence[str], read: Read, read_map: Read, matched: Callable[[], set[str]]
) -> Iterator[list[Pair]]:
    """Each query's nearest in a map, and then more for those that are not `matched` by then."""
    if len(mapped) <= FEW:
        yield list(product(queries, mapped))
        return
    vocabulary = Vocabulary(mapped, read_map)
    rows = similarities(vocabulary.summarise(queries, read), vocabulary.summarise(mapped, read_map))
    nearest = {
        query: [mapped[number] for number in np.argsort(-row, kind="stable")[:QUERY_MOST]]
        for query, row in zip(queries, rows, strict=True)
    }
    yield [(query, name) for query in queries for name in nearest[query][:QUERY_NEAREST]]
    found = matched()
    yield [(query, name) for query in queries if query not in found for name in nearest[query][QUERY_NEAREST:]]


def _nearest_in_other_groups(graph: Graph, summaries: Summaries, count: int) -> Iterator[tuple[float, Numbers]]:
    """Each photo's nearest untried one in each of `count` other groups. At first, every photo is a group."""
    groups, is_blank = graph.groups(), np.logical_not(summaries.any(1))
    for a, row in enumerate(similarities(summaries, summaries)):
        row[is_blank | is_blank[a] | (groups == groups[a])] = -np.inf
        row[list(graph.links[a])] = -np.inf
        for _ in range(count):
            if row[b := int(row.argmax())] > -np.inf:
                yield float(row[b]), (a, b)
                row[groups == groups[b]] = -np.inf


def _between_groups(graph: Graph, summaries: Summaries) -> list[Numbers]:
    """Any two groups get a first try before any get a second, so that one burst of near copies cannot take them all."""
    groups, offers = graph.groups(), defaultdict(list)
    for similarity, (a, b) in _nearest_in_other_groups(graph, summaries, NEAREST_GROUPS):
        offers[frozenset((groups[a], groups[b]))].append((-similarity, (a, b)))
    ranked = [offer for some in offers.values() for offer in enumerate(heapq.nsmallest(JOINING_TRIES, some))]
    return [pair for _, (_, pair) in sorted(ranked)]


def _through_a_third(graph: Graph) -> Iterator[tuple[int, int, Numbers]]:
    """Untried pairs whose photos both match a third: the rank among its photo's pairs, the promise, and the pair."""
    for a, links in enumerate(graph.links):
        promise = Counter[int]()
        for third, matches in links.items():
            for b, onward in graph.links[third].items() if matches else ():
                if onward and b != a and b not in links:
                    promise[b] += matches * onward
        for rank, (b, value) in enumerate(promise.most_common()):
            yield rank, -value, (a, b)

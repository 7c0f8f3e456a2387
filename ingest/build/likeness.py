"""Whether views that are said to show one thing look more alike than strangers do.

An origin is where a view comes from: a photo, or a file of patches. Whatever joins the views of two origins may be
wrong. So some of those pairs are ranked among pairs of strangers, by a correlation that allows for any rotation.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]
Read = Callable[[Numbers], NDArray[Any]]
"""The patches of some rows, as (rows, height, width)."""

ANGLES, RINGS, LATTICE = 16, 8, 64
STRANGERS = 32

CHANCE, HARD, SPREAD = 0.5, 0.75, 0.285
"""The share of strangers that a pair beats: if it is false, and if it is as hard as `synth --hard`; and its deviation.

Pairs from real photos beat over 0.85.
"""
ODDS = 30
"""How much likelier false pairs must be than hard ones, for each origin that could be blamed."""
PLAIN = -0.8
"""The mean evidence of pairs that beat nine strangers in ten. Where an origin's own do, hard pairs are a surprise."""
SURE = 10
"""The evidence, in nats, that settles that pairs are true."""
ROUNDS = (16, 1), (64, 1), (256, 3)
"""The most pairs for an origin, and among how many origins before it. Ordinary data needs only the first round."""


def misfits(labels: Numbers, origins: Numbers, read: Read, log_polar: bool) -> list[int]:
    """The origins whose views are no more like their identities' other views than strangers are.

    Each row has a label, which is negative for none, and an origin, counted from 0. Origins that fit each other are
    joined, and judged together from then on, so that two sound groups cannot hide a false link between them.
    """
    group_of = np.arange(origins.max(initial=0) + 1)
    within = _evidence_within(labels, origins, read, log_polar)
    if within > 0:  # not even an origin's own views are alike, so correlation says nothing about these patches
        return []
    for most, reach in ROUNDS:
        pairs = _pairs_across(labels, group_of[origins], most, reach)
        if not len(pairs):
            return []
        against = _evidence_against(pairs, read, log_polar)
        links, link_of = np.unique(group_of[origins[pairs]], axis=0, return_inverse=True)
        for first, second in links[np.bincount(link_of, against) < -SURE]:
            ends = group_of[[first, second]]
            group_of[group_of == ends.max()] = ends.min()

    # One view may be hidden or blurred, so an identity is judged by its last views too.
    against = (against + _evidence_against(_last_views(labels, origins)[pairs], read, log_polar)) / 2
    odds = min(ODDS, len(group_of)) if within < PLAIN else ODDS
    ends = group_of[origins[pairs]]
    apart = ends[:, 0] != ends[:, 1]
    totals = np.bincount(ends[apart].ravel(), against[apart].repeat(2), len(group_of))
    blamed = totals > math.log(odds * len(group_of))
    largest = np.bincount(group_of).argmax()
    if np.flatnonzero(blamed).tolist() == [largest]:  # each of those that it met has too few pairs to tell
        blamed[ends[apart & (ends == largest).any(1)]] = True
    blamed[largest] = False
    return np.flatnonzero(blamed[group_of]).tolist()


def are_alike(labels: Numbers, origins: Numbers, read: Read, log_polar: bool) -> bool:
    """Whether the labels that origins share surely name the same things."""
    pairs = _pairs_across(labels, origins, *ROUNDS[-1])
    return bool(len(pairs) and _evidence_against(pairs, read, log_polar).sum() < -SURE)


def _evidence_within(labels: Numbers, origins: Numbers, read: Read, log_polar: bool) -> float:
    """The mean evidence against pairs of views from one origin, or 0 if there are none."""
    rows = _in_order(labels, origins)
    pairs = np.stack([rows[:-1], rows[1:]], 1)
    pairs = pairs[(np.diff(labels[rows]) == 0) & (np.diff(origins[rows]) == 0)]
    pairs = pairs[np.unique(labels[pairs[:, 0]], return_index=True)[1]]
    pairs = np.random.default_rng(0).permutation(pairs)[: ROUNDS[-1][0]]
    return float(_evidence_against(pairs, read, log_polar).mean()) if len(pairs) else 0


def _last_views(labels: Numbers, origins: Numbers) -> Numbers:
    """For each row, the last one of its label and origin."""
    keys = labels.astype(np.int64) * (origins.max() + 1) + origins
    _, from_the_end, kinds = np.unique(keys[::-1], return_index=True, return_inverse=True)
    return len(keys) - 1 - from_the_end[kinds[::-1]]


def _in_order(labels: Numbers, origins: Numbers) -> Numbers:
    rows = np.flatnonzero(labels >= 0)
    return rows[np.lexsort((origins[rows], labels[rows]))]


def _pairs_across(labels: Numbers, origins: Numbers, most: int, reach: int) -> Numbers:
    """For each origin, a sample of its identities: a row of an earlier origin, and one of its own."""
    if not origins.any():
        return np.empty((0, 2), int)
    rng, rows = np.random.default_rng(0), _in_order(labels, origins)
    rows = rows[(np.diff(labels[rows], prepend=-1) != 0) | (np.diff(origins[rows], prepend=-1) != 0)]
    before = _places_in_runs(labels[rows])
    later = rng.permutation(np.flatnonzero(before))
    later = later[np.argsort(origins[rows[later]], kind="stable")]
    later = later[_places_in_runs(origins[rows[later]]) < most]
    earlier = later - 1 - rng.integers(np.minimum(before[later], reach))
    return np.stack([rows[earlier], rows[later]], 1)


def _places_in_runs(ascending: Numbers) -> Numbers:
    return np.arange(len(ascending)) - np.searchsorted(ascending, ascending)


def _evidence_against(pairs: Numbers, read: Read, log_polar: bool) -> Floats:
    """For each pair, the logarithm of how much likelier its rank is if it is false than if it is hard but true."""
    evidence = []
    for some in np.array_split(pairs, max(1, len(pairs) // STRANGERS)):
        first, second = np.split(_gradients(read(some.T.ravel()), log_polar), 2)
        rotated = np.stack([np.roll(second, steps, 1) for steps in range(ANGLES)])
        scores = (rotated.reshape(ANGLES, len(some), -1) @ first.reshape(len(some), -1).T).max(0)
        # Ties say nothing. They come of flat patches, of copies, and of the pair itself.
        beaten, lost = (scores < scores.diagonal() - 1e-4).sum(0), (scores > scores.diagonal() + 1e-4).sum(0)
        surplus = (CHANCE + HARD) / 2 * (beaten + lost) - beaten
        evidence.append(surplus / len(some) * (HARD - CHANCE) / SPREAD**2)
    return np.concatenate(evidence)


def _gradients(patches: NDArray[Any], log_polar: bool) -> Floats:
    """Along both axes of a coarse polar grid, and of unit length. Rotating a patch rolls them."""
    angles, radii = (np.mgrid[:LATTICE, :LATTICE] + 0.5) / LATTICE
    down, across = angles, radii
    if not log_polar:
        down, across = ((1 + radii * wave(math.tau * angles)) / 2 for wave in (np.sin, np.cos))
    count, height, width = patches.shape
    places = (down * height).astype(int) * width + (across * width).astype(int)
    cells = places.reshape(ANGLES, LATTICE // ANGLES, RINGS, -1).swapaxes(1, 2).reshape(ANGLES, RINGS, -1)
    grid = patches.reshape(count, -1).take(cells, 1).mean(3, np.float32)
    gradients = np.concatenate([np.diff(grid, axis=2), grid - np.roll(grid, 1, 1)], 2)
    lengths = np.linalg.norm(gradients, axis=(1, 2), keepdims=True)
    return np.asarray(gradients / np.where(lengths > 0, lengths, 1))

"""Randomness without state: every draw is a hash of what it is for.

NumPy's generators may change their streams between releases; a run's batches may not.
"""

import numpy as np
import xxhash
from numpy.typing import NDArray

INCREMENT, ROUNDS = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
"""SplitMix64's constants. A round is a shift and a factor."""


def key(*purpose: int | str) -> int:
    """A 64-bit seed for one purpose, such as `key(seed, "views", step)`."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, purpose)).encode())


def bits(seed: int, count: int) -> NDArray[np.uint64]:
    """The first `count` outputs of SplitMix64 (Steele, Lea and Flood 2014)."""
    x: NDArray[np.uint64] = np.uint64(seed) + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(INCREMENT)
    for shift, factor in ROUNDS:
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return x ^ x >> np.uint64(31)


def permutation(seed: int, count: int) -> NDArray[np.int64]:
    return np.argsort(bits(seed, count))  # the outputs are distinct, so every sorting algorithm agrees


def choose(seed: int, sizes: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """For each size, `count` numbers below it: distinct if there are enough, and otherwise all of them, evenly."""
    random = (bits(seed, len(sizes) * count) >> np.uint64(1)).astype(np.int64).reshape(len(sizes), count)
    chosen = np.empty_like(random)
    for n in range(count):  # Floyd's algorithm, for all rows at once
        newest = np.maximum(sizes - count + n, 0)
        pick = random[:, n] % (newest + 1)
        chosen[:, n] = np.where((chosen[:, :n] == pick[:, None]).any(1), newest, pick)
    cycled = (random[:, :1] % sizes[:, None] + np.arange(count)) % sizes[:, None]
    return np.where(sizes[:, None] >= count, chosen, cycled)

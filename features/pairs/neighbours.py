"""Mutual nearest neighbours with a ratio test, in bounded memory."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchmill.features.model import Array, on_host
from patchmill.features.pairs.rough_products import RoughProducts, session
from patchmill.ingest.base.errors import PatchmillError

RATIO = 0.9
AT_ONCE = 2**21
"""The similarities that are held at a time."""
MARGIN = 8
"""In standard deviations of a rough product. Rounding then costs fewer than one match in a hundred million."""
SIFT_LENGTH, PACKED_SPREAD = 128, 60
"""Bytes of eight bits each have a standard deviation of 74 or more, and a vector's rounded values one of under 46."""


class Matches(NamedTuple):
    pairs: NDArray[np.intp]
    """(N, 2): the row of a keypoint in the first photo, and that of its match in the second."""
    similarities: NDArray[np.float32]
    """(N,): the cosine of each pair's descriptors. Bits count as −1 and 1."""


def match(first: Array, second: Array, *, ratio: float = RATIO) -> Matches:
    """Match two photos' descriptors, each (N, length), by their cosine. Returns the pairs and their similarities.

    Two keypoints match if each is the other's nearest, and at most `ratio` times as far as its second nearest.
    Binary descriptors, such as ORB's, are matched by their Hamming distance.
    """
    try:
        given = on_host(first), on_host(second)
        first, second = (descriptors.astype(np.float32, copy=False) for descriptors in given)
    except (TypeError, ValueError) as error:
        raise PatchmillError("match takes two arrays of descriptors, without their keypoints") from error
    if first.ndim != 2 or not first.shape[1] or second.shape[1:] != first.shape[1:]:
        raise PatchmillError(
            f"descriptors of the shapes {first.shape} and {second.shape} cannot be matched; give each photo's as an "
            "array of (keypoints, length), with the same length"
        )
    if not (np.isfinite(first).all() and np.isfinite(second).all()):
        raise PatchmillError("the descriptors are not all finite")
    if _are_keypoints(first) or _are_keypoints(second):
        raise PatchmillError("these are keypoints; match takes the descriptors, which `describe` returns second")
    check_ratio(ratio)
    bound = ratio**2  # 1 − cosine goes with the square of the Euclidean distance, and with the Hamming distance itself
    if (bits := _bits(*given)) is not None:
        first, second = np.split(2 * bits.astype(np.float32) - 1, [len(first)])
        bound = ratio
    (a, in_first), (b, in_second) = _distinct(first), _distinct(second)
    if not (len(a) and len(b)):
        return Matches(np.empty((0, 2), np.intp), np.empty(0, np.float32))
    i = _promising(a, b, bound)
    j = _nearest(a[i], b, bound)
    i, j = i[j >= 0], j[j >= 0]
    is_mutual = _nearest(b[j], a, bound) == i
    i, j = i[is_mutual], j[is_mutual]
    return Matches(np.stack([in_first[i], in_second[j]], 1), (a[i] * b[j]).sum(1))


def check_ratio(ratio: float) -> None:
    if not 0 < ratio <= 1:
        raise PatchmillError(f"the ratio must be above 0 and at most 1, not {ratio}")


def as_vectors(descriptors: NDArray[Any]) -> NDArray[np.float32]:
    """Descriptors of any kind at unit length, so that their product is their similarity."""
    bits = _bits(descriptors)
    vectors = descriptors.astype(np.float32) if bits is None else 2 * bits.astype(np.float32) - 1
    return unit(vectors)


def unit(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """A row of zeros stays one."""
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return np.asarray(rows / np.where(lengths > 0, lengths, 1)[:, None])


def _are_keypoints(rows: NDArray[np.float32]) -> bool:
    """Two to four values that begin with a place in a photo. No descriptor is both so short and so large."""
    return len(rows) > 0 and 2 <= rows.shape[1] <= 4 and bool(rows[:, :2].min() >= -1 and rows[:, :2].max() > 8)


def _bits(*photos: NDArray[Any]) -> NDArray[Any] | None:
    """The bits of binary descriptors, which may come one to a value or eight. None for other descriptors."""
    if any((some[:1] % 1).any() for some in photos) or not (descriptors := np.concatenate(photos)).size:
        return None
    low, high = descriptors.min(), descriptors.max()
    if descriptors.dtype.kind != "f" and low >= 0 and high <= 1:
        return descriptors
    are_bytes = low >= -128 and high <= 255 and not (descriptors % 1).any()
    if are_bytes and descriptors.shape[1] != SIFT_LENGTH and descriptors.std(dtype=np.float32) > PACKED_SPREAD:
        return np.unpackbits(descriptors.astype(np.int16).astype(np.uint8), axis=1)
    return None


def _distinct(descriptors: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
    """At unit length, with their rows. A keypoint listed once for each angle would be its own second nearest."""
    # Comparing whole rows is slow, and only those with the same checksum can be equal.
    _, checksums, counts = np.unique(descriptors.view(np.uint32).sum(1), return_inverse=True, return_counts=True)
    suspects = np.flatnonzero(counts[checksums] > 1)
    whole = np.ascontiguousarray(descriptors[suspects]).view(f"V{4 * descriptors.shape[1]}")
    kept = np.asarray(descriptors.any(1))
    kept[np.delete(suspects, np.unique(whole, return_index=True)[1])] = False
    return unit(descriptors if kept.all() else descriptors[kept]), np.flatnonzero(kept)


def _promising(queries: NDArray[np.float32], among: NDArray[np.float32], bound: float) -> NDArray[np.intp]:
    """The queries that may pass the ratio test. Rough products show that most cannot, above all in unrelated photos."""
    if len(queries) * len(among) < AT_ONCE or bound == 1 or session() is None:
        return np.arange(len(queries))
    rough = RoughProducts(queries, among)
    blocks = rough.blocks(max(1, AT_ONCE // len(among)))
    best, second = rough.scale * np.hstack([_best_two(block, -(2**30))[1:] for block in blocks])
    return np.flatnonzero(1 - best <= bound * (1 - second) + MARGIN * rough.error)


def _nearest(queries: NDArray[np.float32], among: NDArray[np.float32], bound: float) -> NDArray[np.intp]:
    """Each query's nearest, or -1 where the ratio test fails."""
    found, step = np.empty(len(queries), np.intp), max(1, AT_ONCE // len(among))
    for start in range(0, len(queries), step):
        nearest, best, second = _best_two(queries[start : start + step] @ among.T, -1)
        found[start : start + step] = np.where(1 - best <= bound * (1 - second), nearest, -1)
    return found


def _best_two(similarities: NDArray[Any], lowest: int) -> tuple[NDArray[np.intp], NDArray[Any], NDArray[Any]]:
    """Each row's best place, its value and the next best. The best is overwritten with `lowest`."""
    rows, nearest = np.arange(len(similarities)), similarities.argmax(1)
    best = similarities[rows, nearest]
    similarities[rows, nearest] = lowest
    return nearest, best, similarities.max(1)

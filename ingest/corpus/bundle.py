"""Consecutive samples of a shard, as columns.

Shards are written and indexed a bundle at a time. NumPy and Arrow then do the work, and they let other threads run.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.labels import Label
from patchmill.ingest.corpus.gather import Indices
from patchmill.ingest.corpus.sample import VALID, Bytes, Sample

BUNDLE_BYTES = 4 * 2**20
"""A bundle ends with the sample that takes it past this."""

Place = tuple[int, str, str]
"""The source, the file and the key of an origin."""


@dataclass(frozen=True, kw_only=True)
class Views:
    """Each array has a row for each view."""

    places: list[Place]
    place: Indices
    """A position in `places`. Within a sample, consecutive views with the same one make an origin."""
    row: Indices
    pixels: NDArray[Any]
    range: NDArray[np.float32]
    mask: Bytes | None
    is_reference: NDArray[np.bool_]
    angles: NDArray[np.float32]

    @classmethod
    def of(cls, samples: Sequence[Sample], masked: bool = False) -> Self:
        def mask_of(sample: Sample) -> Bytes:
            return np.full(sample.pixels.shape, VALID, np.uint8) if sample.mask is None else sample.mask

        origins = [origin for sample in samples for origin in sample.origins]
        plain = "pixels", "range", "is_reference", "angles"
        return cls(
            places=[(origin.source, origin.file, origin.key) for origin in origins],
            place=np.arange(len(origins)).repeat([len(origin.rows) for origin in origins]),
            row=np.array([row for origin in origins for row in origin.rows], np.int64),
            mask=np.concatenate(list(map(mask_of, samples))) if masked else None,
            **{name: np.concatenate([getattr(sample, name) for sample in samples]) for name in plain},
        )

    def merged(self, more: "Views", order: Indices) -> "Views":
        """`order` counts these views first, and then the others."""
        columns: dict[str, Any] = {"places": self.places + more.places, "mask": None}
        for name in (field.name for field in fields(self)):
            ours, theirs = getattr(self, name), getattr(more, name)
            if isinstance(ours, np.ndarray):
                columns[name] = np.concatenate([ours, theirs + len(self.places) if name == "place" else theirs])[order]
        return Views(**columns)


@dataclass(frozen=True, kw_only=True)
class Bundle:
    split: str
    keys: list[str]
    labels: list[Label | None]
    scopes: list[int | None]
    counts: Indices
    """How many of the views each sample has."""
    views: Views

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> Self:
        """Without their masks."""
        return cls(
            split=samples[0].split,
            keys=[sample.key for sample in samples],
            labels=[sample.label for sample in samples],
            scopes=[sample.scope for sample in samples],
            counts=np.array([len(sample) for sample in samples]),
            views=Views.of(samples),
        )

    @property
    def bounds(self) -> Indices:
        """Each sample's first view, and then the number of views."""
        return np.append(0, self.counts.cumsum())


def bundled(sizes: Indices) -> list[slice]:
    """Samples of these sizes in bytes, as bundles."""
    firsts = np.flatnonzero(np.diff((sizes.cumsum() - sizes) // BUNDLE_BYTES, prepend=-1)).tolist()
    return list(map(slice, firsts, [*firsts[1:], len(sizes)]))

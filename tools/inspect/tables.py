"""The tables that `inspect` prints of corpora and sources alike."""

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.wording import Report, table


def split_table(splits: dict[str, dict[str, int]]) -> list[str]:
    if not splits:
        return []
    headings = [name.replace("_", " ") for name in next(iter(splits.values()))]
    rows: list[list[str | int]] = [[split, *counts.values()] for split, counts in splits.items()]
    return table([["split", *headings], *rows])


def angle_bands(angles: NDArray[np.float32]) -> dict[str, int]:
    """How many of the known angles lie in each band of 10 degrees."""
    edges = np.radians(np.arange(10, 90, 10)).astype(np.float32)
    counts = np.bincount(np.searchsorted(edges, angles[~np.isnan(angles)], "right")).tolist()
    return {f"{10 * band}-{10 * band + 10}": count for band, count in enumerate(counts) if count}


def angle_table(report: Report) -> list[str]:
    bands = report["angles"]
    unknown = report["patches"] - report["references"] - sum(bands.values())
    return table([("degrees", "patches"), *bands.items(), ("unknown", unknown)]) if bands else []

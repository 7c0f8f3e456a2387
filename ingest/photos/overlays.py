"""A logo or a timestamp looks the same on every photo, and must not become another identity on each."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.progress import log
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.photos.cutter import Geometry
from patchmill.ingest.photos.keypoints import Gray
from patchmill.ingest.photos.linking import UNUSED, Numbers
from patchmill.ingest.photos.staging import Job

SIDE = 12
SAME = 0.98
"""The correlation above which two identities' first views show the same thing."""
REMEMBERED = 4096
"""Each identity is compared with so many others. Those that recur, as an overlay's do, stay among them."""
AT_ONCE = 128
"""So many identities make a thread's task."""

Signatures = NDArray[np.float32]


def without_overlays(jobs: Sequence[Job], base: Corpus | None, geometry: Geometry, workers: int) -> list[Job]:
    """Takes from each job the identities that the corpus or an earlier job has. Returns the jobs that have any left.

    A cropped copy of a photo shows itself in the same way, so both jobs are marked as overlapping.
    """

    def compare(job: Job, known: Signatures, rows: Numbers) -> tuple[Signatures, Any, Any]:
        """Their signatures, whether each is known, and whether each known one recurs."""
        own = _signatures(job.patches(rows), geometry)
        same = own @ known.T > SAME
        return own, same.any(1), same.any(0)

    known = np.empty((0, SIDE**2), np.float32)
    if base is not None:
        samples = base.identities()
        samples = samples[:: max(1, len(samples) // REMEMBERED)]
        known = _signatures(base.gather(samples, np.zeros_like(samples)).pixels, geometry)
    left_out, owners = 0, np.full(len(known), -1)
    for number, job in enumerate(jobs):
        labels, firsts = np.unique(job.labels, return_index=True)
        labels, firsts = labels[labels >= 0], firsts[labels >= 0]
        parts = np.array_split(firsts, 1 + len(firsts) // AT_ONCE)
        signatures, repeated, recurring = zip(*ordered_map(partial(compare, job, known), parts, workers), strict=True)
        is_repeat, recurs = np.concatenate(repeated), np.any(recurring, 0)
        repeats, fresh = labels[is_repeat].tolist(), np.concatenate(signatures)[~is_repeat]
        job.labels[np.isin(job.labels, repeats)] = UNUSED
        for owner in {number, *owners[recurs].tolist()} - {-1} if repeats else ():
            jobs[owner].overlaps = True
        known = np.concatenate([known[~recurs], fresh, known[recurs]])[-REMEMBERED:]
        owners = np.r_[owners[~recurs], np.full(len(labels) - len(repeats), number), owners[recurs]][-REMEMBERED:]
        left_out += len(repeats)
    if left_out:
        log.info(f"left out {left_out:,} identities that another photo shows alike, as it would a logo or a timestamp")
    return [job for job in jobs if job.identities]


def _signatures(patches: Gray, geometry: Geometry) -> Signatures:
    """A log-polar patch's outer rings reach past an overlay, and the means of its rings are those of any blob."""
    if geometry.log_polar:
        patches = patches[..., : max(1, round(0.85 * patches.shape[2]))]
    height, width = patches.shape[1:]
    grids = _shrinking(height) @ patches.astype(np.float32) @ _shrinking(width).T
    grids -= grids.mean(1 if geometry.log_polar else (1, 2), keepdims=True)
    rows = grids.reshape(-1, SIDE**2)
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-6))


@cache
def _shrinking(length: int) -> NDArray[np.float32]:
    """The matrix that averages so many pixels down to SIDE."""
    return np.asarray(cv2.resize(np.eye(length, dtype=np.float32), (length, SIDE), interpolation=cv2.INTER_AREA))

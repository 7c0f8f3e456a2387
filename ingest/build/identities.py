"""The labels that files or splits share, checked against the pixels before any shard is written."""

from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from patchmill.ingest.base.errors import RefusedPatchesError
from patchmill.ingest.base.text import some_of
from patchmill.ingest.build.likeness import Numbers, are_alike, misfits
from patchmill.ingest.build.plan import Plan
from patchmill.ingest.build.spill import Spill

INSIST = "--trust-identities takes the labels as they are"


class _Views:
    """The first and the last view of each identity that the corpus already holds, and then the sources' rows."""

    def __init__(self, spill: Spill) -> None:
        self._spill, self._records, plan = spill, cache(spill.records), spill.plan
        old = plan.base.identities() if plan.base else np.empty(0, int)
        last = plan.base.views[old] - 1 if plan.base else old
        several = np.flatnonzero(last)
        self._samples, self._views = np.r_[old, old[several]], np.r_[0 * last, last[several]]
        self.stored = len(self._samples)

        is_identity = np.array([plan.labels[number] is not None for number in plan.numbers.tolist()])
        new = np.append(np.where(is_identity, plan.numbers, -1), -1).astype(np.int32)[plan.sample_of_row]
        new[list(spill.reasons)] = -1
        self.identities = np.concatenate([np.arange(len(old)), several, new], dtype=np.int32)
        """A position in the plan's labels, or -1."""
        self.is_reference = np.r_[np.zeros(self.stored, bool), plan.rows.is_reference]
        if plan.base:
            self.is_reference[: self.stored] = plan.base.is_reference(self._samples, self._views)

    def read(self, views: Numbers) -> NDArray[Any]:
        plan = self._spill.plan
        patches = np.empty((len(views), *plan.encoding.shape), plan.encoding.pixels)
        stored, new = views[views < self.stored], np.flatnonzero(views >= self.stored)
        if plan.base and len(stored):
            patches[views < self.stored] = plan.base.gather(self._samples[stored], self._views[stored]).pixels
        rows = views[new] - self.stored
        for place, row, shard in zip(new, rows, plan.shard_of_sample[plan.sample_of_row[rows]].tolist(), strict=True):
            patches[place] = self._records(shard)["pixels"][self._spill.rows[shard].searchsorted(row)]
        return patches


def check_identities(spill: Spill) -> None:
    plan = spill.plan
    if not (plan.base or plan.namesakes or plan.spaced_alike or len(plan.rows.parts) > 1):
        return
    views = _Views(spill)
    _check_joins(plan, views)
    if _are_one(plan, views, plan.namesakes):  # otherwise each split merely numbers its own identities
        later, first = min(plan.namesakes.items())
        raise RefusedPatchesError(
            f"{len(plan.namesakes):,} identities are in several splits, as {plan.labels[first]!r} is in "
            f"{plan.splits[first]} and {plan.splits[later]}, and their patches show the same things. A model would be "
            f"scored on what it has learnt, so give each one split, as --val-boards or --split train does. {INSIST}"
        )
    if _are_one(plan, views, plan.spaced_alike):
        later, first = min(plan.spaced_alike.items())
        raise RefusedPatchesError(
            f"{len(plan.spaced_alike):,} labels differ from others only in their spaces, as {plan.labels[later]!r} "
            f"does from {plan.labels[first]!r}, and their patches show the same things. Spell them alike. {INSIST}"
        )


def check_copies(spill: Spill, repeats: NDArray[np.bool_]) -> None:
    """Under other labels, the patches of train can enter a held-out split again, or the other way round."""
    plan, (digests, flat, bad) = spill.plan, spill.contents
    if len({*plan.samples.splits, *(plan.base.splits if plan.base else ())}) < 2:
        return
    is_view = np.array([label is not None for label in plan.samples.labels])[plan.sample_of_row]
    is_view &= ~(flat | bad | repeats | plan.rows.is_reference)
    trains = np.equal(plan.samples.splits, "train")[plan.sample_of_row]
    for side in (False, True) if plan.base else (False,):  # without a corpus, both sides make one comparison
        own, others = digests[is_view & (trains == side)], digests[is_view & (trains != side)]
        if plan.base:
            stored = np.equal(plan.base.index["split"].to_pylist(), "train").repeat(plan.base.views) != side
            others = np.append(others, plan.base.patch_index["digest"].to_numpy()[stored])
        fewer, more = sorted((own, others), key=len)
        shared = np.unique(more[pc.is_in(more, pa.array(fewer)).to_numpy(zero_copy_only=False)])
        if 2 * len(shared) > len(fewer):
            raise RefusedPatchesError(
                f"{len(shared):,} patches would be both in train and in a held-out split, under other labels. A model "
                f"would be scored on what it has learnt, so leave out the file that repeats them. {INSIST}"
            )


def _check_joins(plan: Plan, views: _Views) -> None:
    """A label that several files use makes one identity of their views."""
    names = {"the corpus": 0} if plan.base else {}
    of_parts = []
    for _, source, part in plan.rows.parts:
        # Only a file of tracks says of its own parts that they share their labels.
        name = source.path if source.local_labels else part.place if part.global_ids else part.file
        of_parts.append(names.setdefault(str(name), len(names)))
    origins = np.repeat(np.array([0, *of_parts], np.int32), [views.stored, *np.diff(plan.rows.starts)])

    # Most identities have one origin. Sorting their views would take time and memory, for nothing.
    one_origin, is_shared = np.zeros(len(plan.labels) + 1, np.int32), np.zeros(len(plan.labels) + 1, bool)
    one_origin[views.identities] = origins
    is_shared[views.identities[one_origin[views.identities] != origins]] = True
    shared = np.flatnonzero(is_shared[views.identities] & (views.identities >= 0))

    labels, log_polar = views.identities[shared], plan.encoding.log_polar
    if found := misfits(labels, origins[shared], lambda rows: views.read(shared[rows]), log_polar):
        culprits = some_of(np.array(list(names))[found].tolist(), 3)
        raise RefusedPatchesError(
            f"the patches of {culprits} are no more like others with the same labels than strangers are. If each "
            "file numbers its identities afresh, give the files one by one with --equal-labels distinct, or "
            f"--track-ids per-sequence for a .tracks file. If some are transposed, see --axes. {INSIST}"
        )


def _are_one(plan: Plan, views: _Views, twins: dict[int, int]) -> bool:
    """Whether identities show the same things as the earlier ones that they are mapped to."""
    if not twins:
        return False
    first_of = np.full(len(plan.labels) + 1, -1, np.int32)
    first_of[list(twins.values())] = first_of[list(twins)] = list(twins.values())
    chosen = np.flatnonzero((first_of[views.identities] >= 0) & ~views.is_reference)  # splits may share references
    firsts = first_of[views.identities[chosen]]
    is_later = (firsts != views.identities[chosen]).astype(np.int8)
    return are_alike(firsts, is_later, lambda rows: views.read(chosen[rows]), plan.encoding.log_polar)

"""What would be lost if a new match file took the place of an old one."""

from collections.abc import Callable, Iterable
from pathlib import Path

import h5py
import numpy as np

from patchmill.features.hloc import MATCH_ARRAYS, Pair, match_arrays, pair_key
from patchmill.features.neighbours import Matches
from patchmill.features.replacing import narrower, once
from patchmill.features.storage import VERSION, Record, keys_of, record_of
from patchmill.ingest.base.outputs import FOREIGN, Loss
from patchmill.ingest.base.text import some_of


def matches_loss(record: Record, pairs: Callable[[], Iterable[Pair]], match: Callable[[Pair], Matches]) -> Loss:
    """Matches mean nothing without their feature file, so those of an earlier file of the same name are no loss."""

    def loss(path: Path) -> str | None:
        with h5py.File(path, locking=False) as old:
            theirs, keys = record_of(old), keys_of(old)
            groups = sorted({key.rpartition("/")[0] for key in keys})
            if theirs["version"] > VERSION or set(keys) != {f"{g}/{key}" for g in groups for key in MATCH_ARRAYS}:
                return FOREIGN
            if any(old[group]["matches0"].dtype != np.int32 for group in groups):
                return "holds another matcher's matches"
            ours = {pair_key(names): names for pair in pairs() for names in (pair, (pair[1], pair[0]))}
            if others := [group for group in groups if group not in ours]:
                return f"holds the matches of other pairs: {some_of(others)}"
            if (lack := narrower(theirs, record)) or theirs.get("source") == record["source"]:
                return lack
            for group in groups:
                partners, scores = (old[group][key][()] for key in MATCH_ARRAYS)
                if (kept := partners >= 0).any():
                    again, again_scores = match_arrays(len(partners), match(ours[group]))
                    is_same = (again == partners) & np.isclose(again_scores, scores, atol=1e-4)
                    return None if is_same[kept].all() else "holds the matches of other features or another matcher"
        return None

    return once(loss)

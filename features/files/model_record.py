"""What a feature file records of its model, by which any two can be told apart whatever their names."""

from pathlib import Path

import numpy as np

from patchmill.features.describing import Describer, describe_patches
from patchmill.features.files.storage import Record, digest

PROBES, RECORDED_VALUES = 8, 256
"""So many fixed patches are described, and at most so many of their descriptors' values go into the record."""
SAME_DISTANCE = 0.1
"""As a share of a descriptor's length. A run and its exported file are nearer than this, at any precision."""


def model_record(describer: Describer) -> Record:
    """Its `digest` stays the same only while the descriptors do, apart from one machine's rounding and another's."""
    model, geometry = describer.model, describer.geometry
    facts: Record = {"patch_size": None, "radii": None, "weights": model.weights}
    probes = np.empty(0, np.float32)
    if geometry:
        facts |= {"patch_size": list(geometry.shape), "radii": list(map(float, geometry.radii))}
        # Only NumPy's older generator promises the same numbers in every release.
        relief = np.random.RandomState(0).standard_normal((PROBES, *geometry.shape)).cumsum(1).cumsum(2)
        patches = 127.5 + 127 * relief / abs(relief).max((1, 2), keepdims=True)
        probes = describe_patches(model, patches.astype(np.uint8))
    some = probes.ravel()[:: 1 + probes.size // RECORDED_VALUES]
    return {
        "name": Path(model.name).name,
        **facts,
        "probes": some.astype(float).round(5).tolist(),
        "digest": digest(facts, (model.weights and model.arithmetic) or probes),
    }


def is_same_model(a: Record, b: Record) -> bool:
    """Whether their descriptors may be matched. Near checkpoints differ in their weights, if not on the probes."""
    if a["weights"] and b["weights"] and a["weights"] != b["weights"]:
        return False
    if (a["patch_size"], a["radii"], len(a["probes"])) != (b["patch_size"], b["radii"], len(b["probes"])):
        return False
    return bool(np.linalg.norm(np.subtract(a["probes"], b["probes"])) <= SAME_DISTANCE * np.linalg.norm(a["probes"]))

"""What older formats of a run did not store, as their releases behaved. Nothing here follows today's defaults."""

import math
from collections.abc import Mapping
from typing import Any

from patchmill.pipeline.augment import Augmentation
from patchmill.train.settings import Settings

UNSTORED: dict[str, Any] = {
    "window": None,
    "augment": "none",
    "max_rotation": None,
    "init": None,
    "blend": 0.0,
    "masks": "use",
    "network": None,
    "body": "recipe",
    "wrap": False,
    "blur_pool": False,
    "head": "max",
    "descriptor_length": 128,
    "loss": "supcon",
    "validation_patches": None,
}
"""Each setting that format 1 lacks, with the value that runs had before it existed."""

MARKS_OF_PRESETS = {
    "cartesian": ("head", "grid"),
    "tiny": ("body", "tiny"),
    "compact": ("body", "light"),
    "precise": ("body", "deep"),
    "blobboards": ("head", "fourier"),
}
"""Formats 1 and 2 do not name their presets. A run is taken to have had the first one here whose setting it has."""

RETIRED_AUGMENTATIONS = {"log-polar-twins": Augmentation(log_polar=True, rotation=math.pi, twins=True)}
"""A stored run may name these, but a new one may not."""


def stored_settings(stored: Mapping[str, Any]) -> Settings:
    """The settings of a checkpoint or a `settings.toml` of any format."""
    values = UNSTORED | dict(stored)
    if values["validation_patches"] is None:
        batch = values["identities"] * values["views"] + values["confusers"]
        values["validation_patches"] = min(8192, max(64, 3 * batch))
    if values["head"] == "upright" and values["max_rotation"] is None:
        values["max_rotation"] = 6.0
    return Settings.among(values)


def migrated(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The content of a checkpoint of any format, as today's."""
    settings = stored_settings(checkpoint["settings"])
    presets = [preset for preset, (name, value) in MARKS_OF_PRESETS.items() if getattr(settings, name) == value][:1]
    if settings.views == 2 and (settings.identities == 96 or settings.validate_every == 250):
        presets.append("small")
    corpus = {"radii": None, "declared": False, "detector": None} | checkpoint["corpus"]
    return {"presets": presets, **checkpoint, "settings": settings, "corpus": corpus}

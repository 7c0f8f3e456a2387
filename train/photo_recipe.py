"""What `train` does with a corpus from `cut`, unless a preset names another network. `pretrained` is made so."""

from typing import Any

_LEARNING = {
    "identities": 256,
    "views": 2,
    "confusers": 64,
    "dropout": 0.0,
    "masks": "ignore",
    "loss": "supcon-harder",
    "temperature": 0.05,
    "optimizer": "muon",
    "learning_rate": 2e-3,
    "weight_decay": 1e-4,
    "validate_every": 500,
}
_LOG_POLAR = {"body": "slim", "width": 16, "wrap": True, "head": "harmonic", "augment": "log-polar-mild"}
_CARTESIAN = {"body": "light", "width": 16, "wrap": False, "head": "grid", "augment": "cartesian"}

PHOTO_PRESETS: dict[str, dict[str, Any]] = {
    "photos": _LEARNING | _LOG_POLAR,
    "photos-cartesian": _LEARNING | _CARTESIAN,
}

PASSES, FEWEST_STEPS, MOST_STEPS = 18, 300, 6000
TUNING_RATE = 0.3
"""The share of the learning rate with --init, so that a few photos do not undo what the model knows."""


def photo_preset_for(log_polar: bool) -> str:
    return "photos" if log_polar else "photos-cartesian"


def following_the_run(preset: dict[str, Any], identities: int, tuning: bool) -> dict[str, Any]:
    """The preset with its length and its learning rate, for a corpus with so many `identities` to train on."""
    steps = round(PASSES * identities / preset["identities"], -1)
    return preset | {
        "steps": int(min(max(steps, FEWEST_STEPS), MOST_STEPS)),
        "learning_rate": preset["learning_rate"] * (TUNING_RATE if tuning else 1),
    }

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
TUNING_PASSES, FEWEST_TUNING_STEPS, MOST_TUNING_STEPS = 40, 100, 1500
TUNING_RATE = 0.3
"""The share of the learning rate with --init, so that a few photos do not undo what the model knows."""
REAL_VIEWS = {"learning_rate": 3e-3, "temperature": 0.1, "augment": "log-polar-faint", "blend": 0.3}
"""With --init, on tracks or sequences. Distorted photos show a model nothing new, but real views do, as they are."""


def photo_preset_for(log_polar: bool) -> str:
    return "photos" if log_polar else "photos-cartesian"


def following_the_run(preset: dict[str, Any], identities: int, tuning: bool, real: bool = False) -> dict[str, Any]:
    """The preset for a corpus with so many `identities` to train on, whose views are `real` or distorted."""

    def steps(passes: int, fewest: int, most: int) -> int:
        return int(min(max(round(passes * identities / preset["identities"], -1), fewest), most))

    if not tuning:
        return preset | {"steps": steps(PASSES, FEWEST_STEPS, MOST_STEPS)}
    # The rate falls to 0, so the last model is the best. A small sample's noise must not choose an earlier one.
    tuned = preset | {
        "steps": steps(TUNING_PASSES, FEWEST_TUNING_STEPS, MOST_TUNING_STEPS),
        "validate_every": MOST_TUNING_STEPS,
        "learning_rate": preset["learning_rate"] * TUNING_RATE,
    }
    return tuned | REAL_VIEWS if real and preset["wrap"] else tuned

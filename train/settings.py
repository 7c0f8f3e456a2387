"""A run's settings, from which the flags and the TOML file both derive."""

import argparse
import difflib
import json
import math
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import Field, asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.text import read_text

VALIDATION_PATCHES = 4096


def _setting(default: Any, about: str, *, kind: type | None = None, **limits: Any) -> Any:
    """`limits` are any of `least`, `above`, `below` and `choices`, and a `metavar`."""
    return field(default=default, metadata={"about": about, "kind": kind or type(default), **limits})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class _Checked:
    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value is not setting.default and (wanted := _objection(value, setting.metadata)):
                raise PatchmillError(f"{flag(setting.name)} must be {wanted}, not {value!r}")


def _objection(value: Any, rules: Mapping[str, Any]) -> str | None:
    kind = rules["kind"]
    if type(value) not in ((int, float) if kind is float else (kind,)) or (kind is float and not math.isfinite(value)):
        return {int: "a whole number", float: "a number", str: "text", bool: "true or false"}[kind]
    if "choices" in rules and value not in rules["choices"]:
        return f"one of {', '.join(rules['choices'])}"
    if "least" in rules and value < rules["least"]:
        return f"at least {rules['least']}"
    if "above" in rules and value <= rules["above"]:
        return f"above {rules['above']}"
    if "below" in rules and value >= rules["below"]:
        return f"below {rules['below']}"
    return None


@dataclass(frozen=True, kw_only=True)
class Settings(_Checked):
    """What defines a run. None of it may change on resuming, but for its length under --extend."""

    identities: int = _setting(384, "identities in a batch", least=1)
    views: int = _setting(10, "views of each identity in a batch", least=2)
    confusers: int = _setting(2048, "confusers in a batch", least=0)
    window: int | None = _setting(None, "draw from this many shards at a time (default: by memory)", kind=int, least=1)
    augment: str = _setting(
        "none",
        "random other views of each patch",
        choices=("none", "log-polar", "log-polar-sharp", "log-polar-twins", "log-polar-mild", "cartesian"),
    )
    init: str | None = _setting(None, "fine-tune this run's best model, or this checkpoint", kind=str, metavar="RUN")
    masks: str = _setting("use", "ignore trains a model that needs none", choices=("use", "ignore"))
    network: str | None = _setting(None, "your own: (channels, size) → nn.Module", kind=str, metavar="FILE.py:NAME")
    body: str = _setting("recipe", "the list of layers: recipe, tiny, light or deep")
    width: int = _setting(32, "the first layer's channels", least=1)
    wrap: bool = _setting(False, "pad around the angle axis, in place of zeros")
    blur_pool: bool = _setting(False, "blur-pooling in place of strides")
    head: str = _setting(
        "max", "max, fourier or harmonic; upright, for photos that are never turned; grid, if Cartesian"
    )
    descriptor_length: int = _setting(128, "values in a descriptor", least=1)
    dropout: float = _setting(0.1, "dropout before the head", least=0, below=1)
    loss: str = _setting(
        "supcon", "supcon, supcon-hard, reference, or (descriptors, labels) → loss", metavar="NAME|FILE.py:NAME"
    )
    temperature: float = _setting(0.07, "the loss's temperature", above=0)
    optimizer: str = _setting("adamw", "sgd has momentum 0.9", choices=("adamw", "sgd", "muon"))
    learning_rate: float = _setting(1e-3, "at the first step; it falls linearly to 0", above=0)
    weight_decay: float = _setting(1e-4, "the optimiser's weight decay", least=0)
    epochs: int = _setting(50, "passes over the identities", least=1)
    steps: int | None = _setting(None, "the run's length, in place of --epochs", kind=int, least=1)
    validate_every: int = _setting(50, "steps between validations; 0 for none, and nothing held out", least=0)
    validation_patches: int | None = _setting(
        None, f"the most in the validation's sample (default: {VALIDATION_PATCHES})", kind=int, least=8
    )
    seed: int = _setting(0, "decides the first weights, the batches and all randomness", least=0, below=2**63)

    @property
    def last_step(self) -> int:
        assert self.steps is not None, "a plan's settings have their length in steps"
        return self.steps

    @property
    def follows_references(self) -> bool:
        return self.loss == "reference"

    @property
    def labelled(self) -> int:
        return self.identities * self.views

    @property
    def batch_size(self) -> int:
        return self.labelled + self.confusers

    def learning_rate_at(self, step: int) -> float:
        """After so many steps."""
        return self.learning_rate * (1 - step / self.last_step)

    def to_toml(self) -> str:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return "".join(f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in given.items())


@dataclass(frozen=True, kw_only=True)
class Placement(_Checked):
    """Where and how a run runs. Any of it may change on resuming."""

    device: str = _setting("auto", "auto, cpu, cuda or cuda:N")
    precision: str = _setting(
        "auto", "auto trains in bf16 where the hardware has it", choices=("auto", "bf16", "fp32", "fp64")
    )
    kernels: str = _setting(
        "auto",
        "auto times them on a GPU, and takes the quickest; compiled is torch.compile",
        choices=("auto", "fast", "reference", "compiled"),
    )
    recompute: bool = _setting(False, "the fast path in half the memory, as a small GPU gets it unasked")
    store: str = _setting("auto", "auto chooses by free memory", choices=("auto", "resident", "mapped", "streamed"))
    memory: str | None = _setting(None, "stream a corpus larger than this, such as 8GB", kind=str, metavar="SIZE")
    decoder: str = _setting(
        "auto", "auto is DALI for LZ4 shards, on a GPU with room for it", choices=("auto", "torch", "dali")
    )
    deterministic: bool = _setting(False, "bit-identical results on a GPU too")
    threads: int | None = _setting(None, "CPU threads for torch", kind=int, least=1, below=4096)
    extend: bool = _setting(False, "let this run go on to a larger --steps or --epochs")
    checkpoint_every: int = _setting(100, "steps between checkpoints", least=1)
    stall_seconds: float = _setting(60.0, "report a wait this long, with a stack", above=0)
    stall_timeout: float = _setting(1800.0, "exit after a wait of this many seconds; 0 for never", least=0)
    time_limit: str | None = _setting(None, "save and exit within this, like 4h or 3:50:00", kind=str, metavar="TIME")


DESIGN = "body", "width", "wrap", "blur_pool", "head", "descriptor_length"
"""The settings that shape our network."""

_BEST = {"wrap": True, "augment": "log-polar", "optimizer": "muon", "temperature": 0.1}
_SMALL_NETWORK = _BEST | {"head": "harmonic", "dropout": 0.0, "masks": "ignore", "loss": "supcon-hard"}
_TINY = {"body": "tiny", "width": 16, "augment": "log-polar-sharp", "learning_rate": 2e-3, "weight_decay": 0.02}

PRESETS: dict[str, dict[str, Any]] = {
    "recipe": {},
    "tiny": _SMALL_NETWORK | _TINY,
    "compact": _SMALL_NETWORK | {"body": "light", "width": 16},
    "precise": _SMALL_NETWORK | {"body": "deep", "width": 24},
    "best": _BEST,
    "blobboards": {"wrap": True, "blur_pool": True, "head": "fourier", "masks": "ignore"},
    "cartesian": {"head": "grid", "augment": "cartesian", "optimizer": "muon"},
    "cpu": {"width": 8, "identities": 48, "views": 3, "confusers": 32, "steps": 300},
    "small": {"identities": 96, "views": 2, "confusers": 32, "steps": 1500, "validate_every": 250},
}
"""A released preset never changes, or its runs could not resume."""

_FIELDS: dict[str, Field[Any]] = {setting.name: setting for kind in (Settings, Placement) for setting in fields(kind)}


def add_flags(parser: argparse._ActionsContainer, names: Iterable[str]) -> None:
    """A flag that is not given leaves no attribute, so that it overrides nothing."""
    for name in names:
        rules, default = _FIELDS[name].metadata, _FIELDS[name].default
        how: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if rules["kind"] is not bool:
            metavar = None if "choices" in rules else {int: "N", float: "X", str: "NAME"}[rules["kind"]]
            how = {"type": rules["kind"], "choices": rules.get("choices"), "metavar": rules.get("metavar", metavar)}
        about = rules["about"] + ("" if default is None or default is False else f" (default: {default})")
        parser.add_argument(flag(name), default=argparse.SUPPRESS, help=about, **how)


def from_values(values: Mapping[str, Any]) -> tuple[Settings, Placement]:
    def among(kind: type[_Checked]) -> dict[str, Any]:
        return {setting.name: values[setting.name] for setting in fields(kind) if setting.name in values}

    return Settings(**among(Settings)), Placement(**among(Placement))


def layered(*layers: Mapping[str, Any]) -> tuple[Settings, Placement]:
    """Later layers win, and one that gives only `epochs` sets aside an earlier one's `steps`."""
    values: dict[str, Any] = {}
    for layer in layers:
        if "epochs" in layer:
            values.pop("steps", None)
        values |= layer
    return from_values(values)


def seconds_in(time: str) -> float:
    as_slurm_prints = r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)"
    with_units = " ?".join(rf"(?:(\d+(?:\.\d+)?) ?{unit})?" for unit in "dhms")
    match = re.fullmatch(as_slurm_prints, time.strip()) or re.fullmatch(with_units, time.strip().lower())
    counts = [float(count) for count in match.groups("0")] if match else []
    if not any(counts):
        raise PatchmillError(f"--time-limit cannot be {time!r}; write it like 90s, 50m, 3h30m or 1-12:00:00")
    return sum(count * unit for count, unit in zip(counts, (86400, 3600, 60, 1), strict=True))


def preset_named(name: str) -> dict[str, Any]:
    if name not in PRESETS:
        raise PatchmillError(f"there is no preset {name!r}; choose from {', '.join(PRESETS)}")
    return PRESETS[name]


def flags_for_a_cpu(settings: Settings, log_polar: bool = True) -> str:
    """What trains in minutes there. A network that is the user's choice, and no large one of ours, stays."""
    if settings.body != "recipe" or settings.network or settings.init:
        return "--preset small"
    if log_polar and settings.head != "grid":
        return "--preset tiny --preset small"
    return "--preset cartesian --preset small --body light --width 16"


def check_names(values: Mapping[str, Any]) -> None:
    for name in sorted(values.keys() - _FIELDS.keys()):
        near = difflib.get_close_matches(name.lower(), _FIELDS, 1)
        hint = f"did you mean {near[0]}?" if near else "the keys are the flags of `patchmill train`, with no tables"
        hint = "give --preset on the command line" if name == "preset" else hint
        raise PatchmillError(f"there is no setting {name!r}; {hint}")


def read_config(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads("\n".join(read_text(path).splitlines()))
        values = {name.replace("-", "_"): value for name, value in table.items()}
        if len(values) < len(table):
            raise PatchmillError("a setting is given twice, once with - and once with _")
        check_names(values)
        from_values(values)
    except tomllib.TOMLDecodeError as error:
        raise PatchmillError(f"{path} is not valid TOML: {error}") from error
    except PatchmillError as error:
        raise PatchmillError(f"{path}: {error}") from error
    return values

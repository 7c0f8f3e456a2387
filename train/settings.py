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
from typing import Any, Self

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.handing_on import bare_name
from patchmill.ingest.base.text import read_text
from patchmill.train.photo_recipe import PHOTO_PRESETS

UPRIGHT_ROTATION = 6.0
"""Degrees. The upright head tells rotations apart, so it must not be trained on large ones."""


def _setting(default: Any, about: str, *, kind: type | None = None, **limits: Any) -> Any:
    """`limits` are any of `least`, `above`, `below` and `choices`, and a `metavar`."""
    return field(default=default, metadata={"about": about, "kind": kind or type(default), **limits})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class _Checked:
    def __post_init__(self) -> None:
        check_values(vars(self))

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> Self:
        """From those of `values` that are its own."""
        return cls(**{setting.name: values[setting.name] for setting in fields(cls) if setting.name in values})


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
    """What defines a run. It stores these and resumes with them; only --extend changes its length."""

    identities: int = _setting(384, "identities in a batch", least=1)
    views: int = _setting(10, "views of each identity in a batch", least=2)
    confusers: int = _setting(2048, "confusers in a batch", least=0)
    window: int | None = _setting(None, "shards to draw from at a time (default: all that fit)", kind=int, least=1)
    augment: str = _setting("none", "none, log-polar, log-polar-sharp, log-polar-mild, log-polar-faint or cartesian")
    init: str | None = _setting(
        None, "fine-tune `pretrained`, a run's best model, or a checkpoint", kind=str, metavar="RUN"
    )
    blend: float = _setting(
        0.0, "with --init, the share of its weights that is blended back in after the last step", least=0, below=1
    )
    masks: str = _setting("use", "whether the model takes the corpus's validity masks", choices=("use", "ignore"))
    network: str | None = _setting(None, "your own (channels, size) → nn.Module", kind=str, metavar="FILE.py:NAME")
    body: str = _setting("recipe", "the list of convolutions: recipe, slim, tiny, light or deep")
    width: int = _setting(32, "the first layer's channels", least=1)
    wrap: bool = _setting(False, "pad the angle axis circularly, and not with zeros")
    blur_pool: bool = _setting(False, "blur before subsampling, in place of strided convolutions")
    head: str = _setting(
        "max", "max, fourier or harmonic; upright for photos that are never rotated; grid for Cartesian patches"
    )
    max_rotation: float | None = _setting(
        None,
        f"of the augmentation (default: 180; 15 if it is cartesian, and {UPRIGHT_ROTATION:g} with --head upright)",
        kind=float,
        least=0,
        metavar="DEGREES",
    )
    descriptor_length: int = _setting(128, "values in a descriptor", least=1)
    dropout: float = _setting(0.1, "dropout before the head", least=0, below=1)
    loss: str = _setting(
        "supcon",
        "supcon, supcon-hard, supcon-harder, reference, or your own (descriptors, labels) → loss",
        metavar="NAME|FILE.py:NAME",
    )
    temperature: float = _setting(0.07, "the loss's temperature", above=0)
    optimizer: str = _setting(
        "adamw", "muon trains the kernels, and AdamW the rest; sgd has momentum 0.9", choices=("adamw", "sgd", "muon")
    )
    learning_rate: float = _setting(1e-3, "at the first step; it falls linearly to 0", above=0)
    weight_decay: float = _setting(1e-4, "the optimiser's weight decay", least=0)
    epochs: int = _setting(50, "passes over the identities", least=1)
    steps: int | None = _setting(None, "the run's length, in place of --epochs", kind=int, least=1)
    validate_every: int = _setting(50, "steps between validations; with 0, nothing is validated or held out", least=0)
    validation_patches: int = _setting(4096, "the most patches in the validation's sample", least=8)
    seed: int = _setting(0, "decides the first weights, the batches and all randomness", least=0, below=2**63)

    @property
    def last_step(self) -> int:
        assert self.steps is not None, "settled settings have their length in steps"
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

    def handed_on(self) -> dict[str, Any]:
        """As a file that may leave this machine has them: --init, --network and --loss lose their folders."""
        return {name: bare_name(value) if isinstance(value, str) else value for name, value in asdict(self).items()}

    def geometries(self) -> dict[str, bool]:
        """The flags that suit only one geometry, each with whether that is log-polar."""
        found = {} if self.augment == "none" else {f"--augment {self.augment}": self.augment != "cartesian"}
        if self.network is None and self.head in ("fourier", "harmonic", "grid"):
            found[f"--head {self.head}"] = self.head != "grid"
        if self.network is None and self.wrap:
            found["--wrap"] = True
        return found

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
        "fast is Triton, reference is eager PyTorch, and compiled is torch.compile; training on a GPU times them",
        choices=("auto", "fast", "reference", "compiled"),
    )
    recompute: bool = _setting(False, "recompute the fast path's activations to halve its memory; automatic if needed")
    store: str = _setting(
        "auto",
        "keep the patches on the device, in the page cache, or on the disk; auto goes by free memory",
        choices=("auto", "resident", "mapped", "streamed"),
    )
    memory: str | None = _setting(None, "stream a corpus larger than this, such as 8GB", kind=str, metavar="SIZE")
    decoder: str = _setting(
        "auto", "auto takes DALI for LZ4 shards, on a GPU with room for it", choices=("auto", "torch", "dali")
    )
    deterministic: bool = _setting(False, "get bit-identical results on a GPU too, at some cost in speed")
    threads: int | None = _setting(
        None, "CPU threads for torch (default: the job's cores)", kind=int, least=1, below=4096
    )
    extend: bool = _setting(False, "let this run go on to a larger --steps or --epochs")
    checkpoint_every: int = _setting(100, "steps between checkpoints", least=1)
    stall_seconds: float = _setting(60.0, "report a wait of this many seconds, with a stack trace", above=0)
    stall_timeout: float = _setting(1800.0, "exit after a wait of this many seconds; 0 for never", least=0)
    time_limit: str | None = _setting(
        None, "save and exit within this time, such as 4h or 3:50:00", kind=str, metavar="TIME"
    )


DESIGN = "body", "width", "wrap", "blur_pool", "head", "descriptor_length"
"""The settings that shape our network."""

_SMALL_NETWORK = {
    "wrap": True,
    "head": "harmonic",
    "dropout": 0.0,
    "masks": "ignore",
    "augment": "log-polar",
    "loss": "supcon-hard",
    "temperature": 0.1,
    "optimizer": "muon",
}
_TINY = {"body": "tiny", "width": 16, "augment": "log-polar-sharp", "learning_rate": 2e-3, "weight_decay": 0.02}

PRESETS: dict[str, dict[str, Any]] = {
    "recipe": {},
    **PHOTO_PRESETS,
    "tiny": _SMALL_NETWORK | _TINY,
    "compact": _SMALL_NETWORK | {"body": "light", "width": 16},
    "precise": _SMALL_NETWORK | {"body": "deep", "width": 24},
    "blobboards": {"wrap": True, "blur_pool": True, "head": "fourier", "masks": "ignore"},
    "cartesian": {"head": "grid", "augment": "cartesian", "optimizer": "muon"},
    "small": {"identities": 96, "views": 2, "confusers": 32, "steps": 1500, "validate_every": 250},
}

FIELDS: dict[str, Field[Any]] = {setting.name: setting for kind in (Settings, Placement) for setting in fields(kind)}


def add_flags(parser: argparse._ActionsContainer, names: Iterable[str]) -> None:
    """A flag that is not given leaves no attribute, so that it overrides nothing."""
    for name in names:
        rules, default = FIELDS[name].metadata, FIELDS[name].default
        how: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if rules["kind"] is not bool:
            metavar = None if "choices" in rules else {int: "N", float: "X", str: "NAME"}[rules["kind"]]
            how = {"type": rules["kind"], "choices": rules.get("choices"), "metavar": rules.get("metavar", metavar)}
        about = rules["about"] + ("" if default is None or default is False else f" (default: {default})")
        parser.add_argument(flag(name), default=argparse.SUPPRESS, help=about, **how)


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, and one that gives only `epochs` sets aside an earlier one's `steps`."""
    values: dict[str, Any] = {}
    for layer in layers:
        if "epochs" in layer:
            values.pop("steps", None)
        values |= layer
    return values


def seconds_in(time: str | None) -> float | None:
    if time is None:
        return None
    as_slurm_prints = r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)"
    with_units = " ?".join(rf"(?:(\d+(?:\.\d+)?) ?{unit})?" for unit in "dhms")
    match = re.fullmatch(as_slurm_prints, time.strip()) or re.fullmatch(with_units, time.strip().lower())
    counts = [float(count) for count in match.groups("0")] if match else []
    if not any(counts):
        raise PatchmillError(f"--time-limit cannot be {time!r}; write it like 90s, 50m, 3h30m or 1-12:00:00")
    return sum(count * unit for count, unit in zip(counts, (86400, 3600, 60, 1), strict=True))


def flags_for_a_cpu(settings: Settings, log_polar: bool = True) -> str:
    """What trains in minutes there. A network that is the user's choice, and no large one of ours, stays."""
    if settings.body != "recipe" or settings.network or settings.init:
        return "--preset small"
    if log_polar and settings.head != "grid":
        return "--preset tiny --preset small"
    return "--preset cartesian --preset small --body light --width 16"


def check_values(values: Mapping[str, Any]) -> None:
    """Refuse a name that is no setting's, or a value that its setting cannot take."""
    for name, value in values.items():
        if name == "preset":
            raise PatchmillError("there is no setting 'preset'; give --preset on the command line")
        if name not in FIELDS:
            near = difflib.get_close_matches(name.lower(), FIELDS, 1)
            hint = f"did you mean {near[0]}?" if near else "the keys are the flags of `patchmill train`, with no tables"
            raise PatchmillError(f"there is no setting {name!r}; {hint}")
        setting = FIELDS[name]
        if value is not setting.default and (wanted := _objection(value, setting.metadata)):
            raise PatchmillError(f"{flag(name)} must be {wanted}, not {value!r}")


def read_config(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads("\n".join(read_text(path).splitlines()))
        values = {name.replace("-", "_"): value for name, value in table.items()}
        if len(values) < len(table):
            raise PatchmillError("a setting is given twice, once with - and once with _")
        check_values(values)
    except tomllib.TOMLDecodeError as error:
        raise PatchmillError(f"{path} is not valid TOML: {error}") from error
    except PatchmillError as error:
        raise PatchmillError(f"{path}: {error}") from error
    return values

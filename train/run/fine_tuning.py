"""Starting from another run's model: its weights and statistics, with a fresh optimiser and schedule."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.train.network.base import Network
from patchmill.train.network.descriptor_net import DescriptorNet
from patchmill.train.run.checkpoint import choose
from patchmill.train.run.folder import SETTINGS, RunFolder
from patchmill.train.settings import DESIGN, Settings, flag, layered

WEIGHTLESS = "wrap", "blur_pool"
"""These change what a network computes, and leave its weights the same shape."""
OWN = "init", "epochs", "steps", "seed", "window", "validation_patches"
"""Nobody expects these to be inherited."""
FIRST_WEIGHT, FIRST_MEAN = "body.0.conv.weight", "body.0.norm.running_mean"


def inheriting(layers: Sequence[Mapping[str, Any]], out: Path) -> Settings:
    """The settings that `layers` give, with the network of `--init` where they are silent."""
    settings, _ = layered(*layers)
    if settings.init is None:
        return settings
    init = Path(settings.init)
    begun = not init.exists() and (out / SETTINGS).is_file()  # such a run resumes even if `init` has since gone
    theirs = asdict(RunFolder(out).settings() if begun else choose(init, "best").settings)
    return layered({name: theirs[name] for name in (*DESIGN, "masks")}, *layers)[0]


def start_from(init: Path, net: Network, settings: Settings) -> None:
    checkpoint = choose(init, "best")
    theirs, ours = asdict(checkpoint.settings), asdict(settings)
    if (theirs["network"] is None) != (ours["network"] is None):
        remedy = "leave out --network" if ours["network"] else f"give --network, which was {theirs['network']!r} for it"
        raise PatchmillError(f"--init {init} has another kind of network than this run; {remedy}")
    for what, old, new in [
        *((flag(name), theirs[name], ours[name]) for name in DESIGN if name not in WEIGHTLESS and not ours["network"]),
        ("patches of", "{}x{}".format(*checkpoint.corpus["shape"]), "{}x{}".format(*net.size)),
        *[("a channel count of", checkpoint.channels, net.channels)] * (not isinstance(net, DescriptorNet)),
    ]:
        if old != new:
            remedy = f"add {what} {old}, which overrides a preset's" if what[0] == "-" else "use a corpus like its own"
            raise PatchmillError(f"--init {init} has {what} {old}, but this run has {new}; {remedy}")
    if checkpoint.channels != net.channels:
        checkpoint = replace(checkpoint, model=_with_other_channels(checkpoint.model, net.channels))
    checkpoint.fill(net)
    log.info(f"starting from the model of {init}, step {checkpoint.step:,}")
    if changed := [name for name in ours if theirs[name] != ours[name] and name not in OWN]:
        differences = "; ".join(f"{flag(name)} is {ours[name]}, and was {theirs[name]}" for name in changed)
        log.warning(f"--init hands on only its network, so these settings are not inherited: {differences}")


def _with_other_channels(model: dict[str, Tensor], channels: int) -> dict[str, Tensor]:
    """Only the first convolution sees the mask."""
    weight, mean = model[FIRST_WEIGHT], model[FIRST_MEAN]
    if channels == 2:
        log.info("the model knows no masks, so their weights start at 0: it describes wholly valid patches as before")
        return model | {FIRST_WEIGHT: torch.cat([weight, torch.zeros_like(weight)], 1)}
    log.info("the model knows masks, so every pixel is taken as valid: only what it sees at a patch's edges changes")
    return model | {FIRST_WEIGHT: weight[:, :1], FIRST_MEAN: mean - weight[:, 1].sum((1, 2))}

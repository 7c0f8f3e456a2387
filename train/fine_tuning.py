"""A run's first weights: drawn from its seed, or taken with their statistics from the model of `--init`."""

from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.reading import Corpus
from patchmill.pipeline.sampling import chance
from patchmill.train.network.base import Network
from patchmill.train.network.making import check_size, new_network
from patchmill.train.run.checkpoint import Checkpoint, choose
from patchmill.train.settings import DESIGN, Settings, flag
from patchmill.train.user_code import Function

WEIGHTLESS = "wrap", "blur_pool"
"""These change what a network computes, and leave its weights the same shape."""
OWN = "init", "blend", "epochs", "steps", "seed", "window", "validation_patches"
"""Nobody expects these to be inherited."""
FIRST_WEIGHT, FIRST_MEAN = "body.0.conv.weight", "body.0.norm.running_mean"


def open_origin(init: str, corpus: Corpus) -> Checkpoint:
    """The model of `--init`. Its detector may be another: the new model takes that of the new corpus."""
    origin = choose(Path(init), "best")
    origin.kind.check_corpus(f"--init {init}", corpus)
    return origin


def first_network(
    settings: Settings, corpus: Corpus, own: str | Function | None = None, origin: Checkpoint | None = None
) -> Network:
    """`origin` is the model of `--init`."""
    if own is None:
        check_size(settings, corpus.channels, corpus.shape)
    torch.manual_seed(chance.key(settings.seed, "weights"))
    net = new_network(settings, corpus.channels, corpus.shape, own)
    if not any(parameter.requires_grad for parameter in net.parameters()):
        raise PatchmillError(f"--network {settings.network} has no weights to train")
    if origin is not None:
        _start_from(origin, net, settings)
    return net


def first_settings(settings: Settings, origin: Checkpoint) -> Settings:
    """Those under which a run's first weights compute what the model of `--init` does."""
    if settings.network:
        return settings
    return replace(settings, **{name: getattr(origin.settings, name) for name in WEIGHTLESS})


def warn_of_changes(settings: Settings, origin: Checkpoint) -> None:
    theirs, ours = asdict(origin.settings), asdict(settings)
    if changed := [name for name in ours if theirs[name] != ours[name] and name not in OWN]:
        differences = "; ".join(f"{flag(name)} is {ours[name]}, and was {theirs[name]}" for name in changed)
        log.warning(f"--init hands on only its network, so these settings are not inherited: {differences}")


def _start_from(checkpoint: Checkpoint, net: Network, settings: Settings) -> None:
    init, theirs, ours = settings.init, asdict(checkpoint.settings), asdict(settings)
    if (theirs["network"] is None) != (ours["network"] is None):
        remedy = "leave out --network" if ours["network"] else f"give --network, which was {theirs['network']!r} for it"
        raise PatchmillError(f"--init {init} has another kind of network than this run; {remedy}")
    for name in () if settings.network else DESIGN:
        if name not in WEIGHTLESS and theirs[name] != ours[name]:
            raise PatchmillError(f"--init {init} has {flag(name)} {theirs[name]}, but this run has {ours[name]}")
    if checkpoint.channels != net.channels and settings.network is None:
        checkpoint = replace(checkpoint, model=_with_other_channels(checkpoint.model, net.channels))
    checkpoint.fill(net)
    log.info(f"starting from the model of {init}, step {checkpoint.step:,}")


def _with_other_channels(model: dict[str, Tensor], channels: int) -> dict[str, Tensor]:
    """Only the first convolution sees the mask."""
    weight, mean = model[FIRST_WEIGHT], model[FIRST_MEAN]
    if channels == 2:
        log.info("the model knows no masks, so their weights start at 0: it describes wholly valid patches as before")
        return model | {FIRST_WEIGHT: torch.cat([weight, torch.zeros_like(weight)], 1)}
    log.info("the model knows masks, so every pixel is taken as valid: only what it sees at a patch's edges changes")
    return model | {FIRST_WEIGHT: weight[:, :1], FIRST_MEAN: mean - weight[:, 1].sum((1, 2))}

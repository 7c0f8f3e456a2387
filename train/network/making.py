"""The network that a run's settings describe."""

import torch

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import format_bytes, log
from patchmill.pipeline.devices import HOST, free_memory
from patchmill.train.network.base import Network
from patchmill.train.network.descriptor_net import DescriptorNet
from patchmill.train.network.user_net import UserNet
from patchmill.train.settings import DESIGN, Settings, flag
from patchmill.train.user_code import Function, blamed, load, name_of


def new_network(
    settings: Settings, channels: int, shape: tuple[int, int], own: str | Function | None = None
) -> Network:
    """For patches of this many `channels`. `own` is the user's function, or its name, as the user gave it."""
    channels, (height, width) = 1 if settings.masks == "ignore" else channels, shape
    if own is not None:
        ignored = [flag(name) for name in (*DESIGN, "dropout") if getattr(settings, name) != getattr(Settings, name)]
        if ignored:
            log.info(f"--network has its own design, so {', '.join(ignored)} do not apply to it")
        make, name = load("--network", own), f"--network {name_of(own)}"
        with blamed(name):
            module = make(channels, height if height == width else (height, width))
        return UserNet(module, channels, (height, width), name)
    design = {name: getattr(settings, name) for name in DESIGN}
    try:
        return DescriptorNet(channels=channels, size=shape, dropout=settings.dropout, **design)
    except ValueError as error:
        raise PatchmillError(str(error)) from error


def check_size(settings: Settings, channels: int, shape: tuple[int, int]) -> None:
    """Refuse weights that cannot fit, before any are made. Drawing them takes a few times their size."""
    with torch.device("meta"):
        weights = sum(parameter.numel() for parameter in new_network(settings, channels, shape).parameters())
    if 3 * 4 * weights > (free := free_memory(HOST)):
        raise PatchmillError(
            f"this network has {weights:,} weights, which cannot be made in the {format_bytes(free)} of memory that "
            "is free; lower --width or --descriptor-length"
        )

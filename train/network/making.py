"""The network that a run's settings describe: ours, or a user's own module."""

import torch
from torch import Tensor, nn

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import format_bytes, log
from patchmill.pipeline.devices import HOST, free_memory
from patchmill.train.network.base import Network, evaluating
from patchmill.train.network.descriptor_net import DescriptorNet
from patchmill.train.network.operations import unit_length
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


class UserNet(Network):
    """`module` gets the patches as they are stored, and its output is brought to unit length.

    It is tried at once, so that a mistake in it is named as `name`'s before any work is done.
    """

    def __init__(self, module: object, channels: int, size: tuple[int, int], name: str) -> None:
        super().__init__(channels, size)
        if not isinstance(module, nn.Module):
            raise PatchmillError(f"{name} must give a torch.nn.Module, not {type(module).__name__}")
        self.module = module
        like = next((p for p in module.parameters() if p.is_floating_point()), torch.zeros(()))
        patches = torch.zeros(3, channels, *size, dtype=like.dtype, device=like.device)
        with blamed(f"{name}, given patches of shape {(3, channels, *size)},"), evaluating(module), torch.no_grad():
            found = module(patches)  # which also gives lazy layers their weights
        if (
            not isinstance(found, Tensor)
            or found.ndim < 2
            or found.shape[:2].numel() != found.numel()
            or len(found) != 3
        ):
            what = f"shape {tuple(found.shape)}" if isinstance(found, Tensor) else f"a {type(found).__name__}"
            raise PatchmillError(f"{name} must turn 3 patches into descriptors of shape (3, length), but gives {what}")
        self.descriptor_length = found.shape[1]

    def forward(self, patches: Tensor) -> Tensor:
        self.check_input(patches)
        found = self.module(patches).flatten(1)
        return unit_length(found.to(torch.promote_types(found.dtype, torch.float32)))

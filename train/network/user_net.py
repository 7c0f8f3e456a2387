"""A user's own module, made into a network."""

import torch
from torch import Tensor, nn

from patchmill.ingest.base.errors import PatchmillError
from patchmill.train.network.base import Network, evaluating
from patchmill.train.network.operations import unit_length
from patchmill.train.user_code import blamed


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
        with blamed(f"{name}, given patches of shape {(3, channels, *size)},"), evaluating(module), torch.no_grad():
            found = module(like.new_zeros(3, channels, *size))  # which also gives lazy layers their weights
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

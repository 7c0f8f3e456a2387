"""What the trainer asks of any network."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


class Network(nn.Module):
    """Patches (N, `channels`, *`size`) to descriptors (N, `descriptor_length`) of unit length."""

    descriptor_length: int
    trained_on: dict[str, Any] | None = None
    """What its checkpoint says of the corpus, if it came from one."""
    fingerprints: dict[str, str] | None = None
    """Those of its run and of its weights, as `load_model` gave it."""

    def __init__(self, channels: int, size: int | tuple[int, int]) -> None:
        super().__init__()
        self.channels, self.size = channels, (size, size) if isinstance(size, int) else (size[0], size[1])
        self.working_size = self.size
        """What it averages its patches down to. The trainer does that itself, so that it has less to augment."""

    def check_input(self, patches: Tensor) -> None:
        if patches.shape[1:] not in ((self.channels, *self.size), (self.channels, *self.working_size)):
            wanted = ", ".join(map(str, (self.channels, *self.size)))
            raise ValueError(f"this network takes patches of shape (N, {wanted}), not {tuple(patches.shape)}")


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each part has the mode that it had before."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode

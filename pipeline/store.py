"""What a store is: something that brings stored bytes to the device, where they are decoded."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from patchmill.ingest.corpus import Indices
from patchmill.ingest.sample import VALID


@dataclass(frozen=True)
class Parcel:
    """Patches as stored, on the device or on their way there."""

    tensors: list[Tensor]
    """Pixels, ranges and, if the corpus has them, masks."""
    arrived: torch.cuda.Event | None

    def decode(self) -> Tensor:
        """float32 (N, channels, height, width), on the caller's stream."""
        pixels, ranges, *mask = self.tensors
        if self.arrived is not None:
            stream = torch.cuda.current_stream(pixels.device)
            stream.wait_event(self.arrived)
            for tensor in self.tensors:
                tensor.record_stream(stream)
        # A product and then a sum, never fused, so that every device rounds alike.
        values = (pixels * ranges[:, 1, None, None]).add_(ranges[:, 0, None, None])
        return torch.stack([values, mask[0] * (1 / VALID)], 1) if mask else values[:, None]


class Store(Protocol):
    def fetch(self, samples: Indices, views: Indices) -> Parcel:
        """Start bringing these patches. Threads may call this at once."""

    def close(self) -> None: ...

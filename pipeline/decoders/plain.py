"""The plain decoder: a copy on a side stream, and arithmetic on the caller's. The host inflates LZ4."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from patchmill.ingest.corpus.sample import VALID
from patchmill.pipeline.decoders.staging import Staged


@dataclass(frozen=True)
class StoredParcel:
    """Patches stay as small as they are stored until they are asked for."""

    tensors: list[Tensor]
    arrived: torch.cuda.Event | None

    def decode(self) -> Tensor:
        pixels, ranges, *mask = self.tensors
        if self.arrived is not None:
            stream = torch.cuda.current_stream(pixels.device)
            stream.wait_event(self.arrived)
            for tensor in self.tensors:
                tensor.record_stream(stream)
        # A product and then a sum, never fused, so that every device rounds alike.
        values = (pixels * ranges[:, 1, None, None]).add_(ranges[:, 0, None, None])
        return torch.stack([values, mask[0] * (1 / VALID)], 1) if mask else values[:, None]


class TorchDecoder:
    name, takes_blocks = "torch", False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def send(self, staged: Staged) -> StoredParcel:
        # torch recycles a pinned buffer only once its copy has finished.
        return self.aside(lambda: [tensor.to(self.device, non_blocking=True) for tensor in staged.tensors])

    def aside(self, transfer: Callable[[], list[Tensor]]) -> StoredParcel:
        """Run `transfer` on the side stream, where it overlaps with training."""
        if self._stream is None:
            return StoredParcel(transfer(), None)
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            return StoredParcel(transfer(), self._stream.record_event())

    def close(self) -> None:
        pass

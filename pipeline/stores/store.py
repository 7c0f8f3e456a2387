"""What a store is, which gathers stored bytes, and what a decoder is, which makes them floats on the device."""

from collections.abc import Callable, Generator, Iterable
from typing import Protocol, TypeVar

from torch import Tensor

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.threads import default_workers, ordered_map
from patchmill.ingest.corpus.reading import Indices
from patchmill.pipeline.decoders.staging import Staged

Result = TypeVar("Result")


class Parcel(Protocol):
    """Patches on the device, or on their way there."""

    def decode(self) -> Tensor:
        """float32 (N, channels, height, width), ready for the caller's stream. It may be asked for again."""


class Store(Protocol):
    decoder: "Decoder"

    def fetch(self, samples: Indices, views: Indices) -> Parcel:
        """Start bringing these patches. Threads may call this at once."""

    def stream(self, work: Callable[[int], Result], steps: Iterable[int]) -> Generator[Result, None, None]:
        """The `work` of each step, which fetches its patches: in order, and done on threads a few steps ahead."""
        return ordered_map(work, steps, default_workers())

    def close(self) -> None: ...


class Decoder(Protocol):
    """Every decoder gives the same bits: `low + step × pixel` as a product and then a sum, never fused."""

    name: str
    takes_blocks: bool
    """Whether it wants the patches still compressed."""

    def send(self, staged: Staged) -> Parcel:
        """Threads may call this at once. They may drop `staged` afterwards, but not write to it."""

    def close(self) -> None:
        """Parcels already sent stay valid."""


class DecoderError(PatchmillError):
    """A decoder failed on sound bytes, so another may succeed."""

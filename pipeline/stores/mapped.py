"""Patches gathered from the memory-mapped shards, and handed to a decoder. The other stores build on this one."""

from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

import torch

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.ingest.base.threads import default_workers, ordered_map
from patchmill.ingest.corpus.reading import Corpus, Indices
from patchmill.pipeline.stores.decoding import Parcel, TorchDecoder, stage

Result = TypeVar("Result")


class MappedStore:
    """`decoder` is "torch" or "dali". Both give the same bits, so torch takes over if an `optional` DALI fails."""

    def __init__(self, corpus: Corpus, device: torch.device, decoder: str = "torch", optional: bool = False) -> None:
        self.corpus, self.device, self._optional = corpus, device, optional
        self.decoder, self.dali = TorchDecoder(device), None
        if decoder == "dali":
            try:
                from patchmill.pipeline.stores.dali import DaliDecoder

                self.dali = DaliDecoder(corpus.manifest.encoding, device)
            except Exception as error:  # a driver or a library that does not suit it may fail in any way
                self._fall_back(error)

    def fetch(self, samples: Indices, views: Indices) -> Parcel:
        """Start bringing these patches. Threads may call this at once."""
        dali = self.dali
        if dali and len(samples):  # a rank may have no rows, and DALI refuses an empty sample
            staged = stage(self.corpus, samples, views, self.device, dali.takes_blocks)
            try:
                return dali.send(staged)
            except Exception as error:  # it may run out of memory long after its trial
                self._fall_back(error)
        return self.decoder.send(stage(self.corpus, samples, views, self.device))

    def stream(self, work: Callable[[int], Result], steps: Iterable[int]) -> Generator[Result, None, None]:
        """The `work` of each step, which fetches its patches: in order, and done on threads a few steps ahead."""
        return ordered_map(work, steps, default_workers())

    def close(self) -> None:
        """Parcels that have been fetched stay valid."""
        self.dali = None

    def _fall_back(self, error: Exception) -> None:
        cause = f"DALI raised {type(error).__name__}: {error}"
        if not self._optional:
            raise PatchmillError(f"--decoder dali failed; --decoder torch gives the same batches. {cause}") from error
        self.dali = None
        log.warning(f"FALLING BACK to the torch decoder, which gives the same batches: {cause}")

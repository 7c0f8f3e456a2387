"""Patches gathered from the memory-mapped shards into pinned memory, and handed to a decoder."""

import threading

import torch

from patchmill.ingest.corpus.reading import Corpus, Indices
from patchmill.pipeline.decoders.choice import fall_back, open_decoder
from patchmill.pipeline.decoders.staging import stage
from patchmill.pipeline.stores.store import DecoderError, Parcel, Store


class MappedStore(Store):
    """`decoder` is "torch" or "dali". If that is `optional`, torch takes over when it fails."""

    def __init__(self, corpus: Corpus, device: torch.device, decoder: str = "torch", optional: bool = False) -> None:
        self.corpus, self.device, self._optional = corpus, device, optional
        self.decoder = open_decoder(decoder, corpus.manifest.encoding, device, optional)
        self._replacing = threading.Lock()

    def fetch(self, samples: Indices, views: Indices) -> Parcel:
        decoder = self.decoder
        try:
            return decoder.send(stage(self.corpus, samples, views, self.device, decoder.takes_blocks))
        except DecoderError as error:  # DALI may run out of memory long after its trial
            with self._replacing:
                if self.decoder is decoder:
                    self.decoder = fall_back(error, self.device, self._optional)
            decoder.close()
        return self.fetch(samples, views)

    def close(self) -> None:
        self.decoder.close()

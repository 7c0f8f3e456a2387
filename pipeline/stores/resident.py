"""The corpus held in the device's own memory.

It loads in the background. Until it is whole, the same batches come from the shards, so a run starts at once.
"""

import threading
from contextlib import closing

import numpy as np
import torch

from patchmill.ingest.base.progress import format_bytes, log
from patchmill.ingest.base.threads import default_workers, ordered_map
from patchmill.ingest.corpus.reading import Corpus, Indices
from patchmill.pipeline.devices import upload
from patchmill.pipeline.sampling.sampler import patches_of
from patchmill.pipeline.stores.decoding import Parcel, empty_rows, stage
from patchmill.pipeline.stores.mapped import MappedStore

CHUNK_BYTES = 16 * 2**20


def resident_bytes(corpus: Corpus, samples: Indices) -> int:
    return int(corpus.views[samples].sum()) * sum(tensor.nbytes for tensor in empty_rows(corpus.manifest.encoding, 1))


class ResidentStore(MappedStore):
    def __init__(self, corpus: Corpus, device: torch.device, samples: Indices) -> None:
        super().__init__(corpus, device)
        self._samples, views = samples, corpus.views[samples]
        self._first_row = np.zeros(len(corpus), np.int64)
        self._first_row[samples] = np.cumsum(views) - views
        with self.decoder.on_side_stream():  # which uses them, so that freeing them is safe while a copy is under way
            self._tensors = empty_rows(corpus.manifest.encoding, int(views.sum()), device)
        self._loaded = self._closed = False
        self._failure: Exception | None = None
        self._loader = threading.Thread(target=self._load, name="patchmill-resident", daemon=True)
        self._loader.start()

    def fetch(self, samples: Indices, views: Indices) -> Parcel:
        if self._failure is not None:
            raise self._failure
        if not self._loaded:
            return super().fetch(samples, views)
        with self.decoder.on_side_stream():
            rows = upload(torch.from_numpy(self._first_row[samples] + views), self.device)
            return self.decoder.parcel([tensor.index_select(0, rows) for tensor in self._tensors])

    def wait(self) -> None:
        """Return once loading has ended."""
        self._loader.join()

    def close(self) -> None:
        self._closed = True
        self.wait()
        self._loaded, self._tensors = False, []

    def _load(self) -> None:
        count, size = len(self._tensors[0]), sum(tensor.nbytes for tensor in self._tensors)
        chunk = max(1, CHUNK_BYTES * count // size)
        chunks = (np.arange(start, min(start + chunk, count)) for start in range(0, count, chunk))
        try:
            with closing(ordered_map(self._copy, chunks, default_workers())) as copies:
                for _ in copies:
                    if self._closed:
                        return
        except Exception as error:
            self._failure = error
            return
        self._loaded = True  # later selections queue behind the copies, on the same stream
        log.debug(f"{format_bytes(size)} of patches are now resident")

    def _copy(self, rows: Indices) -> None:
        staged = stage(self.corpus, *patches_of(self.corpus, self._samples, rows), self.device)
        with torch.inference_mode(self._tensors[0].is_inference()), self.decoder.on_side_stream():
            for whole, part in zip(self._tensors, staged.tensors, strict=True):
                whole[rows[0] : rows[-1] + 1].copy_(part, non_blocking=True)

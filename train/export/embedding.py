"""Describing every patch of a source or a corpus. Reading, sending, describing and writing all overlap."""

import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchmill.features.model import Model, Shape
from patchmill.ingest.base.durable import atomic_write
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.corpus.reading import Corpus, Indices
from patchmill.ingest.sources.source import Source
from patchmill.train.export.chunks import Chunk, corpus_chunks, source_chunks


def embed_source(model: Model, source: Source, shape: Shape, out: Path, *, resize: bool, skip_bad: bool) -> int:
    """Write a .npy with a row for each patch in the source's order, then one for each confuser. Returns the rows."""
    chunks = source_chunks(source, shape, model.batch_size(shape), _device(model), resize=resize, skip_bad=skip_bad)
    return _embed(model, chunks, sum(part.rows for part in source.parts), model.descriptor_length(shape), out)


def embed_corpus(model: Model, corpus: Corpus, patches: Indices, out: Path) -> int:
    """Write a .npy with a row for each of these rows of `patch_index`. Returns the rows."""
    chunks = corpus_chunks(corpus, patches, model.batch_size(corpus.shape), _device(model))
    return _embed(model, chunks, len(patches), model.descriptor_length(corpus.shape), out)


def _device(model: Model) -> torch.device:
    return torch.device(model.device or "cpu")


class _Described(NamedTuple):
    descriptors: Tensor
    """On the host, once `arrived`."""
    arrived: torch.cuda.Event | None
    chunk: Chunk


def _embed(model: Model, chunks: Generator[Chunk, None, None], rows: int, length: int, out: Path) -> int:
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(out) as file, Progress("describing", rows) as progress, closing(chunks):
        output = _Output(file, rows, length)
        with closing(ordered_map(output.write, _described(model, chunks), 1, ahead=1)) as written:
            for count in written:
                progress.advance(count)
    if output.bad:
        log.warning(f"{output.bad:,} bad patches have descriptors of NaN")
    return rows


def _described(model: Model, chunks: Iterable[Chunk]) -> Iterator[_Described]:
    """This only launches work: nothing here waits for a GPU."""
    for chunk in chunks:
        descriptors = torch.as_tensor(model(chunk.parcel.decode()))
        on_host = descriptors.float().to("cpu", non_blocking=True)  # into pinned memory
        arrived = torch.cuda.current_stream(descriptors.device).record_event() if descriptors.is_cuda else None
        yield _Described(on_host, arrived, chunk)


class _Output:
    """A .npy file whose rows may come in any order."""

    def __init__(self, file: BinaryIO, rows: int, length: int) -> None:
        shape = rows, length
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        file.flush()
        self.file, self.start, self.bad = file, file.tell(), 0
        # A full disk is an error now, where in the midst of writing to a map it would be a crash.
        os.posix_fallocate(file.fileno(), self.start, 4 * rows * length)
        self.mapped = np.memmap(file.name, "<f4", "r+", self.start, shape)

    def write(self, described: _Described) -> int:
        if described.arrived is not None:
            described.arrived.synchronize()
        descriptors, (_, rows, bad) = described.descriptors.numpy(), described.chunk
        descriptors[bad] = np.nan
        self.bad += int(np.count_nonzero(bad))
        if (np.diff(rows) == 1).all():  # a plain write suits a network's file system better, and takes no memory
            self.file.seek(self.start + int(rows[0]) * descriptors[0].nbytes)
            self.file.write(np.ascontiguousarray(descriptors).data)
            self.file.flush()
        else:
            self.mapped[rows] = descriptors
        return len(rows)

"""Describing every patch of a source or a corpus. Reading, sending, describing and writing all overlap."""

import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from patchmill.features.model import Model, Shape
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.labels import CONFUSER
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.threads import default_workers, ordered_map
from patchmill.ingest.corpus.reading import Corpus, Indices
from patchmill.ingest.corpus.sample import VALID, Bytes
from patchmill.ingest.sources.patches import Numbered, as_values, pieces_of, prepare
from patchmill.ingest.sources.source import Part, Source
from patchmill.pipeline.stores.decoding import Parcel, Staged, TorchDecoder
from patchmill.pipeline.stores.mapped import MappedStore

Piece = tuple[NDArray[Any], Bytes | None]
"""The pixels and the masks of consecutive patches."""


def embed_corpus(model: Model, corpus: Corpus, patches: Indices, out: Path) -> int:
    """Make `out` a .npy with a row for each of these rows of `patch_index`. Returns the rows."""
    places, size = np.argsort(patches), model.batch_size(corpus.shape)
    with closing(MappedStore(corpus, torch.device(model.device or "cpu"))) as store:
        chunks = (corpus.locate(patches[places[start : start + size]]) for start in range(0, len(places), size))
        parcels = ordered_map(lambda chunk: store.fetch(*chunk), chunks, default_workers())
        return _embed(model, corpus.shape, parcels, places, [], out)


def embed_source(model: Model, source: Source, shape: Shape, out: Path, *, resize: bool, skip_bad: bool) -> int:
    """Make `out` a .npy with the patches' rows in the source's order, then the confusers'. Returns the rows."""
    bad: list[int] = []

    def read(work: tuple[Part, int, Iterable[Numbered]]) -> list[Piece]:
        (part, start, blocks), pieces = work, []
        for first, block in blocks:
            patches = prepare(block, shape, resize=resize)
            for row, reason in patches.bad.items():
                if not skip_bad:
                    raise PatchmillError(f"{part.locate(first + row)}: {reason}. --skip-bad gives it a row of NaN")
                bad.append(start + first + row)
            pieces.append((patches.pixels, patches.mask))
        return pieces

    confuser = [np.zeros(p.rows, bool) if p.labels is None else p.labels.codes == CONFUSER for p in source.parts]
    places = np.concatenate(confuser).argsort(kind="stable").argsort(kind="stable")
    parts = zip(source.parts, np.cumsum([0, *map(len, confuser)]).tolist(), strict=False)
    unread = ((part, start, blocks) for part, start in parts for blocks in pieces_of(part))
    with closing(ordered_map(read, unread, default_workers())) as pieces:
        chunks = _regrouped(chain.from_iterable(pieces), model.batch_size(shape))
        send = partial(_send, TorchDecoder(torch.device(model.device or "cpu")))
        return _embed(model, shape, ordered_map(send, chunks, default_workers()), places, bad, out)


def _embed(
    model: Model, shape: Shape, parcels: Generator[Parcel, None, None], places: Indices, bad: list[int], out: Path
) -> int:
    """The nth patch to come goes into row `places[n]`. `bad` fills with such numbers as the patches are read."""

    def described() -> Iterator[tuple[Tensor, torch.cuda.Event | None]]:
        """This only launches work: nothing here waits for a GPU."""
        for parcel in parcels:
            descriptors = torch.as_tensor(model(parcel.decode()))
            on_host = descriptors.float().to("cpu", non_blocking=True)  # into pinned memory
            yield on_host, torch.cuda.current_stream(descriptors.device).record_event() if descriptors.is_cuda else None

    def write(chunk: tuple[Tensor, torch.cuda.Event | None]) -> None:
        descriptors, arrived = chunk
        if arrived is not None:
            arrived.synchronize()
        table[places[progress.done : progress.done + len(descriptors)]] = descriptors.numpy()
        progress.advance(len(descriptors))

    with Progress("describing", len(places)) as progress, closing(parcels):
        table = np.lib.format.open_memmap(out, "w+", "<f4", (len(places), model.descriptor_length(shape)))
        with out.open("r+b") as file:  # a full disk is an error now, where amid writing to a map it would be a crash
            os.posix_fallocate(file.fileno(), 0, out.stat().st_size)
        for _ in ordered_map(write, described(), 1, ahead=1):
            pass
        table[places[bad]] = np.nan
    if bad:
        log.warning(f"{len(bad):,} bad patches have descriptors of NaN")
    return len(places)


def _regrouped(pieces: Iterable[Piece], size: int) -> Iterator[list[Piece]]:
    """Chunks of one length whatever the reader's blocks, so that cuDNN plans only once."""
    chunk: list[Piece] = []
    room = size
    for pixels, mask in pieces:
        start = 0
        while start < len(pixels):
            stop = min(start + room, len(pixels))
            chunk.append((pixels[start:stop], None if mask is None else mask[start:stop]))
            start, room = stop, room - (stop - start)
            if not room:
                yield chunk
                chunk, room = [], size
    if chunk:
        yield chunk


def _send(decoder: TorchDecoder, chunk: list[Piece]) -> Parcel:
    """Bytes travel as bytes, and become floats on the device."""
    as_bytes = all(pixels.dtype == np.uint8 for pixels, _ in chunk)
    arrays = [
        [pixels if as_bytes else as_values(pixels) for pixels, _ in chunk],
        [np.full((len(pixels), 2), (0, 1 / 255 if as_bytes else 1), np.float32) for pixels, _ in chunk],
    ]
    if any(mask is not None for _, mask in chunk):
        arrays.append([np.full(pixels.shape, VALID, np.uint8) if mask is None else mask for pixels, mask in chunk])
    return decoder.send(Staged([_joined(some, decoder.device.type == "cuda") for some in arrays]))


def _joined(arrays: list[NDArray[Any]], pinned: bool) -> Tensor:
    """Laid out as the first array is: Julia's patches lie transposed, and the device transposes them back for free."""
    first = arrays[0]
    transposed = first.strides[-2] < first.strides[-1]
    shape = sum(map(len, arrays)), *(first.mT if transposed else first).shape[1:]
    joined = torch.empty(shape, dtype=getattr(torch, first.dtype.name), pin_memory=pinned)
    joined = joined.mT if transposed else joined
    np.concatenate(arrays, out=joined.numpy())
    return joined

"""A whole source or corpus, read once and in sequence, and sent to the device a chunk at a time by threads."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.labels import CONFUSER
from patchmill.ingest.base.threads import default_workers, ordered_map
from patchmill.ingest.corpus.reading import Corpus, Indices
from patchmill.ingest.corpus.sample import VALID, Bytes
from patchmill.ingest.sources.patches import Numbered, as_values, pieces_of, prepare
from patchmill.ingest.sources.source import Part, Source
from patchmill.pipeline.decoders.plain import TorchDecoder
from patchmill.pipeline.decoders.staging import Staged
from patchmill.pipeline.stores.mapped import MappedStore
from patchmill.pipeline.stores.store import Parcel


class Chunk(NamedTuple):
    parcel: Parcel
    rows: Indices
    """Where each patch's descriptor belongs in the output."""
    bad: NDArray[np.bool_]


class _Piece(NamedTuple):
    """Consecutive patches of a source, ready but for being copied into a chunk."""

    pixels: NDArray[Any]
    mask: Bytes | None
    rows: Indices
    bad: NDArray[np.bool_]

    def cut(self, some: slice) -> "_Piece":
        return _Piece(
            self.pixels[some], None if self.mask is None else self.mask[some], self.rows[some], self.bad[some]
        )


def corpus_chunks(corpus: Corpus, patches: Indices, size: int, device: torch.device) -> Generator[Chunk, None, None]:
    """These rows of `patch_index`, fetched in the order in which they are stored."""
    places = np.argsort(patches)
    with closing(MappedStore(corpus, device)) as store:

        def fetch(start: int) -> Chunk:
            rows = places[start : start + size]
            return Chunk(store.fetch(*corpus.locate(patches[rows])), rows, np.zeros(len(rows), bool))

        yield from ordered_map(fetch, range(0, len(patches), size), default_workers())


def source_chunks(
    source: Source, shape: tuple[int, int], size: int, device: torch.device, *, resize: bool, skip_bad: bool
) -> Generator[Chunk, None, None]:
    """Every patch, in chunks of one length whatever the reader's blocks, so that cuDNN plans only once."""

    def read(placed: tuple[Part, Iterable[Numbered], Indices]) -> list[_Piece]:
        part, blocks, places = placed
        ready = []
        for first, block in blocks:
            patches, bad = prepare(block, shape, resize=resize), np.zeros(len(block), bool)
            if patches.bad and not skip_bad:
                row, reason = next(iter(patches.bad.items()))
                raise PatchmillError(f"{part.locate(first + row)}: {reason}. --skip-bad gives it a descriptor of NaN")
            bad[list(patches.bad)] = True
            ready.append(_Piece(patches.pixels, patches.mask, places[first : first + len(block)], bad))
        return ready

    parts = zip(source.parts, _places(source), strict=True)
    unread = ((part, blocks, places) for part, places in parts for blocks in pieces_of(part))
    with closing(ordered_map(read, unread, default_workers())) as pieces:
        groups = _regrouped(chain.from_iterable(pieces), size)
        yield from ordered_map(partial(_send, TorchDecoder(device)), groups, default_workers())


def _places(source: Source) -> list[Indices]:
    """For each part, where its rows go when confusers come last."""
    confuser = [np.zeros(p.rows, bool) if p.labels is None else p.labels.codes == CONFUSER for p in source.parts]
    places = np.concatenate(confuser).argsort(kind="stable").argsort(kind="stable")
    return np.split(places, np.cumsum([part.rows for part in source.parts])[:-1])


def _regrouped(pieces: Iterable[_Piece], size: int) -> Iterator[list[_Piece]]:
    group: list[_Piece] = []
    room = size
    for piece in pieces:
        while len(piece.rows) >= room:
            yield [*group, piece.cut(slice(room))]
            piece, group, room = piece.cut(slice(room, None)), [], size
        if len(piece.rows):
            group.append(piece)
            room -= len(piece.rows)
    if group:
        yield group


def _send(decoder: TorchDecoder, pieces: list[_Piece]) -> Chunk:
    """Bytes travel as bytes, and become floats on the device."""
    pinned, as_bytes = decoder.device.type == "cuda", all(piece.pixels.dtype == np.uint8 for piece in pieces)
    pixels = _joined([piece.pixels if as_bytes else as_values(piece.pixels) for piece in pieces], pinned)
    tensors = [pixels, _joined([np.full((len(pixels), 2), (0, 1 / 255 if as_bytes else 1), np.float32)], pinned)]
    if any(piece.mask is not None for piece in pieces):
        masks = [np.full(p.pixels.shape, VALID, np.uint8) if p.mask is None else p.mask for p in pieces]
        tensors.append(_joined(masks, pinned))
    rows, bad = np.concatenate([piece.rows for piece in pieces]), np.concatenate([piece.bad for piece in pieces])
    return Chunk(decoder.send(Staged(tensors)), rows, bad)


def _joined(arrays: list[NDArray[Any]], pinned: bool) -> Tensor:
    """Laid out as the first array is: Julia's patches lie transposed, and the device transposes them back for free."""
    first = arrays[0]
    transposed = first.strides[-2] < first.strides[-1]
    shape = sum(map(len, arrays)), *(first.mT if transposed else first).shape[1:]
    joined = torch.empty(shape, dtype=getattr(torch, first.dtype.name), pin_memory=pinned)
    joined = joined.mT if transposed else joined
    np.concatenate(arrays, out=joined.numpy())
    return joined

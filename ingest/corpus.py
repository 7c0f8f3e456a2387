"""A corpus, open for reading. No sample's bytes are handed out before their checksum has been found right."""

import json
import os
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from patchmill.ingest.errors import DamagedCorpusError, PatchmillError
from patchmill.ingest.index import MEMBERS, checksum, map_file, read_table
from patchmill.ingest.manifest import Manifest
from patchmill.ingest.sample import VALID, Bytes, Sample, decode, extents, inflate, label_from_json
from patchmill.ingest.source import Label

Indices = NDArray[np.int64]


class Rows(NamedTuple):
    """Patches as stored: pixels, each one's (low, step), and masks if the corpus has any."""

    pixels: NDArray[Any]
    range: NDArray[np.float32]
    mask: Bytes | None


class Corpus:
    """A sequence of samples, each an identity or a block of confusers, in the order of the shards.

    `manifest` opens the corpus as it was when that manifest was current.
    """

    def __init__(self, path: str | os.PathLike[str], *, manifest: Manifest | None = None) -> None:
        self.path = Path(path)
        self.manifest = manifest = manifest or Manifest.of_corpus(self.path)
        self.shape, self.channels = manifest.encoding.shape, manifest.encoding.channels
        self.log_polar, self.fingerprint = manifest.encoding.log_polar, manifest.fingerprint
        self.splits = manifest.splits
        """For each split, its counts of `patches`, `identities` and `confusers`."""

        for shard in manifest.shards:
            tar, size = self.path / shard.tar, manifest.files[shard.tar].size
            if not tar.is_file() or tar.stat().st_size != size:
                raise self._damage(f"{tar} is missing" if not tar.is_file() else f"{tar} should have {size:,} bytes")
        tables = [self._table(shard.sample_index) for shard in manifest.shards]
        self.index: pa.Table = pa.concat_tables(tables)
        """A row for each sample."""
        self.views: Indices = self.index["views"].to_numpy()
        """How many patches each sample has."""

        self._shard_of = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
        self._at = {n: self.index[n].to_numpy() for n in ("offset", "size", *(f"{m}_offset" for m in MEMBERS))}
        self._checksums = self.index["checksum"].to_numpy()
        self._verified = np.zeros(len(self), bool)
        self._tars: dict[int, Bytes] = {}

    def __len__(self) -> int:
        return len(self.views)

    def __getitem__(self, sample: int) -> Sample:
        self._verify(sample)
        stored = self._stored(sample)
        return decode(stored, next(extents(stored)), self.manifest.encoding)

    def __iter__(self) -> Iterator[Sample]:
        return (self[sample] for sample in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Corpus, manifest=self.manifest), (self.path,)

    def identities(self, split: str | None = None) -> Indices:
        """The samples that are identities, in one split or in all."""
        return self._select(split, confusers=False)

    def confuser_blocks(self, split: str | None = None) -> Indices:
        """The samples that are blocks of confusers, in one split or in all."""
        return self._select(split, confusers=True)

    def label(self, sample: int) -> Label | None:
        return label_from_json(json.loads(self.index["label"][int(sample)].as_py() or "null"))

    @cached_property
    def patch_index(self) -> pa.Table:
        """A row for each patch, sample after sample."""
        return pa.concat_tables([self._table(shard.patch_index) for shard in self.manifest.shards])

    @cached_property
    def first_patch(self) -> Indices:
        """Each sample's first row in `patch_index`."""
        return np.cumsum(self.views) - self.views

    def locate(self, patches: Indices) -> tuple[Indices, Indices]:
        """The sample and the view of each of these rows of `patch_index`."""
        samples = np.searchsorted(self.first_patch, patches, "right") - 1
        return samples, patches - self.first_patch[samples]

    def gather(self, samples: Indices, views: Indices, out: Rows | None = None) -> Rows:
        """View `views[i]` of sample `samples[i]`, for each i. Threads may call this at once."""
        if np.any((views < 0) | (views >= self.views[samples])):
            raise IndexError("a view that its sample does not have")
        if out is None:
            shape = (len(samples), *self.shape)
            mask = np.empty(shape, np.uint8) if self.channels == 2 else None
            out = Rows(np.empty(shape, self.manifest.encoding.pixels), np.empty((len(samples), 2), np.float32), mask)
        for sample in np.unique(samples[~self._verified[samples]]):
            self._verify(sample)
        for shard, rows in groups(self._shard_of[samples]):
            self._gather_shard(self._tar(shard), samples[rows], views[rows], rows, out)
        return out

    def _gather_shard(self, tar: Bytes, samples: Indices, views: Indices, rows: Indices, out: Rows) -> None:
        _copy_rows(tar, self._at["range_offset"][samples], views, out.range, rows)
        if self.manifest.encoding.codec is None:
            _copy_rows(tar, self._at["pixels_offset"][samples], views, out.pixels, rows)
        else:
            for sample, among in groups(samples):
                sizes = np.frombuffer(tar.data, "<u4", self.views[sample], self._at["sizes_offset"][sample])
                inflated = np.empty((len(among), *self.shape), out.pixels.dtype)
                inflate(tar[self._at["pixels_offset"][sample] :], sizes, views[among], inflated)
                out.pixels[rows[among]] = inflated
        if out.mask is not None:
            starts = self._at["mask_offset"][samples]
            stored = starts >= 0
            out.mask[rows[~stored]] = VALID
            _copy_rows(tar, starts[stored], views[stored], out.mask, rows[stored])

    def _select(self, split: str | None, confusers: bool) -> Indices:
        if split is not None and split not in self.splits:
            raise PatchmillError(f"{self.path} has no split {split!r}; it has {', '.join(self.splits)}")
        wanted = [split in (None, shard.split) and bool(shard.confusers) == confusers for shard in self.manifest.shards]
        return np.flatnonzero(np.array(wanted)[self._shard_of])

    def _table(self, name: str) -> pa.Table:
        return read_table(self.path / name, self.manifest.files[name])

    def _tar(self, shard: int) -> Bytes:
        if shard not in self._tars:
            self._tars[shard] = map_file(self.path / self.manifest.shards[shard].tar)
        return self._tars[shard]

    def _stored(self, sample: int) -> Bytes:
        """Just the bytes that the sample's checksum covers: its neighbour's header may be damaged."""
        start = self._at["offset"][sample]
        return self._tar(self._shard_of[sample])[start : start + self._at["size"][sample]]

    def _verify(self, sample: int) -> None:
        if self._verified[sample]:
            return
        if checksum(self._stored(sample)) != self._checksums[sample]:
            label, shard = self.label(sample), self._shard_of[sample]
            what = "a block of confusers" if label is None else f"identity {label!r}"
            raise self._damage(f"{self.path / self.manifest.shards[shard].tar}: {what} fails its checksum")
        self._verified[sample] = True

    def _damage(self, what: str) -> DamagedCorpusError:
        return DamagedCorpusError(
            f"{what}. `patchmill verify {self.path}` lists the damage; restore those files or ingest again"
        )


def groups(keys: NDArray[Any]) -> Iterator[tuple[int, Indices]]:
    """Each distinct key, with the positions that hold it, in order."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


def _copy_rows(tar: Bytes, starts: Indices, views: Indices, out: NDArray[Any], rows: Indices) -> None:
    """Seen as rows that begin at every byte, a tar serves patches of any size in one indexing."""
    size = out[0].nbytes
    every_row = np.ndarray((len(tar) - size + 1, size), np.uint8, tar.data, strides=(1, 1))
    out.reshape(len(out), -1).view(np.uint8)[rows] = every_row[starts + views * size]

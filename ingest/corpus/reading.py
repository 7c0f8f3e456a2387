"""A corpus, open for reading. No sample's bytes are handed out before their checksum has been found right."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from patchmill.ingest.base.checksums import FileEntry, checksum, map_file
from patchmill.ingest.base.errors import DamagedCorpusError, PatchmillError
from patchmill.ingest.base.labels import Label
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.base.url import Url, place_of
from patchmill.ingest.corpus.files import LocalFolder, folder_at, table_from
from patchmill.ingest.corpus.gather import Indices as Indices
from patchmill.ingest.corpus.gather import Picks
from patchmill.ingest.corpus.gather import Rows as Rows
from patchmill.ingest.corpus.lz4_blocks import block_bound
from patchmill.ingest.corpus.manifest import Manifest
from patchmill.ingest.corpus.sample import MEMBERS, Bytes, Sample, decode, extents, label_from_json

INDEXES_AT_ONCE = 16
"""From a URL."""


class Corpus:
    """A sequence of samples, each an identity or a block of confusers, in the order of the shards.

    `path` is a folder or a URL. `manifest` opens the corpus as it was when that manifest was current.
    """

    def __init__(self, path: str | os.PathLike[str], *, manifest: Manifest | None = None) -> None:
        self.path = place_of(path)
        self.remote, self.location = isinstance(self.path, Url), str(self.path.absolute())
        self.manifest = manifest = manifest or Manifest.of_corpus(self.path)
        self.folder = folder_at(self.path, manifest.files)
        self.shape, self.channels = manifest.encoding.shape, manifest.encoding.channels
        self.log_polar, self.fingerprint = manifest.encoding.log_polar, manifest.fingerprint
        self.radii = manifest.encoding.radii
        """The inner and the outer radius in blob sigmas, or None. The inner one of Cartesian patches is 0."""
        self.detector = manifest.detector
        """The one at whose keypoints `cut` took the patches, or None if all were ingested."""
        self.has_references = any(shard.references for shard in manifest.shards)
        self.has_angles = any(shard.angles for shard in manifest.shards)
        self.splits = manifest.splits
        """For each split, its counts of `patches`, `identities` and `confusers`."""

        for shard in () if self.remote else manifest.shards:
            self._stamp(shard.tar)
        tables = self._tables([shard.sample_index for shard in manifest.shards])
        self.index: pa.Table = pa.concat_tables(tables)
        """A row for each sample."""
        self.views: Indices = self.index["views"].to_numpy()
        """How many patches each sample has."""

        self.shard_of = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
        """Each sample's position in `manifest.shards`."""
        columns = ("offset", "size", "views", *(f"{member}_offset" for member in MEMBERS))
        self._at = {name: self.index[name].to_numpy() for name in columns}
        self._checksums = self.index["checksum"].to_numpy()
        self._verified = np.zeros(len(self), bool)
        self._maps: dict[int, tuple[object, Bytes]] = {}
        self._doubts = 0
        self._tar_of: Callable[[int], Bytes] | None = None

    def __len__(self) -> int:
        return len(self.views)

    def __getitem__(self, sample: int) -> Sample:
        tar = self._tar(int(self.shard_of[sample]))
        self._verify(sample, tar)
        stored = self._stored(sample, tar)
        if self.remote or self._tar_of is not None:  # a view would keep the shard in the cache, or outlive its buffer
            stored = stored.copy()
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
        tables = self._tables([shard.patch_index for shard in self.manifest.shards])
        return pa.concat_tables(tables, promote_options="default")  # `reference` and `angle` are optional

    @cached_property
    def first_patch(self) -> Indices:
        """Each sample's first row in `patch_index`."""
        return np.cumsum(self.views) - self.views

    def locate(self, patches: Indices) -> tuple[Indices, Indices]:
        """The sample and the view of each of these rows of `patch_index`."""
        samples = np.searchsorted(self.first_patch, patches, "right") - 1
        return samples, patches - self.first_patch[samples]

    def is_reference(self, samples: Indices, views: Indices) -> NDArray[np.bool_]:
        """Whether view `views[i]` of sample `samples[i]` shows the board's own rendering, for each i."""
        return self._is_reference[self._patches(samples, views)]

    def angles_of(self, samples: Indices, views: Indices) -> NDArray[np.float32]:
        """The obliquity of each of these views in radians. It is NaN where unknown, as for references and confusers."""
        return self._angles[self._patches(samples, views)]

    @cached_property
    def reference_view(self) -> Indices:
        """Each sample's first view that is a reference, or -1."""
        samples, views = self.locate(np.flatnonzero(self._is_reference))
        samples, firsts = np.unique(samples, return_index=True)
        found = np.full(len(self), -1)
        found[samples] = views[firsts]
        return found

    def gather(self, samples: Indices, views: Indices, out: Rows | None = None) -> Rows:
        """View `views[i]` of sample `samples[i]`, for each i. Threads may call this at once."""
        if out is None:
            shape = (len(samples), *self.shape)
            mask = np.empty(shape, np.uint8) if self.channels == 2 else None
            out = Rows(np.empty(shape, self.manifest.encoding.pixels), np.empty((len(samples), 2), np.float32), mask)
        for picks in self._picks(samples, views):
            picks.copy_ranges_and_masks(out)
            if self.manifest.encoding.codec is None:
                picks.copy_pixels(out.pixels)
            else:
                picks.inflate_pixels(out.pixels)
        return out

    def gather_blocks(self, samples: Indices, views: Indices, blocks: Bytes, out: Rows) -> Indices:
        """Like `gather`, but patch i stays compressed, at the start of the i-th equal part of `blocks`.

        Returns the blocks' sizes. `out.pixels` is left alone.
        """
        stride = len(blocks) // max(1, len(samples))
        if self.manifest.encoding.codec != "lz4" or stride < block_bound(self.manifest.encoding.patch_bytes):
            raise ValueError("blocks come from an lz4 corpus, and each needs room for the largest that LZ4 can make")
        slots = blocks[: len(samples) * stride].reshape(len(samples), stride)
        sizes = np.empty(len(samples), np.int64)
        for picks in self._picks(samples, views):
            picks.copy_ranges_and_masks(out)
            sizes[picks.rows] = picks.copy_blocks(slots)
        return sizes

    def shard_size(self, shard: int) -> int:
        return self.manifest.files[self._tar_name(shard)].size

    def read_shard(self, shard: int, into: Bytes) -> None:
        """Read a whole tar, in sequence, into the start of `into`. `served_from` checks samples as they are used."""
        name, size = self._tar_name(shard), self.shard_size(shard)
        if len(into) < size:
            raise ValueError(f"a buffer of {len(into):,} bytes for a shard of {size:,}")
        if not self.remote:
            self._stamp(name)
        with self.folder.open(name) as file:
            if file.readinto(into[:size].data) < size:  # type: ignore[attr-defined]
                raise self.damage(f"{self.path / name} should have {size:,} bytes")

    def served_from(self, tar_of: Callable[[int], Bytes]) -> "Corpus":
        """This corpus, with each shard's bytes asked of `tar_of` whenever they are needed. See `distrust`."""
        served = object.__new__(Corpus)  # `copy` would go by `__reduce__`, and open the corpus again
        vars(served).update(vars(self), _tar_of=tar_of, _verified=np.zeros(len(self), bool))
        return served

    def excerpt(self, samples: Indices) -> "Corpus":
        """This corpus, for reading only `samples`. At a URL, a few samples are fetched without their shards."""
        folder = self.folder
        if isinstance(folder, LocalFolder):
            return self
        spans = defaultdict(list)
        for sample in np.unique(samples):
            entry = FileEntry(int(self._at["size"][sample]), f"{self._checksums[sample]:016x}")
            spans[self._tar_name(self.shard_of[sample])].append((int(self._at["offset"][sample]), entry))
        copies = folder.sparse_copies(spans)

        def tar_of(shard: int) -> Bytes:
            name = self._tar_name(shard)
            return copies[name] if name in copies else folder.map(name)

        return self.served_from(tar_of) if copies else self

    def distrust(self, shard: int) -> None:
        """Have a shard's samples checked again, because its bytes have been read anew."""
        self._verified[self.shard_of == shard] = False
        self._doubts += 1

    @cached_property
    def _is_reference(self) -> NDArray[np.bool_]:
        return self._patch_column("reference", np.False_, stored=self.has_references)

    @cached_property
    def _angles(self) -> NDArray[np.float32]:
        return self._patch_column("angle", np.float32("nan"), stored=self.has_angles)

    def _patch_column(self, name: str, default: np.generic, stored: bool) -> NDArray[Any]:
        if not stored:
            return np.broadcast_to(default, int(self.views.sum()))
        return np.asarray(self.patch_index[name].fill_null(default))

    def _patches(self, samples: Indices, views: Indices) -> Indices:
        self._check_views(samples, views)
        return self.first_patch[samples] + views

    def _check_views(self, samples: Indices, views: Indices) -> None:
        if np.any((views < 0) | (views >= self.views[samples])):
            raise IndexError("a view that its sample does not have")

    def _picks(self, samples: Indices, views: Indices) -> Iterator[Picks]:
        self._check_views(samples, views)
        if not isinstance(self.folder, LocalFolder) and self._tar_of is None:
            self.folder.fetch_together([self._tar_name(shard) for shard in np.unique(self.shard_of[samples])])
        # A batch touches every shard, so all that can be is worked out once and only sliced for each.
        rows = np.argsort(self.shard_of[samples].astype(np.min_scalar_type(len(self.manifest.shards))), kind="stable")
        samples, views = samples[rows], views[rows]
        shards, doubts, unverified = self.shard_of[samples], self._doubts, not self._verified[samples].all()
        ranges = self._at["range_offset"][samples] + views * 8
        pixels = self._at["pixels_offset"][samples] + views * self.manifest.encoding.patch_bytes
        for first, stop in pairwise([*np.flatnonzero(np.diff(shards, prepend=-1)).tolist(), len(rows)]):
            tar, some = self._tar(int(shards[first])), slice(first, stop)
            for sample in np.unique(samples[some]) if unverified or self._doubts != doubts else ():
                self._verify(sample, tar)
            yield Picks(tar, self._at, samples[some], views[some], rows[some], ranges[some], pixels[some])

    def _select(self, split: str | None, confusers: bool) -> Indices:
        if split is not None and split not in self.splits:
            raise PatchmillError(f"{self.path} has no split {split!r}; it has {', '.join(self.splits)}")
        wanted = [split in (None, shard.split) and bool(shard.confusers) == confusers for shard in self.manifest.shards]
        return np.flatnonzero(np.array(wanted)[self.shard_of])

    def _tables(self, names: list[str]) -> list[pa.Table]:
        read = self.folder.read
        files = ordered_map(read, names, INDEXES_AT_ONCE, len(names)) if self.remote else map(read, names)
        return [table_from(data) for data in files]

    def _tar_name(self, shard: int) -> str:
        return self.manifest.shards[shard].tar

    def _stamp(self, name: str) -> tuple[int, ...]:
        """What changes whenever a local tar is written to or replaced. A missing or cut one is refused."""
        try:
            found = os.stat(f"{self.location}/{name}")  # noqa: PTH116 (once a shard and a batch)
        except FileNotFoundError:
            raise self.damage(f"{self.path / name} is missing") from None
        if found.st_size != (size := self.manifest.files[name].size):
            raise self.damage(f"{self.path / name} should have {size:,} bytes")
        return found.st_ino, found.st_mtime_ns, found.st_ctime_ns

    def _tar(self, shard: int) -> Bytes:
        if self._tar_of is not None:
            return self._tar_of(shard)[: self.shard_size(shard)]
        name = self._tar_name(shard)
        if not isinstance(self.folder, LocalFolder):
            return self.folder.map(name)  # not kept, since the cache cannot evict what is mapped
        # Touching a mapping past the end of its file is SIGBUS, so the file is looked at before each use.
        stamp, mapped = self._stamp(name), self._maps.get(shard)
        if mapped is None or mapped[0] != stamp:
            data = map_file(Path(self.location, name))
            if mapped:
                self.distrust(shard)
            self._maps[shard] = mapped = stamp, data
        return mapped[1]

    def _stored(self, sample: int, tar: Bytes) -> Bytes:
        """Just the bytes that the sample's checksum covers: its neighbour's header may be damaged."""
        start = self._at["offset"][sample]
        return tar[start : start + self._at["size"][sample]]

    def _verify(self, sample: int, tar: Bytes) -> None:
        if self._verified[sample]:
            return
        if checksum(self._stored(sample, tar)) != self._checksums[sample]:
            label, tar_name = self.label(sample), self._tar_name(self.shard_of[sample])
            what = "a block of confusers" if label is None else f"identity {label!r}"
            raise self.damage(f"{self.path / tar_name}: {what} fails its checksum")
        self._verified[sample] = True

    def damage(self, what: str) -> DamagedCorpusError:
        return DamagedCorpusError(
            f"{what}. `patchmill verify {self.path}` lists the damage; restore those files or ingest again"
        )


def groups(keys: NDArray[Any]) -> Iterator[tuple[int, Indices]]:
    """Each distinct key, with the positions that hold it, in order."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)

"""One sample of a shard, an identity or a block of confusers, and its members in the tar.

The tar is written with `tarfile`'s headers and not with `webdataset.TarWriter`: importing webdataset imports torch.
"""

import json
import math
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.checksums import Bytes as Bytes
from patchmill.ingest.base.labels import Label, board_of
from patchmill.ingest.corpus.lz4_blocks import compress, inflate
from patchmill.ingest.corpus.manifest import Encoding

ALIGNMENT = 4096
"""Pixels and masks start at multiples of this, so a shard of 64×64 patches maps as one array of rows."""

MEMBERS = ("pixels", "range", "mask", "sizes")
"""Those whose offsets the index of samples holds."""

VALID = 255
END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)


class Origin(NamedTuple):
    """Where some consecutive views came from."""

    source: int
    """A position in the manifest's `sources`."""
    file: str
    key: str
    """What in the file: an array, a column, a tar's member, or the image that a list names."""
    rows: list[int]


@dataclass(frozen=True, kw_only=True)
class Sample:
    """The views of one identity, or a block of confusers, as stored."""

    key: str
    label: Label | None
    """None for confusers."""
    split: str
    scope: int | None
    """The source within which alone the label names this identity; None where it does so in all."""
    pixels: NDArray[Any]
    range: NDArray[np.float32]
    mask: Bytes | None
    origins: list[Origin]
    is_reference: NDArray[np.bool_]
    """For each view, whether it shows the board's own rendering."""
    angles: NDArray[np.float32]
    """Each view's obliquity in radians, or NaN."""

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def board(self) -> str | None:
        return board_of(self.label)

    @property
    def patches(self) -> NDArray[np.float32]:
        """The views' values: (views, height, width)."""
        return dequantise(self.pixels, self.range)

    def followed_by(self, more: "Sample") -> "Sample":
        masks = [np.full(s.pixels.shape, VALID, np.uint8) if s.mask is None else s.mask for s in (self, more)]
        return replace(
            more,
            pixels=np.concatenate([self.pixels, more.pixels]),
            range=np.concatenate([self.range, more.range]),
            mask=None if self.mask is None and more.mask is None else np.concatenate(masks),
            origins=self.origins + more.origins,
            is_reference=np.concatenate([self.is_reference, more.is_reference]),
            angles=np.concatenate([self.angles, more.angles]),
        )


def dequantise(pixels: NDArray[Any], ranges: NDArray[np.float32]) -> NDArray[np.float32]:
    values: NDArray[np.float32] = ranges[:, 0, None, None] + ranges[:, 1, None, None] * pixels.astype(np.float32)
    return values


def label_from_json(value: Any) -> Label | None:
    label: Label | None = tuple(value) if isinstance(value, list) else value
    return label


def _npy(array: NDArray[Any], start: int = 0, alignment: int = 64) -> list[Any]:
    """A .npy file that will lie at `start`, with its header padded until the data is aligned."""
    text = f"{{'descr': '{array.dtype.str}', 'fortran_order': False, 'shape': {array.shape}, }}"
    length = len(text) + 1 + -(start + 10 + len(text) + 1) % alignment
    header = b"\x93NUMPY\x01\x00" + length.to_bytes(2, "little") + text.ljust(length - 1).encode() + b"\n"
    return [header, np.ascontiguousarray(array).data.cast("B")]


@lru_cache(maxsize=1024)
def _blank_header(name: str, size: int) -> tuple[bytes, int]:
    member = tarfile.TarInfo(name)
    member.size = size
    header = member.tobuf(tarfile.USTAR_FORMAT)
    return header, int(header[148:154], 8)


def _tar_header(key: str, suffix: str, size: int) -> bytes:
    """`tarfile` takes 15 µs over a header, as long as ingest does over a patch. Reusing one of its own takes 1 µs."""
    blank, total = _blank_header(f"{'0' * len(key)}.{suffix}", size)
    total += sum(key.encode()) - ord("0") * len(key)
    return key.encode() + blank[len(key) : 148] + b"%06o" % total + blank[154:]


def _about(sample: Sample) -> dict[str, object]:
    about: dict[str, object] = {
        "identity": sample.label,
        "split": sample.split,
        "scope": sample.scope,
        "origins": sample.origins,
    }
    if sample.is_reference.any():
        about["references"] = np.flatnonzero(sample.is_reference).tolist()
    if not np.isnan(sample.angles).all():
        about["angles"] = [None if math.isnan(angle) else angle for angle in sample.angles.tolist()]
    return about


def encode(sample: Sample, offset: int, codec: str | None) -> bytes:
    """The bytes of `sample`, for its place at `offset` in a tar."""
    buffers: list[Any] = []

    def add(suffix: str, content: list[Any]) -> None:
        size = sum(map(len, content))
        buffers.extend([_tar_header(sample.key, suffix, size), *content, bytes(-size % tarfile.BLOCKSIZE)])

    def add_aligned(suffix: str, array: NDArray[Any]) -> None:
        add(suffix, _npy(array, offset + sum(map(len, buffers)) + tarfile.BLOCKSIZE, ALIGNMENT))

    add("json", [json.dumps(_about(sample), separators=(",", ":")).encode()])
    add("range.npy", _npy(sample.range))
    if codec is None:
        add_aligned("pixels.npy", sample.pixels)
    else:
        blocks = compress(sample.pixels)
        add("sizes.npy", _npy(np.array([len(block) for block in blocks], "<u4")))
        add("pixels.lz4", blocks)
    if sample.mask is not None:
        add_aligned("mask.npy", sample.mask)
    return b"".join(buffers)


@dataclass
class Extent:
    """Where a sample lies in its tar: the whole of it, and each member's content, past any .npy header."""

    key: str
    start: int
    stop: int
    members: dict[str, slice]
    files: list[tuple[str, int, int]]
    """Each member's suffix, and the offset and size of all its content."""


def extents(tar: Bytes) -> Iterator[Extent]:
    """Walk a tar that we wrote, or some samples of one, whose checksum is known to be right.

    `tarfile` takes 14 µs to parse a header and this takes 0.7, three to five times for each sample that is read.
    """
    data, at, extent = tar.data, 0, None
    while at < len(data) and data[at]:
        key, suffix = bytes(data[at : at + 100]).rstrip(b"\0").decode().split(".", 1)
        if extent is None or extent.key != key:
            if extent is not None:
                yield extent
            extent = Extent(key, at, at, {}, [])
        content, size = at + tarfile.BLOCKSIZE, int(bytes(data[at + 124 : at + 135]), 8)
        header = 10 + int.from_bytes(data[content + 8 : content + 10], "little") if suffix.endswith(".npy") else 0
        extent.members[suffix.split(".")[0]] = slice(content + header, content + size)
        extent.files.append((suffix, content, size))
        at = extent.stop = content + size + -size % tarfile.BLOCKSIZE
    if extent is not None:
        yield extent


def decode(tar: Bytes, extent: Extent, encoding: Encoding) -> Sample:
    """The sample at `extent`. Its arrays are views of `tar`, unless they were compressed."""
    members = {name: tar[place] for name, place in extent.members.items()}
    about = json.loads(members["json"].tobytes())
    ranges = members["range"].view(np.float32).reshape(-1, 2)
    shape = (len(ranges), *encoding.shape)
    if encoding.codec is None:
        pixels = members["pixels"].view(encoding.pixels).reshape(shape)
    else:
        sizes = members["sizes"].view("<u4").astype(np.int64)
        starts = extent.members["pixels"].start + np.cumsum(sizes) - sizes
        pixels = inflate(tar, starts, sizes, encoding.patch_bytes).view(encoding.pixels).reshape(shape)
    is_reference, angles = np.zeros(len(ranges), bool), np.empty(len(ranges), np.float32)
    is_reference[about.get("references", [])], angles[:] = True, about.get("angles", np.nan)
    return Sample(
        key=extent.key,
        label=label_from_json(about["identity"]),
        split=about["split"],
        scope=about["scope"],
        pixels=pixels,
        range=ranges,
        mask=members["mask"].reshape(shape) if "mask" in members else None,
        origins=[Origin(*origin) for origin in about["origins"]],
        is_reference=is_reference,
        angles=angles,
    )

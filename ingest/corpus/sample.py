"""One sample of a shard, an identity or a block of confusers, and its members in the tar."""

import json
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.checksums import Bytes as Bytes
from patchmill.ingest.base.labels import Label, board_of
from patchmill.ingest.corpus.lz4_blocks import inflate
from patchmill.ingest.corpus.manifest import Encoding

ALIGNMENT = 4096
"""Pixels and masks start at multiples of this, so a shard of 64×64 patches maps as one array of rows."""

MEMBERS = ("pixels", "range", "mask", "sizes")
"""Those whose offsets the index of samples holds."""

VALID = 255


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


def dequantise(pixels: NDArray[Any], ranges: NDArray[np.float32]) -> NDArray[np.float32]:
    values: NDArray[np.float32] = ranges[:, 0, None, None] + ranges[:, 1, None, None] * pixels.astype(np.float32)
    return values


def label_from_json(value: Any) -> Label | None:
    label: Label | None = tuple(value) if isinstance(value, list) else value
    return label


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

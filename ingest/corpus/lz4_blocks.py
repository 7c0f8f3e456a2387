"""Raw LZ4 blocks, one a patch, with no frame or size prefix: what nvCOMP and DALI's `inflate` take."""

from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

FRAME_MAGIC = b"\x04\x22\x4d\x18"
INDEPENDENT_BLOCKS = 0x60
BLOCK_LIMITS = {4: 2**16, 5: 2**18, 6: 2**20, 7: 2**22}
"""A frame's codes for the size of its largest block."""


def block_bound(patch_bytes: int) -> int:
    """The most that a patch's block can take."""
    return patch_bytes + patch_bytes // 255 + 16


def compress(patches: NDArray[Any]) -> list[bytes]:
    codec = pa.Codec("lz4_raw")
    return [codec.compress(patch.tobytes(), asbytes=True) for patch in patches]


def inflate(tar: NDArray[np.uint8], starts: NDArray[Any], sizes: NDArray[Any], patch_bytes: int) -> NDArray[np.uint8]:
    """The patches whose blocks lie at `starts`, as rows of bytes.

    A call a block would cost more than the decompression, and trade the GIL back and forth, so they go as one frame.
    """
    if (header := _frame_header(patch_bytes)) is None:
        blocks = zip(starts, starts + sizes, strict=True)
        return np.stack([np.asarray(pa.decompress(tar[a:b], patch_bytes, "lz4_raw")).view(np.uint8) for a, b in blocks])
    # Each block is taken with the four bytes before it, which become its length.
    spans = pa.LargeListViewArray.from_arrays(starts - 4, sizes + 4, pa.array(tar)).flatten().to_numpy()
    frame = np.concatenate([header, spans, np.zeros(4, np.uint8)])
    lengths = np.ndarray(len(frame) - 3, "<u4", frame.data, strides=(1,))
    lengths[len(header) + np.cumsum(sizes + 4) - (sizes + 4)] = sizes
    return np.frombuffer(pa.decompress(frame, len(starts) * patch_bytes, "lz4"), np.uint8).reshape(-1, patch_bytes)


@cache
def _frame_header(patch_bytes: int) -> NDArray[np.uint8] | None:
    """None for patches too large for any frame."""
    for code, limit in BLOCK_LIMITS.items():
        if block_bound(patch_bytes) <= limit:
            descriptor = bytes([INDEPENDENT_BLOCKS, code << 4])
            return np.frombuffer(FRAME_MAGIC + descriptor + xxhash.xxh32_digest(descriptor)[2:3], np.uint8)
    return None

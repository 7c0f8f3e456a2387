"""The files that `bench ingest` reads: both of the first users' layouts, at any size, filled with noise."""

import zlib
from pathlib import Path

import h5py
import numpy as np

SIDE = 64
CHUNK_BYTES = 4 * 2**20
CONFUSER_SHARE = 0.165
"""As in the first users' corpus: 709k of 4.3M rows."""
BLOBS_A_BOARD, CLIPS_A_BOARD = 256, 16
FRAMES, BLOBS_A_FRAME, CONFUSERS_A_CLIP = 4, 100, 80
DISTINCT_PATCHES = 256


def write_shuffled(path: Path, rows: int, views: int, side: int) -> int:
    """An HDF5 file of float32, with each identity's rows scattered through it. Returns the rows written."""
    rng = np.random.default_rng(0)
    identities = max(1, round(rows * (1 - CONFUSER_SHARE) / views))
    confusers = round(rows * CONFUSER_SHARE)
    boards, blobs = np.divmod(rng.permutation(identities * views) // views, BLOBS_A_BOARD)
    # Nothing that ingest does depends on what the pixels show, so one chunk of noise serves throughout.
    noise = rng.random((max(1, CHUNK_BYTES // (4 * side * side)), 1, side, side), np.float32)
    with h5py.File(path, "w") as file:
        names = np.array([f"{board:03x}" for board in range(boards.max() + 1)], h5py.string_dtype())
        file["board_uid"] = names[boards]
        file["blob_id"] = blobs.astype(np.int32) + 1
        for key, count in ("patches", len(boards)), ("confusers", confusers):
            stack = file.create_dataset(key, (count, 1, side, side), np.float32)
            for start in range(0, count, len(noise)):
                noise[:, 0, :2] = rng.random((len(noise), 2, side), np.float32)  # no two patches are equal
                stack[start : start + len(noise)] = noise[: count - start]
    return len(boards) + confusers


def write_tracks(path: Path, rows: int) -> int:
    """A `.tracks` file of about `rows`, with a deflated chunk for each patch and mask. Returns the rows written."""
    rng = np.random.default_rng(0)
    # Deflating takes longer than all that is measured, so a few chunks serve throughout.
    edges = rng.integers(SIDE // 2, 2 * SIDE, (DISTINCT_PATCHES, 1, 1))
    masks = np.broadcast_to(np.arange(SIDE)[:, None] < edges, (DISTINCT_PATCHES, SIDE, SIDE)).astype(np.float32)
    stacks = {"patches": rng.random(masks.shape, np.float32), "masks": masks}
    chunks = {key: [zlib.compress(values.tobytes(), 4) for values in stack] for key, stack in stacks.items()}

    def fill(group: h5py.Group, count: int) -> int:
        for key, pool in chunks.items():
            stack = group.create_dataset(key, (count, SIDE, SIDE), "f4", chunks=(1, SIDE, SIDE), compression="gzip")
            for row, chunk in enumerate(rng.integers(len(pool), size=count).tolist()):
                stack.id.write_direct_chunk((row, 0, 0), pool[chunk])
        return count

    written, sequences = 0, 0
    with h5py.File(path, "w") as file:
        while written < rows:
            board, clip = divmod(sequences, 1 + CLIPS_A_BOARD)  # a board's references come before its clips
            sequence = file.create_group(f"sequences/clip_{clip}_{board:03x}" if clip else f"sequences/{board:03x}")
            sequence.attrs["is_anchor"] = np.uint8(not clip)
            tracks = sequence.create_group("tracks")
            tracks.attrs.update(patch_type="logpolar", scale=96.0)
            blobs = np.arange(BLOBS_A_BOARD)
            if clip:
                blobs = np.sort(rng.permutation(blobs)[:BLOBS_A_FRAME]).repeat(FRAMES)
                frames = 30 * np.arange(FRAMES)
                tracks.update(frame_id=np.tile(frames, BLOBS_A_FRAME), homography_frame_ids=frames)
                tracks["view_angles"] = rng.uniform(0, 1.4, FRAMES)
                written += fill(sequence.create_group("untracked"), CONFUSERS_A_CLIP)
            tracks["track_id"] = (board * BLOBS_A_BOARD + 1 + blobs).astype(np.int32)
            written += fill(tracks, len(blobs))
            sequences += 1
    return written

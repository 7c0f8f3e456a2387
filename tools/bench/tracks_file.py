"""A `.tracks` file in the users' layout, of any size: many sequences, and a deflated chunk for each patch and mask."""

import zlib
from pathlib import Path

import h5py
import numpy as np

SIDE = 64
BLOBS_A_BOARD, CLIPS_A_BOARD = 256, 16
FRAMES, BLOBS_A_FRAME, CONFUSERS_A_CLIP = 4, 100, 80
DISTINCT_PATCHES = 256


def write_tracks(path: Path, rows: int) -> int:
    """Boards, each with its references and then its clips, until there are about `rows`. Returns the rows written."""
    rng, written, sequences = np.random.default_rng(0), 0, 0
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

    with h5py.File(path, "w") as file:
        while written < rows:
            board, clip = divmod(sequences, 1 + CLIPS_A_BOARD)
            sequence = file.create_group(f"sequences/clip_{clip}_{board:03x}" if clip else f"sequences/{board:03x}")
            sequence.attrs["is_anchor"], tracks = np.uint8(not clip), sequence.create_group("tracks")
            tracks.attrs.update(patch_type="logpolar", scale=96.0)
            blobs = np.arange(BLOBS_A_BOARD)
            if clip:
                blobs, frames = np.sort(rng.permutation(blobs)[:BLOBS_A_FRAME]).repeat(FRAMES), 30 * np.arange(FRAMES)
                tracks.update(frame_id=np.tile(frames, BLOBS_A_FRAME), homography_frame_ids=frames)
                tracks["view_angles"] = rng.uniform(0, 1.4, FRAMES)
                written += fill(sequence.create_group("untracked"), CONFUSERS_A_CLIP)
            tracks["track_id"] = (board * BLOBS_A_BOARD + 1 + blobs).astype(np.int32)
            written, sequences = written + fill(tracks, len(blobs)), sequences + 1
    return written


def read_with_h5py(path: Path) -> None:
    """Every array, whole, and nothing done with it."""
    with h5py.File(path) as file:
        for sequence in file["sequences"].values():
            for group in sequence.values():
                for array in group.values():
                    array[()]

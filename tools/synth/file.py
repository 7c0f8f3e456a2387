"""A synthetic source as an HDF5 file, in the layout that Julia writes, whose last axis is the angle for h5py."""

from functools import partial
from pathlib import Path

import h5py
import numpy as np

from patchmill.ingest.base.hdf5_writing import writing_hdf5
from patchmill.ingest.base.outputs import FOREIGN, Output
from patchmill.ingest.base.progress import Progress
from patchmill.ingest.sources.source import Block, Source
from patchmill.tools.synth.blobs import SIDE

MADE_BY = "patchmill_synth"
"""The attribute that holds the flags with which the file was rendered."""
KEYS = {"board_uid", "blob_id", "patches", "confusers"}


def flags_for(identities: int, views: int, confusers: int, seed: int, hard: bool = False) -> str:
    return f"--identities {identities} --views {views} --confusers {confusers} --seed {seed}" + " --hard" * hard


def flags_in(path: Path) -> str | None:
    """None for a file that `synth` did not write, or that has been added to."""
    if not h5py.is_hdf5(path):
        return None
    with h5py.File(path, locking=False) as file:
        return file.attrs.get(MADE_BY) if set(file) <= KEYS else None


def hdf5_output(path: Path, flags: str, overwrite: bool = False) -> Output:
    def loss(old: Path) -> str | None:
        if (theirs := flags_in(old)) is None:
            return FOREIGN
        return None if theirs == flags else f"holds the patches of {theirs}"

    return Output(path, loss, overwrite)


def write_hdf5(source: Source, flags: str, out: Output) -> None:
    total = sum(part.rows for part in source.parts)
    with out.partial() as path, writing_hdf5(path) as apply, Progress("rendering", total) as progress:
        apply(partial(_begin, source, flags))
        for part in source.parts:
            row = 0
            for block in part.read(0):
                assert isinstance(block, Block)
                apply(partial(_write_block, part.key, row, block))
                row += len(block)
                progress.advance(len(block))


def _begin(source: Source, flags: str, file: h5py.File) -> None:
    labels = source.parts[0].labels
    assert labels is not None
    boards, blobs = zip(*(label for label in labels.values if isinstance(label, tuple)), strict=True)
    file.attrs[MADE_BY] = flags
    file.create_dataset("board_uid", data=np.array(boards, object)[labels.codes], dtype=h5py.string_dtype())
    file["blob_id"] = np.array(blobs, np.int32)[labels.codes]
    for part in source.parts:
        file.create_dataset(part.key, (part.rows, SIDE, SIDE), np.float32)


def _write_block(key: str, row: int, block: Block, file: h5py.File) -> None:
    file[key][row : row + len(block)] = block.pixels.transpose(0, 2, 1)

"""Describing every patch of a source."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from patchmill.ingest.durable import atomic_write
from patchmill.ingest.errors import PatchmillError
from patchmill.ingest.patches import blocks_of, prepare
from patchmill.ingest.progress import Progress, log
from patchmill.ingest.sample import VALID
from patchmill.ingest.source import CONFUSER, Source
from patchmill.train.engine import Engine
from patchmill.train.network import DESCRIPTOR_LENGTH
from patchmill.train.scoring import chunk_size, describe, notice_masks


def embed(engine: Engine, source: Source, out: Path, *, resize: bool, skip_bad: bool) -> int:
    """Write a .npy with a row for each patch in the source's order, then one for each confuser. Returns the rows."""
    notice_masks(engine, any(part.masked for part in source.parts))
    confuser = np.concatenate(
        [np.zeros(p.rows, bool) if p.labels is None else p.labels.codes == CONFUSER for p in source.parts]
    )
    row_bytes, first = 4 * DESCRIPTOR_LENGTH, 0
    with atomic_write(out) as file, Progress("describing", len(confuser)) as progress:
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(confuser), DESCRIPTOR_LENGTH)}
        np.lib.format.write_array_header_1_0(file, header)
        ends = [file.tell(), file.tell() + int(np.count_nonzero(~confuser)) * row_bytes]
        for patches, bad in _chunks(source, engine, resize, skip_bad):
            descriptors = describe(engine, torch.from_numpy(patches).to(engine.device)).cpu().numpy()
            descriptors[bad] = np.nan
            for kind in 0, 1:
                file.seek(ends[kind])
                ends[kind] += file.write(descriptors[confuser[first : first + len(patches)] == kind].tobytes())
            first += len(patches)
            progress.advance(len(patches))
    return len(confuser)


def _chunks(
    source: Source, engine: Engine, resize: bool, skip_bad: bool
) -> Iterator[tuple[NDArray[np.float32], NDArray[np.bool_]]]:
    """The source in chunks of one length, whatever its blocks', and which rows are bad. The buffers are reused."""
    size, held, skipped = chunk_size(engine), 0, 0
    chunk, bad = np.empty((size, 2, *engine.net.size), np.float32), np.zeros(size, bool)
    for part in source.parts:
        for first, block in blocks_of(part):
            patches = prepare(block, engine.net.size, resize=resize)
            if patches.bad and not skip_bad:
                row, reason = next(iter(patches.bad.items()))
                raise PatchmillError(
                    f"{part.locate(first + row)}: {reason}. --skip-bad gives such rows NaN descriptors"
                )
            skipped += len(patches.bad)
            for row, values in enumerate(patches.values):
                chunk[held, 0], bad[held] = values, row in patches.bad
                chunk[held, 1] = 1 if patches.mask is None else patches.mask[row] / VALID
                held = (held + 1) % size
                if held == 0:
                    yield chunk, bad
    if held:
        yield chunk[:held], bad[:held]
    if skipped:
        log.warning(f"{skipped:,} bad patches have descriptors of NaN")

"""Using a trained model: scoring it on a corpus, and describing every patch of a source."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from patchmill.ingest.corpus import Corpus
from patchmill.ingest.durable import atomic_write
from patchmill.ingest.errors import PatchmillError
from patchmill.ingest.patches import blocks_of, prepare
from patchmill.ingest.progress import Progress, log
from patchmill.ingest.sample import VALID
from patchmill.ingest.source import CONFUSER, Source
from patchmill.train.checkpoint import Checkpoint
from patchmill.train.division import Judges, judges_of_split, validation_judges
from patchmill.train.engine import Engine, choose_engine, start_device
from patchmill.train.network import DESCRIPTOR_LENGTH
from patchmill.train.scoring import Examination, Scores, chunk_size, describe
from patchmill.train.settings import Placement
from patchmill.train.watchdog import Watchdog


def engine_of(checkpoint: Checkpoint, placement: Placement, watchdog: Watchdog) -> Engine:
    return choose_engine(checkpoint.network(), start_device(placement), placement, watchdog)


def judges_for(checkpoint: Checkpoint, corpus: Corpus, split: str) -> Judges:
    """A split; for "val" on the corpus that the run trained on, whatever it validated on."""
    if corpus.shape != tuple(checkpoint.corpus["shape"]):
        sides = "x".join(map(str, checkpoint.corpus["shape"]))
        raise PatchmillError(f"the model takes {sides} patches, unlike {corpus.path}'s; ingest with --size {sides}")
    own = checkpoint.settings.validate_every and corpus.fingerprint == checkpoint.corpus["fingerprint"]
    if split == "val" and own and (judges := validation_judges(corpus)) is not None:
        return judges
    if split not in corpus.splits:
        raise PatchmillError(
            f"{corpus.path} has no split {split!r}; choose with --split from {', '.join(corpus.splits)}"
        )
    return judges_of_split(corpus, split)


def evaluate(engine: Engine, corpus: Corpus, judges: Judges, patches: int) -> tuple[Scores, dict[str, int]]:
    """The scores on a fixed sample of at most `patches`, and that sample's counts."""
    _notice_masks(engine, corpus.channels == 2)
    draw = judges.sample(corpus, patches)
    with Progress("describing", len(draw.labels)) as progress:
        scores = Examination(corpus, draw, engine, chunk_size(engine)).scores(progress)
    known = draw.labels[draw.labels != CONFUSER]
    return scores, {"patches": len(known), "identities": len(set(known)), "confusers": len(draw.labels) - len(known)}


def embed(engine: Engine, source: Source, out: Path, *, resize: bool, skip_bad: bool) -> int:
    """Write a .npy with a row for each patch in the source's order, then one for each confuser. Returns the rows."""
    _notice_masks(engine, any(part.masked for part in source.parts))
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


def _notice_masks(engine: Engine, masked: bool) -> None:
    if masked and engine.net.channels == 1:
        log.warning("the model was trained without masks, so these patches' masks are ignored")

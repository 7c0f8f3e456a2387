"""Ingest's first pass: read the sources once, in sequence, and file each quantised row under its shard.

A shard's spill holds its rows in the order of reading, so the plan fixes every row's place. Each record carries a
checksum that is keyed by its row. The spills are thus their own journal: after a kill, a full disk or a power cut,
the first row that fails its checksum is where to carry on.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.allocation import reuse_freed_memory
from patchmill.ingest.base.checksums import map_file
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.page_cache import write_buffers
from patchmill.ingest.base.progress import Progress, log
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.build.plan import Plan
from patchmill.ingest.build.quantise import Records, largest_value, quantise, record_type
from patchmill.ingest.build.repeats import Contents
from patchmill.ingest.corpus.index import patch_digests, row_digests
from patchmill.ingest.corpus.reading import Indices, groups
from patchmill.ingest.corpus.sample import Bytes
from patchmill.ingest.sources.patches import ROWS_AT_ONCE, Numbered, pieces_of, prepare
from patchmill.ingest.sources.source import BadRows, Block, Part

FLUSH_BYTES = 16 * 2**20
PIECES_AHEAD = 4


class _Placed(NamedTuple):
    """A piece of a part, with where that part starts among all rows."""

    part: Part
    first: int
    blocks: Iterable[Numbered]


class _Quantised(NamedTuple):
    start: int
    records: Records
    skipped: dict[int, str]


class _Batch(NamedTuple):
    """Consecutive records that are written together, with the rows found bad meanwhile."""

    start: int
    rows: list[Bytes]
    skipped: dict[int, str]


class Spill:
    def __init__(self, folder: Path, plan: Plan, shards: Iterable[int], *, noting: bool = False) -> None:
        """`shards` are those still to be written; the rows of the others are passed over."""
        count = len(plan.rows) if noting else 0
        self.contents = Contents(np.zeros(count, np.uint64), np.zeros(count, bool), np.zeros(count, bool))
        """If `noting`, what `fill` has found each row to hold."""
        self.reasons: dict[int, str] = {}
        """Why `fill` has found each bad row to be so."""
        self.folder, self.plan, self.record = folder, plan, record_type(plan.encoding)
        rows = plan.rows_by_shard()
        self.rows = {shard: rows[shard] for shard in shards}

    def path(self, shard: int) -> Path:
        return self.folder / f"{shard:05}.spill"

    def records(self, shard: int) -> Records:
        path = self.path(shard)
        data = map_file(path) if path.exists() else np.empty(0, np.uint8)
        count = min(len(data) // self.record.itemsize, len(self.rows[shard]))
        return data[: count * self.record.itemsize].view(self.record)

    def fill(self, *, resize: bool, skip_bad: bool, workers: int) -> None:
        """Spill every row that is still missing."""
        start, total = self._first_missing_row(), len(self.plan.rows)
        if start:
            log.info(f"carrying on from row {start:,} of {total:,}")
        reuse_freed_memory()
        quantised = partial(self._quantised, resize=resize, skip_bad=skip_bad)

        def work(piece: _Placed) -> list[_Quantised]:
            return [quantised(piece.part, piece.first, row, block) for row, block in piece.blocks]

        # Reading, quantising and writing each have their own threads, so that the source's disk never waits.
        with (
            Progress("reading", total, done=start) as progress,
            closing(ordered_map(work, self._pieces(start), workers, ahead=PIECES_AHEAD)) as pieces,
            closing(ordered_map(self._write, _batches(chain.from_iterable(pieces), start), 1)) as written,
        ):
            for stop in written:
                progress.advance(stop - start)
                start = stop
        self.reasons = self._noted_as_skipped()
        if len(self.contents.bad):
            self.contents.bad[list(self.reasons)] = True

    def clear(self) -> None:
        for path in self.folder / "skipped", *self.folder.glob("*.spill"):
            path.unlink(missing_ok=True)

    def _pieces(self, start: int) -> Iterator[_Placed]:
        for first, (_, _, part) in zip(self.plan.rows.starts.tolist(), self.plan.rows.parts, strict=False):
            if self.plan.repeats is not None and self.plan.repeats[first : first + part.rows].all():
                continue
            for blocks in pieces_of(part, max(0, start - first)):
                yield _Placed(part, first, blocks)

    def _quantised(
        self, part: Part, first: int, row: int, block: Block | BadRows, *, resize: bool, skip_bad: bool
    ) -> _Quantised:
        encoding = self.plan.encoding
        patches = prepare(block, encoding.shape, resize=resize, largest=largest_value(encoding))
        if patches.bad and not skip_bad:
            bad, reason = next(iter(patches.bad.items()))
            raise PatchmillError(f"{part.locate(row + bad)}: {reason}. Mend it, or leave it out with --skip-bad")
        records = quantise(patches, encoding)
        start = first + row
        records["checksum"] = _checksums(records, range(start, start + len(records)))
        self._note_contents(slice(start, start + len(records)), records)
        if isinstance(block, BadRows) and block.spoils_part:
            return _Quantised(start, records, dict.fromkeys(range(first, first + part.rows), block.reason))
        return _Quantised(start, records, {start + bad: reason for bad, reason in patches.bad.items()})

    def _note_contents(self, rows: Indices | slice, records: Records) -> None:
        if len(self.contents.digests):
            self.contents.digests[rows] = patch_digests(records["pixels"], records["range"])
            self.contents.flat[rows] = records["low"] == records["high"]

    def _note_skipped(self, skipped: dict[int, str]) -> None:
        if skipped:
            rows = defaultdict(list)  # millions of rows may share one reason
            for row, reason in skipped.items():
                rows[reason].append(row)
            with (self.folder / "skipped").open("a") as file:
                file.write("\n" + json.dumps(rows))
                file.flush()
                os.fsync(file.fileno())

    def _noted_as_skipped(self) -> dict[int, str]:
        path = self.folder / "skipped"
        found: dict[int, str] = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError):  # a torn line's rows were never spilled, so they were read and noted again
                found.update((row, reason) for reason, rows in json.loads(line).items() for row in rows)
        return found

    def _write(self, batch: _Batch) -> int:
        start, rows, skipped = batch
        self._note_skipped(skipped)
        for shard, among in groups(self.plan.shard_of_sample[self.plan.sample_of_row[start : start + len(rows)]]):
            if shard in self.rows:
                offset = int(np.searchsorted(self.rows[shard], start)) * self.record.itemsize
                _write_rows(self.path(shard), offset, [rows[row] for row in among.tolist()])
        return start + len(rows)

    def _first_missing_row(self) -> int:
        first = 0 if len(self.contents.digests) and not self.rows else len(self.plan.rows)
        for shard, rows in self.rows.items():
            records = self.records(shard)
            wrong = np.flatnonzero(records["checksum"] != _checksums(records, map(int, rows[: len(records)])))
            whole = wrong[0] if len(wrong) else len(records)
            self._note_contents(rows[:whole], records[:whole])
            if whole < len(rows):
                first = min(first, int(rows[whole]))
        return first


def _batches(blocks: Iterable[_Quantised], start: int) -> Iterator[_Batch]:
    batch = _Batch(start, [], {})
    for first, records, skipped in blocks:
        if first != batch.start + len(batch.rows):
            yield batch
            batch = _Batch(first, [], {})
        batch.rows.extend(_as_bytes(records))
        batch.skipped.update(skipped)
        if len(batch.rows) >= min(FLUSH_BYTES / records.itemsize, ROWS_AT_ONCE):
            yield batch
            batch = _Batch(batch.start + len(batch.rows), [], {})
    yield batch


def _write_rows(path: Path, offset: int, rows: list[Bytes]) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        write_buffers(descriptor, offset, rows)
    finally:
        os.close(descriptor)


def _as_bytes(records: Records) -> Bytes:
    return records.view(np.uint8).reshape(len(records), records.itemsize)


def _checksums(records: Records, positions: Iterable[int]) -> NDArray[np.uint64]:
    return np.fromiter(row_digests(_as_bytes(records)[:, 8:], positions), np.uint64, len(records))

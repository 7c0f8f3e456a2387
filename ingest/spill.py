"""Ingest's first pass: read the sources once, in sequence, and file each quantised row under its shard.

A shard's spill holds its rows in the order of reading, so the plan fixes every row's place. Each record carries a
checksum that is keyed by its row. The spills are thus their own journal: after a kill, a full disk or a power cut,
the first row that fails its checksum is where to carry on.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from patchmill.ingest.corpus import groups
from patchmill.ingest.errors import PatchmillError
from patchmill.ingest.index import map_file
from patchmill.ingest.patches import blocks_of, prepare
from patchmill.ingest.plan import Plan
from patchmill.ingest.progress import Progress, log
from patchmill.ingest.quantise import Records, largest_value, quantise, record_type
from patchmill.ingest.source import BadRows, Block, Part
from patchmill.ingest.threads import ordered_map

FLUSH_BYTES = 16 * 2**20


class Spill:
    def __init__(self, folder: Path, plan: Plan, shards: Iterable[int]) -> None:
        """`shards` are those still to be written; the rows of the others are passed over."""
        self.folder, self.plan, self.record = folder, plan, record_type(plan.encoding)
        rows = plan.rows_by_shard()
        self.rows = {shard: rows[shard] for shard in shards}

    def path(self, shard: int) -> Path:
        return self.folder / f"{shard:05}.spill"

    def records(self, shard: int) -> Records:
        path = self.path(shard)
        data = map_file(path) if path.exists() else np.empty(0, np.uint8)
        return data[: len(data) - len(data) % self.record.itemsize].view(self.record)

    def fill(self, *, resize: bool, skip_bad: bool, workers: int) -> None:
        start, total = self._first_missing_row(), len(self.plan.rows)
        if start:
            log.info(f"carrying on from row {start:,} of {total:,}")
        encoding = self.plan.encoding

        def work(item: tuple[int, Part, int, Block | BadRows]) -> tuple[Records, dict[int, str]]:
            position, part, row, block = item
            patches = prepare(block, encoding.shape, resize=resize, largest=largest_value(encoding))
            if patches.bad and not skip_bad:
                first, reason = next(iter(patches.bad.items()))
                raise PatchmillError(f"{part.locate(row + first)}: {reason}. Mend it, or leave it out with --skip-bad")
            records = quantise(patches, encoding)
            records["checksum"] = _checksums(records, range(position, position + len(records)))
            return records, {position + bad: reason for bad, reason in patches.bad.items()}

        held: list[Records] = []
        with (
            Progress("reading", total, done=start) as progress,
            closing(ordered_map(work, self._blocks(start), workers)) as results,
        ):
            for records, skipped in results:
                self._note_skipped(skipped)
                held.append(records)
                progress.advance(len(records))
                if (progress.done - start) * self.record.itemsize >= FLUSH_BYTES or progress.done == total:
                    self._write(start, np.concatenate([_as_bytes(records) for records in held]))
                    start, held = progress.done, []

    def skipped(self) -> dict[int, str]:
        """The reason for each row that was left out."""
        path, found = self.folder / "skipped", {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError):  # a torn line's rows were never spilled, so they were read and noted again
                found.update(json.loads(line))
        return dict(sorted(found.items()))

    def _blocks(self, start: int) -> Iterator[tuple[int, Part, int, Block | BadRows]]:
        for first, (_, _, part) in zip(self.plan.rows.starts.tolist(), self.plan.rows.parts, strict=False):
            for row, block in blocks_of(part, max(0, start - first)):
                yield first + row, part, row, block

    def _note_skipped(self, skipped: dict[int, str]) -> None:
        if skipped:
            with (self.folder / "skipped").open("a") as file:
                file.write("\n" + json.dumps(list(skipped.items())))
                file.flush()
                os.fsync(file.fileno())

    def _write(self, start: int, rows: np.ndarray[Any, Any]) -> None:
        for shard, among in groups(self.plan.shard_of_sample[self.plan.sample_of_row[start : start + len(rows)]]):
            if shard in self.rows:
                with open(os.open(self.path(shard), os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                    file.seek(int(np.searchsorted(self.rows[shard], start)) * self.record.itemsize)
                    file.write(rows[among].data)

    def _first_missing_row(self) -> int:
        first = len(self.plan.rows)
        for shard, rows in self.rows.items():
            records = self.records(shard)
            wrong = np.flatnonzero(records["checksum"] != _checksums(records, rows[: len(records)].tolist()))
            whole = wrong[0] if len(wrong) else len(records)
            if whole < len(rows):
                first = min(first, int(rows[whole]))
        return first


def _as_bytes(records: Records) -> np.ndarray[Any, Any]:
    """NumPy copies plain rows of bytes at once, but records field by field."""
    return records.view(np.uint8).reshape(len(records), records.itemsize)


def _checksums(records: Records, positions: Iterable[int]) -> np.ndarray[Any, Any]:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, _as_bytes(records)[:, 8:], positions), np.uint64, len(records))

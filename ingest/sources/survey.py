"""A first look at a source, before any of it is written: its labels and its first few patches."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import xxhash
from numpy.typing import NDArray

from patchmill.ingest.base.errors import AmbiguousSourceError
from patchmill.ingest.base.labels import last_field, plain_label
from patchmill.ingest.sources.geometry import Look, look_of
from patchmill.ingest.sources.patches import blocks_of, prepare
from patchmill.ingest.sources.source import ReadOptions, Source

TRANSPOSED = "the patches look log-polar with the angle along the columns; swap h and w in --axes"

GLIMPSE = 256
"""How many patches are looked at."""


def commonest_shape(sources: Sequence[Source]) -> tuple[int, int]:
    rows: Counter[tuple[int, int]] = Counter()
    for source in sources:
        for part in source.parts:
            rows[part.shape] += part.rows
    return rows.most_common(1)[0][0]


@dataclass(frozen=True)
class Survey:
    source: Source
    patches: int
    identities: int
    confusers: int
    span: tuple[float, float] | None
    look: Look
    signature: str
    unlabelled: int = 0
    """Bad rows that the labels already show. They count as neither patches nor confusers."""

    def report(self) -> list[str]:
        source, size = self.source, "×".join(map(str, commonest_shape([self.source])))
        lines = [
            f"{source.path}: {source.format}, {self.patches:,} patches of {self.identities:,} identities, "
            f"{self.confusers:,} confusers",
            *source.reading,
        ]
        if not any(size in line for line in source.reading):
            lines.append(f"patches are {size}")
        if self.span is not None:
            lines.append(f"the first patches' values span {self.span[0]:.4g} to {self.span[1]:.4g}")
        return [lines[0], *(f"  {line}" for line in lines[1:])]

    def check_axes(self, options: ReadOptions) -> None:
        """Transposed patches would train and be described without a sign, only worse."""
        if self.look == "transposed" and not options.axes:
            raise AmbiguousSourceError(
                f"{self.source.path}: {TRANSPOSED}, as in --axes nwh. If they are right as they are, give --axes "
                "in the order that `patchmill inspect` shows"
            )

    def warnings(self) -> list[str]:
        found = [f"left out {what}" for what in self.source.left_out]
        found += dict.fromkeys(warning for part in self.source.parts for warning in part.warnings)
        if self.unlabelled:
            found.append(f"{self.unlabelled:,} rows lack a label or a split, and cannot be ingested")
        if self.look == "transposed":
            found.append(TRANSPOSED)
        if self.look == "cartesian" and self.source.log_polar:
            found.append(
                "this layout holds log-polar patches, but these do not wrap around the angle; "
                "if they are square crops, correct their patch_type, or without one say --geometry cartesian"
            )
        return [f"{self.source.path}: {warning}" for warning in found]


def survey(source: Source) -> Survey:
    first = _first_patches(source)
    signature = xxhash.xxh3_64(first.tobytes())
    labels: set[object] = set()
    confusers = unlabelled = 0
    for part in source.parts:
        if part.labels is not None:
            # A file of tracks is the same source whether or not its ids were read with their boards.
            values = map(last_field, part.labels.values) if part.global_ids else part.labels.values
            signature.update(ascii(list(values)).encode() + part.labels.codes.tobytes())
            labels.update(map(plain_label, part.labels.values))
            confusers += part.labels.confuser_count
            unlabelled += part.labels.missing
    return Survey(
        source=source,
        patches=sum(part.rows for part in source.parts) - confusers - unlabelled,
        identities=len(labels),
        confusers=confusers,
        span=(float(first.min()), float(first.max())) if len(first) else None,
        look=look_of(first),
        signature=signature.hexdigest(),
        unlabelled=unlabelled,
    )


def _first_patches(source: Source) -> NDArray[np.float32]:
    shape = commonest_shape([source])
    wanted = min(GLIMPSE, max(8, 2**22 // (shape[0] * shape[1])))
    found = [np.empty((0, *shape), np.float32)]
    for _, block in islice((block for part in source.parts for block in blocks_of(part)), GLIMPSE):
        patches = prepare(block, shape)
        found.append(np.delete(patches.values, list(patches.bad), 0))
        if sum(map(len, found)) >= wanted:
            break
    return np.ascontiguousarray(np.concatenate(found)[:wanted])

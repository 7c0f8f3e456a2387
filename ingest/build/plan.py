"""Where every row goes: into which sample, in which shard. The labels alone decide it, before pixels are read."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, groupby

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.labels import CONFUSER
from patchmill.ingest.base.limits import MAX_DECODED_BYTES, MAX_ROWS
from patchmill.ingest.base.progress import format_bytes
from patchmill.ingest.build.boards import held_splits
from patchmill.ingest.build.samples import Numbering
from patchmill.ingest.build.track_ids import track_spellings
from patchmill.ingest.corpus.bundle import Place
from patchmill.ingest.corpus.manifest import Encoding
from patchmill.ingest.corpus.reading import Corpus, Indices, groups
from patchmill.ingest.corpus.sample import ALIGNMENT, Origin
from patchmill.ingest.sources.labels.values import spaced_alike
from patchmill.ingest.sources.source import Labels, Source
from patchmill.ingest.sources.splits import checked_split, chosen_split, split_of_part


@dataclass
class ShardPlan:
    name: str
    split: str
    samples: range
    size: int
    """About how large the tar will be, uncompressed."""
    patches: int
    largest_sample: int


class SourceRows:
    """Every row of every source, numbered in the order of reading."""

    def __init__(self, sources: Sequence[Source], first_source: int) -> None:
        self.parts = [(n, source, part) for n, source in enumerate(sources, first_source) for part in source.parts]
        self.starts = np.cumsum([0, *(part.rows for _, _, part in self.parts)])
        self._files = [source.name_of(part.file) for _, source, part in self.parts]
        self._is_folder = [part.file.is_dir() for _, _, part in self.parts]
        self._names_rows = np.array([part.names is not None for _, _, part in self.parts])
        if self.starts[-1] > MAX_ROWS:
            raise PatchmillError(f"{self.starts[-1]:,} patches are more than the limit of {MAX_ROWS:,}; ingest fewer")

    def __len__(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def is_reference(self) -> NDArray[np.bool_]:
        in_reference_part = np.repeat([part.is_reference for _, _, part in self.parts], np.diff(self.starts))
        return np.where(self._is_labelled, in_reference_part, False)

    @cached_property
    def angles(self) -> NDArray[np.float32]:
        angles = [part.angles for _, _, part in self.parts]
        if all(known is None for known in angles):
            return np.broadcast_to(np.float32("nan"), len(self))
        every = np.full(len(self), np.nan, np.float32)
        for start, known in zip(self.starts, angles, strict=False):
            if known is not None:
                every[start : start + len(known)] = known
        every[self.is_reference | ~self._is_labelled] = np.nan
        return every

    @property
    def _is_labelled(self) -> NDArray[np.bool_]:
        return np.concatenate(
            [(part.labels or Labels.confusers(part.rows)).codes != CONFUSER for *_, part in self.parts]
        )

    def places(self, positions: NDArray[np.integer]) -> tuple[list[Place], Indices, Indices]:
        """Where these rows came from: the distinct places, each row's among them, and its row there."""
        parts = self.starts.searchsorted(positions, "right") - 1
        rows = positions - self.starts[parts]
        own = np.where(self._names_rows[parts], positions, self.starts[parts])  # a row with a name is a place alone
        _, firsts, place = np.unique(own, return_index=True, return_inverse=True)
        return list(map(self._place, parts[firsts].tolist(), rows[firsts].tolist())), place, rows

    def origins(self, positions: NDArray[np.integer]) -> list[Origin]:
        """Where these ascending rows came from."""
        places, place, rows = self.places(positions)
        return [Origin(*places[number], rows[some].tolist()) for number, some in groups(place)]

    def _place(self, index: int, row: int) -> Place:
        (source, _, part), file = self.parts[index], self._files[index]
        if part.names is None:
            return source, file, part.key
        if self._is_folder[index]:
            return source, f"{file}/{part.names[row]}", ""
        return source, file, part.names[row]


class Plan:
    """The new shards of a corpus. When appending, a shard with an identity that gains views is written anew."""

    def __init__(
        self,
        sources: Sequence[Source],
        encoding: Encoding,
        *,
        split: str | Mapping[str, str] | None,
        held_boards: Mapping[str, str],
        distinct_labels: bool,
        shard_size: int,
        generation: int,
        base: Corpus | None,
        repeats: NDArray[np.bool_] | None = None,
    ) -> None:
        """The rows of `repeats` are left out: they go to a sample and a shard past the last."""
        self.encoding, self.base, self.generation, self.held_boards = encoding, base, generation, held_boards
        self.first_source = len(base.manifest.sources) if base else 0
        self.rows = SourceRows(sources, self.first_source)
        self.first_key = base.manifest.next_key if base else 0

        tracks = {} if distinct_labels else track_spellings(sources, base)
        numbering = Numbering(base, tracks)
        number_of_row = np.full(len(self.rows), -1, np.int32)
        held = (splits for source in sources for splits in held_splits(source, held_boards, tracks))
        for start, (ordinal, source, part), by_board in zip(self.rows.starts, self.rows.parts, held, strict=False):
            scope = ordinal if distinct_labels or source.local_labels else None
            for name, rows in _rows_by_split(split_of_part(source.path, part, split), by_board):
                if repeats is not None:
                    rows = np.arange(part.rows)[rows][~repeats[start : start + part.rows][rows]]
                follow = name == "train" and chosen_split(source.path, split) is None
                number_of_row[start : start + part.rows][rows] = numbering.of_rows(part, rows, name, scope, follow)
        met, self.respelled, self.repeats = numbering.samples, numbering.respelled, repeats
        self.labels, self.splits, self.namesakes = met.labels, met.splits, numbering.namesakes
        """Of every sample by its number. The base corpus's identities come first."""
        del numbering

        old = base.identities() if base else np.empty(0, np.intp)
        shard_of_old = base.shard_of[old] if base else old
        grows = np.isin(np.arange(len(old)), number_of_row)
        self.known = int(grows.sum())
        """How many of the base corpus's identities gain views."""
        replaced = np.unique(shard_of_old[grows])
        self.replaced = {base.manifest.shards[shard].name for shard in replaced} if base else set()

        is_written = np.ones(len(met), bool)
        is_written[: len(old)] = np.isin(shard_of_old, replaced)
        numbers = met.order()
        self.numbers = numbers = numbers[is_written[numbers]]
        """Those of the samples that are written, in their order."""
        self.samples = met.take(numbers)
        self.carried: Indices = np.r_[old, -1][numbers.clip(max=len(old))]
        """For each sample, the one of the base corpus that moves into it, or -1."""
        rank = np.full(len(met) + 1, len(numbers), np.int32)
        rank[numbers] = np.arange(len(numbers))
        self.sample_of_row = rank[number_of_row]
        views = np.bincount(self.sample_of_row, minlength=len(numbers))[: len(numbers)]
        self.views: Indices = views + np.r_[base.views, 0][self.carried] if base else views
        """How many each sample has, unless some are skipped."""
        patch_bytes = encoding.patch_bytes + (encoding.channels - 1) * math.prod(encoding.shape)
        self._check_sizes(patch_bytes)
        self.sizes: Indices = self.views * (patch_bytes + 16) + ALIGNMENT * encoding.channels
        """About how many bytes each sample takes, uncompressed."""
        self.shards = self._deal(shard_size)
        lengths = [*(len(shard.samples) for shard in self.shards), 1]
        self.shard_of_sample = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)

    @cached_property
    def spaced_alike(self) -> dict[int, int]:
        return spaced_alike(self.labels)

    def rows_by_shard(self) -> list[Indices]:
        """Each shard's rows, in the order of reading."""
        shard_of_row = self.shard_of_sample[self.sample_of_row]
        stops = np.cumsum(np.bincount(shard_of_row, minlength=len(self.shards)))
        return np.split(np.argsort(shard_of_row, kind="stable"), stops[:-1])

    def _check_sizes(self, patch_bytes: int) -> None:
        for sample in np.flatnonzero(self.views * patch_bytes > MAX_DECODED_BYTES).tolist():
            if (label := self.samples.labels[sample]) is not None:
                raise PatchmillError(
                    f"identity {label!r} has {self.views[sample]:,} views, past the limit of "
                    f"{format_bytes(MAX_DECODED_BYTES)} an identity; check --labels-key, or mark them as confusers"
                )

    def _deal(self, shard_size: int) -> list[ShardPlan]:
        """A shard takes as many samples of one kind as fit, and at least one."""
        shards, start, ends = [], 0, self.sizes.cumsum()
        kinds = zip(self.samples.splits, (label is None for label in self.samples.labels), strict=True)
        for (split, confusers), alike in groupby(kinds):
            last, numbers = start + len(list(alike)), count()
            while start < last:
                fitting = ends.searchsorted(int(ends[start] - self.sizes[start]) + shard_size, "right")
                stop = int(np.clip(fitting, start + 1, last))
                name = f"{split}{'-confusers' if confusers else ''}-g{self.generation:03}-{next(numbers):05}"
                sizes, patches = self.sizes[start:stop], int(self.views[start:stop].sum())
                shards.append(ShardPlan(name, split, range(start, stop), int(sizes.sum()), patches, int(sizes.max())))
                start = stop
        return shards


def _rows_by_split(split: str | Sequence[str], by_board: Labels | None) -> list[tuple[str, Indices | slice]]:
    """A held board's split outranks any other."""
    if isinstance(split, str) and by_board is None:
        return [(checked_split(split), slice(None))]
    own = Labels.of([split] if isinstance(split, str) else split)
    names, codes = list(own.values), own.codes
    if by_board is not None:
        codes = np.where(by_board.codes == CONFUSER, codes, by_board.codes + len(names))
        names += by_board.values
    return [(checked_split(str(names[code])), rows) for code, rows in groups(codes)]

"""Which rows make which sample, and which samples which shard. The labels alone decide it, before pixels are read."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import MAX_DECODED_BYTES, MAX_LABEL_CHARACTERS, MAX_ROWS
from patchmill.ingest.base.progress import format_bytes
from patchmill.ingest.build.boards import held_splits
from patchmill.ingest.build.track_ids import track_spellings
from patchmill.ingest.corpus.manifest import Encoding
from patchmill.ingest.corpus.reading import Corpus, Indices, groups
from patchmill.ingest.corpus.sample import ALIGNMENT, Origin
from patchmill.ingest.sources.source import CONFUSER, Label, Labels, Part, Source, label_text
from patchmill.ingest.sources.splits import checked_split, split_of_part

CONFUSERS_A_BLOCK = 64
"""A block's checksum is verified whole on first use, so blocks are small."""

SHUFFLE_SEED = 0x5EED


class Identity(NamedTuple):
    """What makes rows one sample. Confusers have no label, and are told apart by the number of their block."""

    split: str
    scope: int | None
    label: Label | None
    block: int = 0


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

    def origins(self, positions: NDArray[np.integer]) -> list[Origin]:
        """Where these ascending rows came from."""
        parts = np.searchsorted(self.starts, positions, "right") - 1
        runs = [(int(parts[0]), slice(None))] if parts[0] == parts[-1] else groups(parts)
        origins = []
        for index, among in runs:
            source, _, part = self.parts[index]
            rows, file = (positions[among] - self.starts[index]).tolist(), self._files[index]
            if part.names is None:
                origins.append(Origin(source, file, part.key, rows))
            elif self._is_folder[index]:
                origins += [Origin(source, f"{file}/{part.names[row]}", "", [row]) for row in rows]
            else:
                origins += [Origin(source, file, part.names[row], [row]) for row in rows]
        return origins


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
        self.encoding, self.base = encoding, base
        self.rows = SourceRows(sources, len(base.manifest.sources) if base else 0)
        self.first_key = base.manifest.next_key if base else 0

        old = _identities_of(base) if base else {}
        tracks = {} if distinct_labels else track_spellings(sources, base)
        numbering = _Numbering(old, tracks)
        number_of_row = np.full(len(self.rows), -1, np.int32)
        held = (splits for source in sources for splits in held_splits(source, held_boards, tracks))
        for start, (ordinal, source, part), by_board in zip(self.rows.starts, self.rows.parts, held, strict=False):
            scope = ordinal if distinct_labels or source.local_labels else None
            for name, rows in _rows_by_split(split_of_part(source.path, part, split), by_board):
                if repeats is not None:
                    rows = np.arange(part.rows)[rows][~repeats[start : start + part.rows][rows]]
                number_of_row[start : start + part.rows][rows] = numbering.of_rows(part, rows, name, scope)
        numbers = numbering.numbers
        self.labels = [identity.label for identity in (*old, *numbers)]
        self.respelled = numbering.respelled
        """Labels that join an identity whose label reads the same but has another type, each with that label."""

        shard_of_old = base.index["shard"].to_pylist() if base else []
        self.known = sum(identity in numbers for identity in old)
        """How many of the base corpus's identities gain views."""
        self.replaced: set[str] = {shard_of_old[n] for identity, n in old.items() if identity in numbers}
        self.carried = {identity: n for identity, n in old.items() if shard_of_old[n] in self.replaced}
        """The base corpus's samples that move into the new shards."""
        for identity in self.carried:
            numbering.of(identity)

        self.identities = sorted(numbers, key=_place)
        rank = np.full(len(numbers) + 1, len(numbers), np.int32)
        rank[[numbers[identity] for identity in self.identities]] = np.arange(len(numbers))
        self.sample_of_row = rank[number_of_row]
        self.shards = self._deal(shard_size, generation)
        lengths = [*(len(shard.samples) for shard in self.shards), 1]
        self.shard_of_sample = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        self.repeats = repeats

    def rows_by_shard(self) -> list[Indices]:
        """Each shard's rows, in the order of reading."""
        shard_of_row = self.shard_of_sample[self.sample_of_row]
        stops = np.cumsum(np.bincount(shard_of_row, minlength=len(self.shards)))
        return np.split(np.argsort(shard_of_row, kind="stable"), stops[:-1])

    def _deal(self, shard_size: int, generation: int) -> list[ShardPlan]:
        encoding = self.encoding
        patch_bytes = (
            encoding.shape[0] * encoding.shape[1] * (np.dtype(encoding.pixels).itemsize + encoding.channels - 1)
        )
        views = np.bincount(self.sample_of_row, minlength=len(self.identities)).tolist()
        shards: list[ShardPlan] = []
        counts: Counter[str] = Counter()
        for sample, identity in enumerate(self.identities):
            if self.base is not None and identity in self.carried:
                views[sample] += int(self.base.views[self.carried[identity]])
            if identity.label is not None and views[sample] * patch_bytes > MAX_DECODED_BYTES:
                raise PatchmillError(
                    f"identity {identity.label!r} has {views[sample]:,} views, past the limit of "
                    f"{format_bytes(MAX_DECODED_BYTES)} an identity; check --labels-key, or mark them as confusers"
                )
            size = views[sample] * (patch_bytes + 16) + ALIGNMENT * encoding.channels
            stem = f"{identity.split}{'-confusers' if identity.label is None else ''}-g{generation:03}-"
            if shards and (last := shards[-1]).name.startswith(stem) and last.size + size <= shard_size:
                last.samples, last.largest_sample = (
                    range(last.samples.start, sample + 1),
                    max(last.largest_sample, size),
                )
                last.size += size
                last.patches += views[sample]
            else:
                name = f"{stem}{counts[stem]:05}"
                shards.append(ShardPlan(name, identity.split, range(sample, sample + 1), size, views[sample], size))
                counts[stem] += 1
        return shards


def _identities_of(corpus: Corpus) -> dict[Identity, int]:
    split, scope = (corpus.index[name].to_pylist() for name in ("split", "scope"))
    return {Identity(split[n], scope[n], corpus.label(n)): n for n in corpus.identities().tolist()}


def _place(identity: Identity) -> tuple[object, ...]:
    """Split by split: identities in a seeded shuffle that no row order or shard size changes, then confusers."""
    name = json.dumps([identity.label, identity.scope])
    shuffled = identity.block if identity.label is None else xxhash.xxh3_64_intdigest(name.encode(), SHUFFLE_SEED)
    return identity.split != "train", identity.split, identity.label is None, shuffled, name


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


class _Numbering:
    """Numbers the samples as they are met. Labels that read alike are one, spelled as the corpus first had it."""

    def __init__(self, known: Iterable[Identity], tracks: Mapping[Label, Label]) -> None:
        self.numbers: dict[Identity, int] = {}
        self.respelled: dict[Label, Label] = {}
        self._spellings = {(old.scope, label_text(old.label)): old.label for old in known if old.label is not None}
        self._tracks = tracks
        self._confusers: Counter[str] = Counter()

    def of(self, identity: Identity) -> int:
        return self.numbers.setdefault(identity, len(self.numbers))

    def of_rows(self, part: Part, rows: Indices | slice, split: str, scope: int | None) -> NDArray[np.int32]:
        if part.labels is None:
            raise PatchmillError(f"{part.file} has patches but no labels; {part.remedy_unlabelled}")
        codes = part.labels.codes[rows]
        lookup = np.zeros(len(part.labels.values) + 1, np.int32)
        for code in np.flatnonzero(np.bincount(codes + 1)[1:]).tolist():
            label = part.labels.values[code]
            if len(str(label)) > MAX_LABEL_CHARACTERS:
                where = part.locate(int(np.argmax(part.labels.codes == code)))
                raise PatchmillError(f"{where}: the label is past the limit of {MAX_LABEL_CHARACTERS} characters")
            if part.global_ids and scope is None:
                label = self._tracks.get(label, label)
            lookup[code] = self.of(Identity(split, scope, self._spelled(label, scope)))
        numbers, loose = lookup[codes], np.flatnonzero(codes == CONFUSER)
        numbers[loose] = self._of_confusers(len(loose), split)
        return numbers

    def _spelled(self, label: Label, scope: int | None) -> Label:
        spelled = self._spellings.setdefault((scope, label_text(label)), label)
        if spelled != label:
            self.respelled[label] = spelled
        return spelled

    def _of_confusers(self, count: int, split: str) -> NDArray[np.int32]:
        places = self._confusers[split] + np.arange(count)
        self._confusers[split] += count
        blocks, block_of = np.unique(places // CONFUSERS_A_BLOCK, return_inverse=True)
        return np.array([self.of(Identity(split, None, None, block)) for block in blocks.tolist()], np.int32)[block_of]

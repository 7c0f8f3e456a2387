"""Each row's label and split, from the columns beside its patch. Arrays and tables alike come through here."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, groupby
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from patchmill.ingest.base.errors import AmbiguousSourceError
from patchmill.ingest.base.labels import CONFUSER, Label
from patchmill.ingest.base.text import some_of
from patchmill.ingest.sources.labels.columns import Column, Fields, as_flag, as_label, as_split
from patchmill.ingest.sources.labels.unused import Unused, check_not_by_board, check_not_row_numbers, held_back
from patchmill.ingest.sources.source import BadRows, Block, Labels, Part, Piece, ReadOptions

NO_CONFUSERS = "none"
"""As --confusers-key: take no array, flag or label for a confuser."""
CONFUSER_NAMES = ("-1", "confuser", "confusers")

_NEGATIVE = re.compile(r"-[1-9][0-9]*")
_INVISIBLE = re.compile("[\u200b-\u200d\u2060\ufeff]")


@dataclass(frozen=True)
class RowLabels:
    """What each row is. A row whose label or split is missing is coded as a confuser, but is never read as one."""

    labels: Labels | None
    split: Sequence[str] | None
    faults: dict[int, str]
    """What is missing, by row."""
    held_back: str | None
    boards: Labels | None = None
    """The board of each confuser whose label names one."""
    reading: Sequence[str] = ()

    def applied_to(self, part: Part) -> Part:
        """The part with these labels, and with BadRows in place of each row that has a fault."""

        def pieces(start: int) -> Iterator[Piece]:
            for rows, blocks in part.pieces(start) if part.pieces else ():
                yield Piece(rows, self._checked(blocks, rows.start))

        return replace(
            part,
            labels=self.labels,
            split=self.split or part.split,
            held_back=None if part.split else self.held_back,
            boards=self.boards,
            read=lambda start: self._checked(part.read(start), start),
            pieces=pieces,
        )

    def _checked(self, blocks: Iterable[Block | BadRows], start: int) -> Iterator[Block | BadRows]:
        for block in blocks:
            if self.faults and isinstance(block, Block):
                for fault, run in groupby(range(start, start + len(block)), self.faults.get):
                    rows = [row - start for row in run]
                    if fault:
                        yield from (BadRows(fault) for _ in rows)
                    else:
                        yield block[rows[0] : rows[-1] + 1]
            else:
                yield block
            start += len(block)


def label_rows(
    rows: int,
    labels: Sequence[Column],
    flags: Sequence[Column],
    split: Column | None,
    *,
    options: ReadOptions,
    locate: Callable[[int], str],
    unused: Unused | None = None,
) -> RowLabels:
    """A flag that is also among `labels` says that an empty label marks a confuser."""
    if labels and unused and not options.labels_key:
        check_not_row_numbers(labels[-1], unused, locate)
    keys = [column.key for column in labels]
    fields = [column.meanings(as_label, locate) for column in labels]
    empty, confuser = np.zeros((2, rows), bool)
    for column, values in zip(labels, fields, strict=True):
        empty |= column.where(None in value for value in values)
    for flag in flags:
        confuser |= empty if flag.key in keys else flag.where(flag.meanings(as_flag, locate))
    if labels and options.confusers_key != NO_CONFUSERS:
        confuser |= _marked_by_label(labels[-1], fields[-1], confuser, options, locate)

    remedy = f"fill it in, or if empty labels mark confusers, say --confusers-key {''.join(keys[-1:])}"
    faults = dict.fromkeys(np.flatnonzero(empty & ~confuser).tolist(), f"its label is empty; {remedy}")
    splits = None
    if split is not None:
        names = split.meanings(as_split, locate)
        lacking = np.flatnonzero(split.where(name is None for name in names)).tolist()
        faults |= dict.fromkeys(lacking, f"its {split.key} is empty; write train, val or test there")
        splits = np.array([name or "train" for name in names], object)[split.codes].tolist()
    doubt = held_back(unused) if unused and split is None else None
    if not labels and not confuser.all():
        return RowLabels(None, splits, faults, doubt)

    confuser[list(faults)] = True
    found = _identities(labels, fields, confuser, len(faults))
    if len(labels) == 1 and unused and not options.labels_key:
        check_not_by_board(keys[0], found, unused, locate)
    reading = [f"confusers: marked by {some_of([*(flag.key for flag in flags), 'their label'])} (--confusers-key)"]
    if split is not None:
        reading.append(f"splits: {some_of(sorted(set(splits or ())))}, from {split.key} (--split)")
    if faults:
        row = min(faults)
        reading.append(f"rows that cannot be taken: {len(faults):,}, the first being {locate(row)}: {faults[row]}")
    return RowLabels(found, splits, faults, doubt, _boards_of_confusers(labels, fields, confuser), reading)


def _marked_by_label(
    column: Column, fields: list[Fields], flagged: NDArray[np.bool_], options: ReadOptions, locate: Callable[[int], str]
) -> NDArray[np.bool_]:
    """-1 marks a confuser. Below that, some files number their kinds of confuser and others hash their identities."""
    last = [str(value[-1]) for value in fields]
    marked = column.where(text.lower() in CONFUSER_NAMES for text in last)
    negative = column.where(bool(_NEGATIVE.fullmatch(text)) for text in last)
    if options.negative_labels == "confusers":
        return marked | negative
    doubtful = np.flatnonzero(negative & ~marked & ~flagged)
    if len(doubtful) and options.negative_labels is None:
        row = int(doubtful[0])
        raise AmbiguousSourceError(
            f"{locate(row)}: {column.key} holds {last[column.codes[row]]}, and a label below -1 could be a confuser "
            "or an identity. Say --negative-labels confusers or --negative-labels identities"
        )
    return marked


def _boards_of_confusers(
    columns: Sequence[Column], fields: list[list[Fields]], confuser: NDArray[np.bool_]
) -> Labels | None:
    if not columns or not confuser.any():
        return None
    names = (value[0] if len(columns) > 1 or len(value) > 1 else None for value in fields[0])
    # A filler, as in (-1, -1), names no board.
    boards = Labels.of(None if name is None or str(name).lower() in CONFUSER_NAMES else str(name) for name in names)
    codes = np.where(confuser, boards.codes[columns[0].codes], CONFUSER)
    return Labels(boards.values, codes) if (codes != CONFUSER).any() else None


def _identities(
    columns: Sequence[Column], fields: list[list[Fields]], unnamed: NDArray[np.bool_], missing: int
) -> Labels:
    """A label for each distinct combination of the columns' values, in order of first appearance."""
    rows = np.flatnonzero(~unnamed)
    kinds, codes = np.zeros(len(rows), np.int32), np.full(len(unnamed), CONFUSER, np.int32)
    for column in columns:
        pairs = kinds.astype(np.int64) * len(column.values) + column.codes[rows]
        kinds = pa.array(pairs).dictionary_encode().indices.to_numpy()
    firsts = rows[np.flatnonzero(np.diff(np.maximum.accumulate(kinds), prepend=-1))]
    parts = ([own[code] for code in column.codes[firsts].tolist()] for column, own in zip(columns, fields, strict=True))
    joined: Iterator[Any] = (tuple(chain(*values)) for values in zip(*parts, strict=True))
    of_kind = Labels.of(label if len(label) > 1 else label[0] for label in joined)  # two spellings may be one label
    codes[rows] = of_kind.codes[kinds]
    return Labels(of_kind.values, codes, missing)


def prefixed(part: Part, name: str) -> Part:
    """The part with a name in front of each of its labels."""
    if part.labels is None:
        return part
    return replace(part, labels=replace(part.labels, values=[_under(name, label) for label in part.labels.values]))


@lru_cache(2**16)  # every photo of a board has the same labels, and they should share the memory
def _under(name: str, label: Label) -> Label:
    return (name, *label) if isinstance(label, tuple) else (name, label)


def spaced_alike(labels: Sequence[Label | None]) -> dict[int, int]:
    """Where a label differs from an earlier one only in its spaces, which nobody can see in a spreadsheet."""

    def fields(label: Label) -> tuple[str, ...]:
        return tuple(map(str, label)) if isinstance(label, tuple) else (str(label),)

    def seen(label: Label) -> tuple[str, ...]:
        return tuple(" ".join(_INVISIBLE.sub("", field).split()) for field in fields(label))

    distinct = {field for label in labels for field in (label if isinstance(label, tuple) else (label,))}
    if all(seen(field) == (field,) for field in distinct if isinstance(field, str)):
        return {}
    odd = {seen(label) for label in labels if label is not None and seen(label) != fields(label)}
    firsts: dict[tuple[str, ...], tuple[int, Label]] = {}
    earlier = {}
    for number, label in enumerate(labels):
        if label is not None and seen(label) in odd:
            first, spelled = firsts.setdefault(seen(label), (number, label))
            if fields(spelled) != fields(label):
                earlier[number] = first
    return earlier

"""Each row's label and split from the values beside its patch. Python meets each distinct value once, and no row."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.labels import CONFUSER, Label
from patchmill.ingest.base.limits import MAX_LABEL_CHARACTERS
from patchmill.ingest.base.names import composed, some_of
from patchmill.ingest.sources.source import BadRows, Block, Labels, ReadOptions
from patchmill.ingest.sources.splits import checked_split, split_named

NO_CONFUSERS = "none"
"""As --confusers-key: take no array, flag or label for a confuser."""
CONFUSER_NAMES = ("-1", "confuser", "confusers")

_INVISIBLE = re.compile("[\u200b-\u200d\u2060\ufeff]")
_YES = {"1", "1.0", "true", "t", "yes", "y", "x", "confuser"}
NO = {"0", "0.0", "false", "f", "no", "n", "", "none", "nan"}
_NEGATIVE_WARNINGS = {
    True: "labels below -1 are taken as confusers; --negative-labels identities keeps them, and "
    f"--confusers-key {NO_CONFUSERS} keeps -1 too",
    False: "labels below -1 are taken as identities; --negative-labels confusers makes confusers of them",
}

Fields = tuple[int | str | None, ...]
"""A label's fields. None is one that is missing."""
Meaning = TypeVar("Meaning")


@dataclass(frozen=True)
class Column:
    key: str
    values: Sequence[Hashable]
    codes: NDArray[np.int32]
    """For each row, a position in `values`."""

    @classmethod
    def of(cls, key: str, cells: Iterable[Hashable]) -> Self:
        seen: dict[Hashable, int] = {}
        codes = np.fromiter((seen.setdefault(cell, len(seen)) for cell in cells), np.int32)
        return cls(key, list(seen), codes)

    def meanings(self, read: Callable[[Hashable], Meaning], locate: Callable[[int], str]) -> list[Meaning]:
        found: list[Meaning] = []
        try:
            for value in self.values:
                found.append(read(value))
        except PatchmillError as error:
            row, value = int(np.argmax(self.codes == len(found))), self.values[len(found)]
            raise PatchmillError(f"{locate(row)}: {self.key} holds {value!r:.60}: {error}") from None
        return found

    def where(self, of_values: Iterable[bool]) -> NDArray[np.bool_]:
        """An answer for each row from one for each value."""
        return np.fromiter(of_values, bool)[self.codes]


@dataclass(frozen=True)
class RowLabels:
    """What each row is. A row whose label or split is missing is coded as a confuser, but is never read as one."""

    labels: Labels | None
    split: Sequence[str] | None
    faults: dict[int, str]
    """By row, in order."""
    reading: Sequence[str]
    warnings: Sequence[str]
    held_back: str | None = None
    boards: Labels | None = None
    """The board of each confuser whose label names one."""

    def checked(self, blocks: Iterable[Block | BadRows], start: int) -> Iterator[Block | BadRows]:
        """The blocks of the rows from `start` on, with BadRows in place of each row that has a fault."""
        for block in blocks:
            first, start, done = start, start + len(block), 0
            if isinstance(block, BadRows) or not self.faults:
                yield block
                continue
            for row in [*(row - first for row in range(first, start) if row in self.faults), len(block)]:
                if row > done:
                    yield block[done:row]
                if row < len(block):
                    yield BadRows(self.faults[first + row])
                done = row + 1


def label_rows(
    rows: int,
    labels: Sequence[Column],
    flags: Sequence[Column],
    split: Column | None,
    *,
    options: ReadOptions,
    locate: Callable[[int], str],
    from_arrays: bool = False,
) -> RowLabels:
    """A flag that is also among `labels` says that an empty label marks a confuser."""
    fields = [column.meanings(_fields, locate) for column in labels]
    empty, confuser = np.zeros((2, rows), bool)
    for column, values in zip(labels, fields, strict=True):
        empty |= column.where(None in value for value in values)
    marks, warnings, keys = [], [], [column.key for column in labels]
    for flag in flags:
        confuser |= empty if flag.key in keys else flag.where(flag.meanings(_is_set, locate))
        marks.append("an empty label" if flag.key in keys else f"a true {flag.key}")
    if labels and options.confusers_key != NO_CONFUSERS:
        last = [value[-1] for value in fields[-1]]
        confuser |= labels[-1].where(str(field).lower() in CONFUSER_NAMES for field in last)
        below = labels[-1].where(bool(re.fullmatch(r"-[1-9][0-9]*", str(field))) for field in last) & ~confuser
        # Arrays and tables have always differed here, and each keeps its default.
        default = from_arrays and not any(isinstance(field, str) for field in last)
        taken = default if options.negative_labels is None else options.negative_labels == "confusers"
        confuser |= below & taken
        marks.append("a negative label" if taken else "a label of -1")
        if options.negative_labels is None and below.any():
            warnings.append(_NEGATIVE_WARNINGS[taken])

    remedy = f"fill it in, or if empty labels mark confusers, say --confusers-key {''.join(keys[-1:])}"
    faults = dict.fromkeys(np.flatnonzero(empty & ~confuser).tolist(), f"its label is empty; {remedy}")
    splits = None
    if split is not None:
        names = split.meanings(_split, locate)
        lacking = np.flatnonzero(split.where(name is None for name in names)).tolist()
        faults |= dict.fromkeys(lacking, f"its {split.key} is empty; write train, val or test there")
        splits = np.array([name or "train" for name in names], object)[split.codes].tolist()

    if not labels and not confuser.all():
        return RowLabels(None, splits, dict(sorted(faults.items())), [], warnings)
    confuser[list(faults)] = True
    found = _identities(labels, fields, confuser, len(faults))
    reading = [f"confusers: {found.confuser_count:,}, marked by {' or '.join(marks) or 'nothing'} (--confusers-key)"]
    if split is not None:
        reading.append(f"splits: {some_of(sorted(set(splits or ())))}, from {split.key} (--split)")
    if faults:
        row = min(faults)
        reading.append(f"rows that cannot be taken: {len(faults):,}, the first being {locate(row)}: {faults[row]}")
    boards = _boards_of_confusers(labels, fields, confuser)
    return RowLabels(found, splits, dict(sorted(faults.items())), reading, warnings, boards=boards)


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


def spaced_alike(labels: Sequence[Label | None]) -> list[tuple[Label, Label]]:
    """Pairs of labels that differ only in their spaces, which nobody can see in a spreadsheet."""

    def fields(label: Label) -> tuple[str, ...]:
        return tuple(map(str, label)) if isinstance(label, tuple) else (str(label),)

    def seen(label: Label) -> tuple[str, ...]:
        return tuple(" ".join(_INVISIBLE.sub("", field).split()) for field in fields(label))

    odd = {look for label in labels if label is not None and (look := seen(label)) != fields(label)}
    first: dict[tuple[str, ...], Label] = {}
    pairs = []
    for label in dict.fromkeys(label for label in labels if odd and label is not None and seen(label) in odd):
        if fields(other := first.setdefault(seen(label), label)) != fields(label):
            pairs.append((other, label))
    return pairs


def hashable(value: object) -> Hashable:
    if isinstance(value, dict):
        value = list(value.values())
    return tuple(map(hashable, value)) if isinstance(value, list) else value


def _fields(value: Hashable) -> Fields:
    match value:
        case None | "" | ():
            return (None,)
        case int():
            return (int(value),)
        case tuple():
            return tuple(field for item in value for field in _fields(item))
        case bytes():
            return _fields(text_of(value))
        case str() if len(value) <= MAX_LABEL_CHARACTERS:
            return (composed(value).encode(errors="backslashreplace").decode(),)  # JSON allows lone surrogates
        case float() if math.isnan(value):
            return (None,)
        case float() if value.is_integer():  # pandas stores integers so once one is missing
            return (int(value),)
    raise PatchmillError(
        f"a label is a whole number or up to {MAX_LABEL_CHARACTERS} characters; "
        "correct it, or choose other labels with --labels-key"
    )


def text_of(value: object) -> str:
    """Every container that stores text as bytes declares it to be UTF-8."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _is_set(value: Hashable) -> bool:
    word = text_of(value).strip().lower()
    if word not in _YES and word not in NO:
        raise PatchmillError(
            "it is neither true nor false; write 1 or 0, choose another flag with --confusers-key, "
            f"or say --confusers-key {NO_CONFUSERS}"
        )
    return word in _YES


def _split(value: Hashable) -> str | None:
    name = "" if value is None or value != value else text_of(value).strip()
    return (split_named(name) or checked_split(name)) if name else None

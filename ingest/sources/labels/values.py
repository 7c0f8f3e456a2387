"""Labels, confusers and splits from the values that stand beside each patch."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import MAX_LABEL_CHARACTERS
from patchmill.ingest.sources.folders import composed, some_of
from patchmill.ingest.sources.source import BadRows, Block, Label, Labels
from patchmill.ingest.sources.splits import checked_split, split_named
from patchmill.ingest.sources.tables.columns import Roles

CONFUSER_NAMES = ("-1", "confuser", "confusers")

_YES = {"1", "1.0", "true", "t", "yes", "y", "x", "confuser"}
_NO = {"0", "0.0", "false", "f", "no", "n", "", "none", "nan"}


@dataclass(frozen=True)
class RowLabels:
    """What each row is. A row whose label or split is missing is coded as a confuser, but is never read as one."""

    labels: Labels | None
    split: Sequence[str] | None
    reading: Sequence[str]
    faults: Sequence[str | None]
    kinds: NDArray[np.int32]
    """For each row, a position in `faults`."""

    def checked(self, blocks: Iterable[Block | BadRows], start: int) -> Iterator[Block | BadRows]:
        """The blocks of the rows from `start` on, with BadRows in place of each row that has a fault."""
        faulty = np.array([fault is not None for fault in self.faults])
        for block in blocks:
            kinds = self.kinds[start : start + len(block)]
            start += len(block)
            if isinstance(block, BadRows):
                yield block
                continue
            done = 0
            for row in [*np.flatnonzero(faulty[kinds]).tolist(), len(block)]:
                if row > done:
                    yield Block(block.pixels[done:row], None if block.mask is None else block.mask[done:row])
                if row < len(block):
                    yield BadRows(str(self.faults[kinds[row]]))
                done = row + 1


def hashable(value: object) -> Hashable:
    if isinstance(value, dict):
        value = list(value.values())
    return tuple(map(hashable, value)) if isinstance(value, list) else value


def label_rows(roles: Roles, rows: Iterable[tuple[Hashable, ...]], locate: Callable[[int], str]) -> RowLabels:
    """Each of `rows` holds the values of `roles.keys`. Rows that are alike are interpreted once."""
    distinct: dict[tuple[Hashable, ...], int] = {}
    kinds = np.fromiter((distinct.setdefault(row, len(distinct)) for row in rows), np.int32)
    meanings = []
    for kind, values in enumerate(distinct):
        try:
            meanings.append(_meaning(roles, dict(zip(roles.keys, values, strict=True))))
        except PatchmillError as error:
            raise PatchmillError(f"{locate(int(np.argmax(kinds == kind)))}: {error}") from None
    of_kind = Labels.of(meaning.label for meaning in meanings)
    labelled = roles.labels or all(meaning.confuser for meaning in meanings)
    splits = np.array([meaning.split for meaning in meanings], object)
    faults = [meaning.fault for meaning in meanings]
    faulty = np.flatnonzero(np.array([fault is not None for fault in faults], bool)[kinds])
    labels = Labels(of_kind.values, of_kind.codes[kinds], len(faulty)) if labelled else None
    reading = _reading(roles, labels, sorted(set(splits)))
    if len(faulty):
        first = f"{locate(int(faulty[0]))}: {faults[kinds[faulty[0]]]}"
        reading.append(f"rows that cannot be taken: {len(faulty):,}, the first being {first}")
    return RowLabels(labels, splits[kinds].tolist() if roles.split else None, reading, faults, kinds)


@dataclass(frozen=True, slots=True)
class _Meaning:
    label: Label | None
    confuser: bool
    split: str
    fault: str | None


def _meaning(roles: Roles, values: Mapping[str, Hashable]) -> _Meaning:
    fields = [field for key in roles.labels for field in _fields(key, values[key])]
    present = [field for field in fields if field is not None]
    if roles.confuser in roles.labels:
        confuser = len(present) < len(fields)
    else:
        confuser = roles.confuser is not None and _is_set(roles.confuser, values[roles.confuser])
    confuser |= bool(fields) and str(fields[-1]).lower() in CONFUSER_NAMES
    split = "train" if roles.split is None else _split(values[roles.split])
    if split is None:
        return _Meaning(None, confuser, "train", f"its {roles.split} is empty; write train, val or test there")
    if confuser or not fields:
        return _Meaning(None, confuser, split, None)
    if len(present) < len(fields):
        remedy = f"fill it in, or if empty labels mark confusers, say --confusers-key {roles.labels[-1]}"
        return _Meaning(None, False, split, f"its label is empty; {remedy}")
    return _Meaning(present[0] if len(present) == 1 else tuple(present), False, split, None)


def _fields(key: str, value: Hashable) -> list[int | str | None]:
    match value:
        case None | "" | ():
            return [None]
        case tuple():
            return [field for item in value for field in _fields(key, item)]
        case bytes():
            return _fields(key, value.decode(errors="backslashreplace"))
        case str() if len(value) <= MAX_LABEL_CHARACTERS:
            return [composed(value).encode(errors="backslashreplace").decode()]  # JSON allows lone surrogates
        case int():
            return [int(value)]
        case float() if math.isnan(value):
            return [None]
        case float() if value.is_integer():  # pandas stores integers so once one is missing
            return [int(value)]
    raise PatchmillError(
        f"{key} holds {value!r:.60}, and a label is a whole number or up to {MAX_LABEL_CHARACTERS} characters; "
        "correct it, or choose other labels with --labels-key"
    )


def _is_set(key: str, value: Hashable) -> bool:
    word = str(value).strip().lower()
    if word not in _YES and word not in _NO:
        raise PatchmillError(
            f"{key} holds {value!r:.60}, which does not say whether this is a confuser; "
            "write 1 or 0 (or true or false), or choose another flag with --confusers-key"
        )
    return word in _YES


def _split(value: Hashable) -> str | None:
    name = "" if value is None else (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
    return (split_named(name) or checked_split(name)) if name else None


def _reading(roles: Roles, labels: Labels | None, splits: Sequence[str]) -> list[str]:
    unused = f"; not used: {some_of(roles.unused, 8)}" if roles.unused else ""
    if labels is None:
        return [f"no labels were found; --labels-key K[,K] chooses them{unused}"]
    marks = ["a label of -1"]
    if roles.confuser is not None:
        marks.append("an empty label" if roles.confuser in roles.labels else f"a true {roles.confuser}")
    lines = [
        f"labels: {', '.join(roles.labels) or 'none'} (--labels-key K[,K] chooses others){unused}",
        f"confusers: {labels.confuser_count:,}, marked by {' or '.join(marks)} (--confusers-key chooses a flag)",
    ]
    return lines if roles.split is None else [*lines, f"splits: {some_of(splits)}, from {roles.split}"]

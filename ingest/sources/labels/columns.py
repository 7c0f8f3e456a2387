"""A column of labels, confuser flags or splits, and what one of its cells means."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.limits import MAX_LABEL_CHARACTERS
from patchmill.ingest.base.text import composed
from patchmill.ingest.sources.splits import checked_split, split_named

_YES = {"1", "1.0", "true", "t", "yes", "y", "x", "confuser"}
NO = {"0", "0.0", "false", "f", "no", "n", "", "none", "nan"}

Fields = tuple[int | str | None, ...]
"""A label's fields. None is one that is missing."""
Meaning = TypeVar("Meaning")


@dataclass(frozen=True)
class Column:
    """Each distinct value is held once, so that Python need not visit every row."""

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
        found = []
        for code, value in enumerate(self.values):
            try:
                found.append(read(value))
            except PatchmillError as error:
                row = int(np.argmax(self.codes == code))
                raise PatchmillError(f"{locate(row)}: {self.key} holds {value!r:.60}: {error}") from None
        return found

    def where(self, of_values: Iterable[bool]) -> NDArray[np.bool_]:
        """An answer for each row from one for each value."""
        return np.fromiter(of_values, bool)[self.codes]


def hashable(value: object) -> Hashable:
    if isinstance(value, dict):
        value = list(value.values())
    return tuple(map(hashable, value)) if isinstance(value, list) else value


def text_of(value: object) -> str:
    """Every container that stores text as bytes declares it to be UTF-8."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def as_label(value: Hashable) -> Fields:
    match value:
        case None | "" | ():
            return (None,)
        case int():
            return (int(value),)
        case tuple():
            return tuple(field for item in value for field in as_label(item))
        case bytes():
            return as_label(text_of(value))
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


def as_flag(value: Hashable) -> bool:
    word = text_of(value).strip().lower()
    if word not in _YES and word not in NO:
        raise PatchmillError(
            "it is neither true nor false; write 1 or 0, choose another flag with --confusers-key, "
            "or say --confusers-key none"
        )
    return word in _YES


def as_split(value: Hashable) -> str | None:
    if value is None or value != value:  # NaN differs from itself
        return None
    name = text_of(value).strip()
    return (split_named(name) or checked_split(name)) if name else None

"""A look at the columns that no rule has taken. They are never used, but they can put a reading in doubt."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping

import numpy as np

from patchmill.ingest.base.errors import AmbiguousSourceError
from patchmill.ingest.base.labels import CONFUSER
from patchmill.ingest.base.text import some_of
from patchmill.ingest.sources.labels.columns import NO, Column, text_of
from patchmill.ingest.sources.labels.names import Role, folded, name_in, role_of
from patchmill.ingest.sources.source import Labels
from patchmill.ingest.sources.splits import hints_held_back

Unused = Mapping[str, Callable[[], Iterable[Hashable]]]
"""Each column's key, and how to get its cells."""

_MOST_SPLITS = 16
_RETRIEVAL = {"query", "gallery", "probe"}
_CHOICE_OF_ROWS = re.compile(
    r"isvalid|valid(idx|indices)|(is|in|for)?(?P<split>train(ing)?|val(idation)?|test(ing)?|eval|h[eo]ldout)"
    r"(set|split|image|flag|mask|rows|ids?|idx|ind(s|ex|ices)?)?"
)


def chooses_rows(key: str) -> bool:
    """Whether a column is named like `is_test` or `train_idx`."""
    return bool(_CHOICE_OF_ROWS.fullmatch(folded(name_in(key))))


def looks_held_back(cell: object) -> bool:
    text = text_of(cell) if isinstance(cell, str | bytes) and len(cell) <= 40 else ""
    return hints_held_back(text) or text.lower() in _RETRIEVAL


def held_back(unused: Unused) -> str | None:
    """What suggests that some rows are not for training, if anything does."""
    for key, cells in unused.items():
        values = _few_values(cells())
        if choice := _CHOICE_OF_ROWS.fullmatch(folded(name_in(key))):
            trained = (choice["split"] or "").startswith("train")
            if not values or any((text_of(value).lower() in NO) == trained for value in values):
                return key
        elif value := next(filter(looks_held_back, values), None):
            return f"{text_of(value)!r} in {key}"
    return None


def _few_values(cells: Iterable[Hashable]) -> list[Hashable]:
    """Empty where there are too many to be the names of splits."""
    values: dict[Hashable, None] = {}
    for cell in cells:
        values[cell] = None
        if len(values) > _MOST_SPLITS:
            return []
    return list(values)


def check_not_by_board(key: str, labels: Labels, unused: Unused, locate: Callable[[int], str]) -> None:
    """A label that recurs on several boards may start again on each."""
    for board, cells in unused.items():
        if role_of(name_in(board)) not in (Role.BOARD, Role.BOARD_UID):
            continue
        boards = Column.of(board, cells()).codes
        if len(boards) != len(labels.codes):
            continue
        one_board = np.zeros(len(labels.values) + 1, np.int32)
        one_board[labels.codes] = boards
        if len(rows := np.flatnonzero((one_board[labels.codes] != boards) & (labels.codes != CONFUSER))):
            raise AmbiguousSourceError(
                f"{locate(int(rows[0]))}: the label {labels.values[labels.codes[rows[0]]]!r} is on several boards. If "
                f"it names another identity on each, say --labels-key {board},{key}; if the same, --labels-key {key}"
            )


def check_not_row_numbers(label: Column, unused: Unused, locate: Callable[[int], str]) -> None:
    """A column that is merely called `id` may number the rows."""
    rows = len(label.codes)
    if folded(name_in(label.key)) not in ("id", "ids") or len(label.values) < rows:
        return

    def repeats(cells: Iterable[Hashable]) -> bool:
        return 1 < len(set(cells) - {None}) <= rows // 2

    if rivals := [key for key, cells in unused.items() if repeats(cells())]:
        raise AmbiguousSourceError(
            f"{locate(0)}: {label.key} differs in every row, so it may only number them. "
            f"Choose the labels with --labels-key, among {some_of([*rivals, label.key], 20)}"
        )

"""What names an identity."""

import json
import re
from collections.abc import Iterable

from patchmill.ingest.base.limits import MAX_LABEL_CHARACTERS

Label = int | str | tuple[int | str, ...]
"""A source's own name for an identity. The first field of a composite label is its board."""

CONFUSER = -1

_WHOLE_NUMBER = re.compile(rf"0|-?[1-9][0-9]{{0,{MAX_LABEL_CHARACTERS}}}")


def plain_label(label: Label) -> Label:
    """What labels are compared by: 7 from a table and "7" from a folder's name are one identity.

    A label that is plain already is returned itself, so that a set of these costs little.
    """
    if not isinstance(label, tuple):
        return _plain_field(label)
    return label if (plain := tuple(map(_plain_field, label))) == label else plain


def _plain_field(field: int | str) -> int | str:
    return int(field) if isinstance(field, str) and _WHOLE_NUMBER.fullmatch(field) else field


def board_of(label: Label | None) -> str | None:
    return str(label[0]) if isinstance(label, tuple) and len(label) > 1 else None


def labels_as_json(labels: Iterable[Label | None], separators: tuple[str, str] = (", ", ": ")) -> list[str]:
    """What `json.dumps` makes of each, in one call. A mark with bare quotes parts them, since no label has those."""
    mark, (comma, colon) = {"": 0}, separators
    items = [item for label in labels for item in (label, mark)]
    marked = json.dumps(items, separators=separators, check_circular=False)
    return (marked[1:-1] + comma).split(f'{comma}{{""{colon}0}}{comma}')[:-1]


def last_field(label: Label) -> int | str:
    return label[-1] if isinstance(label, tuple) else label

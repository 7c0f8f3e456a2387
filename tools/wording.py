"""Labels, counts and tables, as a person reads them."""

import json
from collections.abc import Sequence
from typing import Any

from patchmill.ingest.source import Label


def label_text(label: Label) -> str:
    """A label as it is printed and typed: `7`, `Zoë`, `07c/1`."""
    text = "/".join(map(str, label)) if isinstance(label, tuple) else str(label)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def first_few(shown: Sequence[str], total: int, separator: str = ", ") -> str:
    return separator.join(shown) + (f" and {total - len(shown):,} more" if total > len(shown) else "")


def holdings(counts: dict[str, Any]) -> str:
    return (
        f"{counted(counts['patches'], 'patch', 'patches')} of {counted(counts['identities'], 'identity', 'identities')}"
        f" and {counted(counts['confusers'], 'confuser')}"
    )


def table(rows: Sequence[Sequence[str | int]]) -> list[str]:
    """Aligned lines. The first column goes to the left, and the others to the right."""
    cells = [[cell if isinstance(cell, str) else f"{cell:,}" for cell in row] for row in rows]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in cells]


def section(title: str, lines: Sequence[str]) -> list[str]:
    return ["", title, *(f"  {line}" for line in lines)] if lines else []


def print_json(report: dict[str, Any]) -> None:
    # Escaped, so that it parses whatever the terminal's encoding.
    print(json.dumps(report, indent=1, allow_nan=False))

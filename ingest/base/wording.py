"""Labels, counts and tables, as a person reads them."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from patchmill.ingest.base.labels import Label

Report = dict[str, Any]
"""A command's findings, as `--json` prints them."""

LISTED = 20


def written(label: Label) -> str:
    """A label as it is printed and typed: `7`, `Zoë`, `07c/1`."""
    text = "/".join(map(str, label)) if isinstance(label, tuple) else str(label)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def first_few(shown: Sequence[str], total: int) -> str:
    return ", ".join(shown) + (f" and {total - len(shown):,} more" if total > len(shown) else "")


def holdings(counts: Report) -> str:
    return (
        f"{counted(counts['patches'], 'patch', 'patches')} of {counted(counts['identities'], 'identity', 'identities')}"
        f" and {counted(counts['confusers'], 'confuser')}"
    )


def origin(place: Report) -> str:
    """Where in its source a patch came from."""
    return ", ".join(filter(None, [place["file"], place["key"], f"row {place['row']}"]))


def table(rows: Sequence[Sequence[str | int]]) -> list[str]:
    """Aligned lines. The first column goes to the left, and the others to the right."""
    cells = [[cell if isinstance(cell, str) else f"{cell:,}" for cell in row] for row in rows]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in cells]


def bounded(lines: Sequence[str], what: str) -> list[str]:
    more = len(lines) - LISTED
    return [*lines[:LISTED], f"and {more:,} more {what} (--json lists them all)"] if more > 1 else list(lines)


def section(title: str, lines: Sequence[str]) -> list[str]:
    return ["", title, *(f"  {line}" for line in lines)] if lines else []


def print_report(report: Report, lines: Callable[[Report], Iterable[str]], *, as_json: bool) -> None:
    # JSON keeps its escapes, so that it parses whatever the terminal's encoding.
    print(json.dumps(report, indent=1) if as_json else "\n".join(lines(report)), flush=True)


def outline(results: Mapping[str, object], indent: str = "") -> str:
    """Nested results, a line each, with the values in a column."""
    lines = []
    for name, value in results.items():
        label = indent + (name.replace("_", " ") if name.isidentifier() and name.islower() else name)
        if isinstance(value, Mapping):
            lines += [label, outline(value, indent + "  ")]
        else:
            shown = f"{value:,.{0 if value >= 1000 else 3}f}" if isinstance(value, float) else value
            lines.append(f"{label:44} {shown}")
    return "\n".join(lines)

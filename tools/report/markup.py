"""HTML and SVG in which a string is always text: only `tag` makes markup."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import TypeAlias

from patchmill.tools.wording import written

_VOID = ("img", "meta")


@dataclass(frozen=True)
class Markup:
    source: str


Content: TypeAlias = "Markup | str | Iterable[Content] | None"


def tag(name: str, /, *content: Content, **attributes: str | float) -> Markup:
    """`class_` gives `class`, and `aria_label` gives `aria-label`."""
    pairs = "".join(f' {key.strip("_").replace("_", "-")}="{_source(str(value))}"' for key, value in attributes.items())
    return Markup(f"<{name}{pairs}>" + ("" if name in _VOID else f"{_source(content)}</{name}>"))


def table(header: Sequence[Content], rows: Iterable[Sequence[Content]]) -> Markup:
    """It scrolls by itself where the page is too narrow for it."""
    head = tag("thead", tag("tr", (tag("th", cell, scope="col") for cell in header)))
    body = (tag("tr", tag("th", row[0], scope="row"), (tag("td", cell) for cell in row[1:])) for row in rows)
    return tag("div", tag("table", head, tag("tbody", body)), class_="scrolls")


def _source(content: Content) -> str:
    if isinstance(content, Markup):
        return content.source
    if isinstance(content, str):
        return escape(written(content))
    return "".join(map(_source, content or ()))

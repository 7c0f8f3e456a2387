"""Line charts, as inline SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.tools.report.markup import Content, Markup, tag

WIDTH, HEIGHT = 380, 250
LEFT, RIGHT, TOP, BOTTOM = 52, 364, 16, 212
COLOURS = 8
MARKED_POINTS = 30
"""A line of no more points than this shows each as a dot."""


@dataclass(frozen=True)
class Line:
    name: str
    colour: int
    x: NDArray[Any]
    y: NDArray[Any]
    """NaN leaves a gap."""
    filled: bool = False


@dataclass(frozen=True)
class Axis:
    name: str = ""
    percent: bool = False
    log: bool = False
    whole: bool = False
    includes: tuple[float, ...] = ()

    def ticks(self, values: NDArray[Any]) -> list[float]:
        """Round numbers that span the values."""
        values = np.r_[values[np.isfinite(values)], self.includes]
        if self.log:
            values = np.log10(values[values > 0]) if (values > 0).any() else np.array([-2.0])
            high = math.ceil(values.max())
            return [10.0**n for n in range(min(math.floor(values.min()), high - 1), high + 1)]
        low, high = float(values.min()), float(values.max())
        if high - low <= 1e-6 * abs(high):
            low, high = low - (abs(low) / 10 or 0), high + (abs(high) / 10 or 1)
        least = max((high - low) / 5, self.whole)
        step = next(s for n in (1, 2, 5, 10) if (s := n * 10.0 ** math.floor(math.log10(least))) >= least * 0.999)
        return [n * step for n in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]

    def place(self, values: Any, ticks: list[float], start: float, stop: float) -> Any:
        """On a logarithmic axis, 0 lies at the edge."""
        if self.log:
            return np.interp(np.log10(np.maximum(values, ticks[0])), np.log10([ticks[0], ticks[-1]]), [start, stop])
        return np.interp(values, [ticks[0], ticks[-1]], [start, stop])

    def label(self, tick: float) -> str:
        return f"{100 * tick:g}%" if self.percent else f"{tick:,.0f}" if self.whole else f"{tick:.7g}"


def key(name: Content, colour: int) -> Markup:
    """A name beside a sample of its line."""
    return tag("span", name, class_=f"key {paint(colour)}")


def paint(colour: int) -> str:
    return f"c{colour % COLOURS}" + " dashed" * (colour // COLOURS % 2)


def chart(
    title: str,
    lines: Sequence[Line],
    x: Axis,
    y: Axis,
    *,
    x_rule: tuple[float, str] | None = None,
    y_rule: tuple[float, str] | None = None,
) -> Markup:
    """A rule is a value to mark, and its name."""
    lines = [line for line in lines if np.isfinite(line.y).any()]
    if not lines:
        return tag("figure", tag("figcaption", title), tag("p", "Nothing recorded.", class_="empty"))
    x_ticks = x.ticks(np.concatenate([line.x for line in lines]))
    y_ticks = y.ticks(np.concatenate([line.y for line in lines]))

    def across(values: Any) -> Any:
        return x.place(values, x_ticks, LEFT, RIGHT).round(1)

    def down(values: Any) -> Any:
        return y.place(values, y_ticks, BOTTOM, TOP).round(1)

    parts = [_text(x.name, (LEFT + RIGHT) / 2, HEIGHT - 3, "middle")]
    for tick in x_ticks[:: -math.ceil(len(x_ticks) / 6)]:
        parts += [_path(f"M{across(tick)} {TOP}V{BOTTOM}", "grid"), _text(x.label(tick), across(tick), BOTTOM + 16)]
    for tick in y_ticks:
        parts += [_path(f"M{LEFT} {down(tick)}H{RIGHT}", "grid"), _text(y.label(tick), LEFT - 6, down(tick) + 4, "end")]
    parts += [_trace(line, across(line.x), down(line.y)) for line in lines]
    if x_rule is not None:
        at = across(x_rule[0])
        parts += [_path(f"M{at} {TOP - 3}V{BOTTOM}", "rule"), _text(x_rule[1], min(at, RIGHT - 40), TOP - 6)]
    if y_rule is not None:
        at = down(y_rule[0])
        parts += [_path(f"M{LEFT} {at}H{RIGHT}", "rule"), _text(y_rule[1], LEFT + 4, at + 13, "start")]
    picture = tag("svg", parts, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=title)
    keys = tag("p", (key(line.name, line.colour) for line in lines), class_="keys")
    return tag("figure", tag("figcaption", title), picture, keys)


def _trace(line: Line, xs: NDArray[Any], ys: NDArray[Any]) -> Markup:
    known = np.isfinite(ys)
    begins, ends = known & ~np.r_[False, known[:-1]], known & ~np.r_[known[1:], False]
    route = "".join(f"{'M' if begins[n] else 'L'}{xs[n]} {ys[n]}" for n in np.flatnonzero(known))
    parts = [tag("title", line.name), _path(route, "line")]
    if line.filled:
        parts.append(_path(f"{route}V{BOTTOM}H{xs[0]}Z", "area"))
    else:
        dots = known if known.sum() <= MARKED_POINTS else begins & ends
        parts += [tag("circle", cx=xs[n], cy=ys[n], r=2.5) for n in np.flatnonzero(dots)]
    return tag("g", parts, class_=paint(line.colour))


def _path(route: str, kind: str) -> Markup:
    return tag("path", d=route, class_=kind)


def _text(text: str, x: float, y: float, anchor: str = "middle") -> Markup:
    return tag("text", text, x=round(x, 1), y=round(y, 1), text_anchor=anchor)

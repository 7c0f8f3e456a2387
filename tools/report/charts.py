"""Line charts, worked out for `chart.html` to draw as inline SVG.

Matplotlib would add 8 packages and 62 MB to the install, and its SVG would not follow the page's dark mode.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from patchmill.tools.report.templates import render

FRAME = {"width": 380, "height": 250, "left": 52, "right": 364, "top": 16, "bottom": 212}
MOST_DOTS = 30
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
    integer: bool = False
    includes: tuple[float, ...] = ()
    marks: tuple[tuple[float, str], ...] = ()
    """Values to draw a dashed line at, each with its label."""

    def ticks(self, values: NDArray[Any]) -> list[float]:
        """Round numbers that span the values."""
        values = np.r_[values[np.isfinite(values)], self.includes]
        if self.log:
            values = np.log10(values[values > 0]) if (values > 0).any() else np.array([-2.0])
            high = math.ceil(values.max())
            return [10.0**n for n in range(min(math.floor(values.min()), high - 1), high + 1)]
        low, high = float(values.min()), float(values.max())
        if high - low <= 1e-6 * abs(high):  # a flat line still needs some room
            low, high = low - abs(low) / 10, high + (abs(high) / 10 or 1)
        if self.percent:
            high = min(high, 1)
        least_step = max((high - low) / 5, 1 if self.integer else 0)
        decade = 10.0 ** math.floor(math.log10(least_step))
        step = decade * next(n for n in (1, 2, 5, 10) if n * decade >= least_step * 0.999)
        return [n * step for n in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]

    def place(self, values: Any, ticks: list[float], start: float, stop: float) -> Any:
        """On a logarithmic axis, 0 lies at the edge."""
        if self.log:
            return np.interp(np.log10(np.maximum(values, ticks[0])), np.log10([ticks[0], ticks[-1]]), [start, stop])
        return np.interp(values, [ticks[0], ticks[-1]], [start, stop])

    def label(self, tick: float) -> str:
        if self.percent:
            return f"{100 * tick:g}%"
        return f"{tick:,.0f}" if self.integer else f"{tick:.7g}"


def chart(title: str, lines: Sequence[Line], x: Axis, y: Axis) -> Markup:
    lines = [line for line in lines if np.isfinite(line.y).any()]
    if not lines:
        return render("chart.html", title=title, traces=[])
    x_ticks = x.ticks(np.concatenate([line.x for line in lines]))
    y_ticks = y.ticks(np.concatenate([line.y for line in lines]))

    def across(values: Any) -> Any:
        return x.place(values, x_ticks, FRAME["left"], FRAME["right"]).round(1)

    def down(values: Any) -> Any:
        return y.place(values, y_ticks, FRAME["bottom"], FRAME["top"]).round(1)

    return render(
        "chart.html",
        **FRAME,
        title=title,
        x_name=x.name,
        x_ticks=[(across(tick), x.label(tick)) for tick in x_ticks[:: -math.ceil(len(x_ticks) / 6)]],
        y_ticks=[(down(tick), y.label(tick)) for tick in y_ticks],
        x_marks=[(across(value), label) for value, label in x.marks],
        y_marks=[(down(value), label) for value, label in y.marks],
        traces=[_trace(line, across(line.x), down(line.y)) for line in lines],
    )


def _trace(line: Line, xs: NDArray[Any], ys: NDArray[Any]) -> dict[str, Any]:
    known = np.isfinite(ys)
    begins, ends = known & ~np.r_[False, known[:-1]], known & ~np.r_[known[1:], False]
    path = "".join(f"{'M' if begins[n] else 'L'}{xs[n]} {ys[n]}" for n in np.flatnonzero(known))
    dots = known if known.sum() <= MOST_DOTS else begins & ends
    return {
        "name": line.name,
        "colour": line.colour,
        "path": path,
        "area": f"{path}V{FRAME['bottom']}H{xs[0]}Z" if line.filled else None,
        "dots": [] if line.filled else zip(xs[dots], ys[dots], strict=True),
    }

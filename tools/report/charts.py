"""Line charts, worked out for `chart.html` to draw as inline SVG.

Matplotlib would add 8 packages and 62 MB to the install, and its SVG would not follow the page's dark mode.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Scale = Literal["plain", "percent", "log percent"]


class Line(NamedTuple):
    name: str
    style: str
    x: NDArray[Any]
    y: NDArray[Any]
    """NaN leaves a gap."""


class Axis:
    """It spans the values with round numbers, and is `length` pixels long."""

    def __init__(self, values: NDArray[Any], scale: Scale, length: int) -> None:
        self.scale, self.length = scale, length
        values = values[np.isfinite(values)]
        if scale == "log percent":
            powers = np.log10(values[values > 0]) if (values > 0).any() else np.array([-2.0])
            top = math.ceil(powers.max())
            self.ticks = 10.0 ** np.arange(min(math.floor(powers.min()), top - 1), top + 1)
            return
        low, high = values.min(), values.max()
        if high - low <= 1e-6 * abs(high):  # a flat line still needs some room
            low, high = (low - abs(low) / 10, high) if high else (0, 1)
        decade = 10.0 ** math.floor(math.log10((high - low) / 5))
        step = next(n * decade for n in (1, 2, 5, 10) if n * decade >= (high - low) / 5.001)
        self.ticks = step * np.arange(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)

    def place(self, values: NDArray[Any]) -> Any:
        """On a logarithmic axis, 0 lies at the edge."""
        ends = self.ticks[[0, -1]]
        if self.scale == "log percent":
            values, ends = np.log10(np.maximum(values, ends[0])), np.log10(ends)
        return np.interp(values, ends, [0, self.length]).round(1)

    def labels(self) -> list[tuple[float, str]]:
        ticks = self.ticks[:: -math.ceil(len(self.ticks) / 6)]
        labels = [f"{tick:,.7g}" if self.scale == "plain" else f"{100 * tick:g}%" for tick in ticks]
        return list(zip(self.place(ticks), labels, strict=True))


class Chart:
    def __init__(self, title: str, lines: Sequence[Line], x_name: str, y: Scale, x: Scale = "plain") -> None:
        self.title, self.x_name = title, x_name
        self.lines = [line for line in lines if np.isfinite(line.y).any()]
        if self.lines:
            self.x = Axis(np.concatenate([line.x for line in self.lines]), x, 310)
            self.y = Axis(np.concatenate([line.y for line in self.lines]), y, 200)

    def points(self, line: Line) -> list[tuple[str, float, float]]:
        """Each known point in pixels, after SVG's command to draw a line to it, or to move there across a gap."""
        known = np.isfinite(line.y)
        commands = np.where(np.r_[False, known[:-1]], "L", "M")[known]
        return list(zip(commands, self.x.place(line.x[known]), -self.y.place(line.y[known]), strict=True))

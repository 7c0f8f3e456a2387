"""Which axis of a stored array is which."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import AmbiguousSourceError, PatchmillError
from patchmill.ingest.base.limits import MAX_DECODED_BYTES, MAX_ROWS, MAX_SIDE
from patchmill.ingest.sources.arrays.tree import Array, summary

MAX_CHANNELS = 4

LEGEND = "n patch, c channel, h row (angle), w column (radius), v view of one identity"

# The usual orders have n first as stored. Julia's arrays are stored with their axes reversed.
_ORDERS = {
    False: ("nhw", "nchw", "nhwc", "nvhw", "nvchw", "nvhwc", "hwn", "hwcn"),
    True: ("nwh", "ncwh", "nwhc", "nvwh", "nvcwh", "whn", "cwhn", "whcn"),
}


@dataclass(frozen=True)
class Stack:
    """An array of patches, with a letter for each axis."""

    array: Array
    order: str

    def __getitem__(self, letter: str) -> int:
        return self.array.shape[self.order.index(letter)] if letter in self.order else 1

    @property
    def axis(self) -> int:
        return self.order.index("n")

    @property
    def rows(self) -> int:
        return self["n"] * self["v"]

    @property
    def size(self) -> tuple[int, int]:
        return self["h"], self["w"]

    @property
    def runs(self) -> NDArray[np.int64] | None:
        """Where the patches come grouped by identity, the length of each group."""
        if self.array.runs is not None:
            return self.array.runs * self["v"]
        return np.full(self["n"], self["v"]) if "v" in self.order else None


def given_axes(array: Array, order: str) -> Stack:
    letters = set(order)
    if len(letters) == len(order) and set("nhw") <= letters <= set("nvchw") and _possible(array, [order]):
        return Stack(array, order)
    raise PatchmillError(
        f"{_named(array)} cannot be read as --axes {order}. Give each axis a letter of its own ({LEGEND}). There must "
        f"be an n, an h and a w, at most {MAX_CHANNELS} channels, and in a vector of arrays n comes first"
    )


def found_axes(array: Array, julia: bool, counts: Collection[int], companion: Array | None = None) -> Stack:
    """The one order that fits the shape and one of the label counts. The confusers' shape may settle a doubt.

    Where none fits the counts, it is the likeliest order, so that the caller can name both numbers.
    """
    orders = _possible(array, _ORDERS[julia])
    if not orders:
        raise PatchmillError(
            f"{_named(array)} is not a stack of patches; save it with the axes (n, height, width) and at most "
            f"{MAX_CHANNELS} channels, or name its axes with --axes ({LEGEND})"
        )
    orders = [axes for axes in orders if MAX_CHANNELS < min(axes.size) <= max(axes.size) <= MAX_SIDE] or orders[:1]
    # A count that happens to equal a side must not turn square patches into oblong ones across the array.
    if any(map(_square, orders)):
        orders = [axes for axes in orders if axes.axis == 0 or _square(axes)]
    fitting = [axes for axes in orders if not counts or axes["n"] in counts or axes.rows in counts]
    # A short axis is channels rather than views, unless the labels count the views.
    fitting = [axes for axes in fitting if "v" not in axes.order] or fitting
    if companion is not None and len(companion.shape) == len(array.shape):
        fitting = [axes for axes in fitting if Stack(companion, axes.order).size == axes.size] or fitting
    if not counts:
        fitting = list(filter(_square, fitting)) or fitting
    # NumPy and h5py users put patches first, so a tie goes that way. Julia users do both.
    if len(fitting) > 1 and (julia or fitting[0].axis != 0):
        choices = " or ".join(f"--axes {axes.order} ({axes.rows:,} of {axes['h']}×{axes['w']})" for axes in fitting)
        raise AmbiguousSourceError(f"{_named(array)}: cannot tell which axis runs over the patches; choose {choices}")
    return fitting[0] if fitting else max(orders, key=_square)


def usual_axes(array: Array, julia: bool) -> Stack:
    """For a known layout, whose patches always run along the first stored axis."""
    usual = _possible(array, _ORDERS[julia][:2])
    return usual[0] if usual else found_axes(array, julia, ())


def axes_like(array: Array, model: Stack) -> Stack:
    """The order of masks or confusers: that of the patches, with or without channels and views."""
    bare = model.order.replace("v", "")
    gray = bare.replace("c", "")
    orders = [model.order, model.order.replace("c", ""), bare, gray, gray.replace("n", "nc"), gray + "c"]
    fitting = _possible(array, orders + ["n" + order.replace("n", "") for order in orders])
    if not fitting:
        raise PatchmillError(f"{_named(array)} is not shaped like the patches ({model.order}); save them alike")
    return next((axes for axes in fitting if axes.size == model.size), fitting[0])


def check_limits(stack: Stack) -> None:
    entry_bytes = stack.array.size // stack["n"] * stack.array.dtype.itemsize
    if max(stack.size) > MAX_SIDE or stack.rows > MAX_ROWS or entry_bytes > MAX_DECODED_BYTES:
        raise PatchmillError(
            f"{_named(stack.array)}, read as {stack.order}, is past the limit of {MAX_SIDE} pixels a side, "
            f"{MAX_ROWS:,} patches, or {MAX_DECODED_BYTES:,} bytes for one identity's views; save smaller arrays, "
            "or correct the order with --axes"
        )


def _named(array: Array) -> str:
    return f"{array.file}, {array.key} ({summary(array)})"


def _square(axes: Stack) -> bool:
    return axes["h"] == axes["w"]


def _possible(array: Array, orders: Iterable[str]) -> list[Stack]:
    stacks = [Stack(array, order) for order in orders if len(order) == len(array.shape)]
    return [axes for axes in stacks if 1 <= axes["c"] <= MAX_CHANNELS and (axes.axis == 0 or not array.gathered)]

"""Which axis of a stored array is which."""

from collections.abc import Collection
from dataclasses import dataclass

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
class Axes:
    """An array's shape, with a letter for each axis."""

    order: str
    shape: tuple[int, ...]

    def __getitem__(self, letter: str) -> int:
        return self.shape[self.order.index(letter)] if letter in self.order else 1

    @property
    def rows(self) -> int:
        return self["n"] * self["v"]

    @property
    def size(self) -> tuple[int, int]:
        return self["h"], self["w"]


def given_axes(array: Array, order: str) -> Axes:
    order = order.lower()
    if len(set(order)) != len(order) or not set("nhw") <= set(order) <= set("nvchw"):
        raise PatchmillError(f"--axes {order}: name n, h and w once each, and c or v if there is one ({LEGEND})")
    if len(order) != len(array.shape):
        raise PatchmillError(f"{_named(array)} has {len(array.shape)} axes, but --axes {order} names {len(order)}")
    if not _possible(array, Axes(order, array.shape)):
        raise PatchmillError(
            f"{_named(array)} cannot be read as --axes {order}: a patch has 1 to {MAX_CHANNELS} channels"
            + (", and n runs over the vector, which is listed first" if _scattered(array) else "")
        )
    return _within_limits(array, Axes(order, array.shape))


def found_axes(array: Array, julia: bool, counts: Collection[int], companion: Array | None = None) -> Axes:
    """The one order that fits the shape and one of the label counts. The confusers' shape may settle a doubt.

    Where none fits the counts, it is the likeliest order, so that the caller can name both numbers.
    """
    orders = [Axes(order, array.shape) for order in _ORDERS[julia] if len(order) == len(array.shape)]
    orders = [axes for axes in orders if _possible(array, axes)]
    if not orders:
        raise PatchmillError(
            f"{_named(array)} is not a stack of patches; save it with the axes (n, height, width) and at most "
            f"{MAX_CHANNELS} channels, or name its axes with --axes ({LEGEND})"
        )
    orders = [axes for axes in orders if MAX_CHANNELS < min(axes.size) <= max(axes.size) <= MAX_SIDE] or orders[:1]
    # A count that happens to equal a side must not turn square patches into oblong ones across the array.
    if any(map(_square, orders)):
        orders = [axes for axes in orders if _usual(axes) or _square(axes)]
    fitting = [axes for axes in orders if not counts or axes["n"] in counts or axes.rows in counts]
    # A short axis is channels rather than views, unless the labels count the views.
    if any("v" not in axes.order for axes in fitting):
        fitting = [axes for axes in fitting if "v" not in axes.order]
    if len(fitting) > 1 and companion is not None and len(companion.shape) == len(array.shape):
        fitting = [axes for axes in fitting if Axes(axes.order, companion.shape).size == axes.size] or fitting
    if not counts:
        fitting = list(filter(_square, fitting)) or fitting
    # NumPy and h5py users put patches first, so a tie goes that way. Julia users do both.
    if fitting and not julia and _usual(fitting[0]):
        del fitting[1:]
    if len(fitting) > 1:
        choices = " or ".join(f"--axes {axes.order} ({axes.rows:,} of {axes['h']}×{axes['w']})" for axes in fitting)
        raise AmbiguousSourceError(f"{_named(array)}: cannot tell which axis runs over the patches; choose {choices}")
    return _within_limits(array, (fitting or sorted(orders, key=_square, reverse=True))[0])


def usual_axes(array: Array, julia: bool) -> Axes:
    """For a known layout, whose patches always run along the first stored axis."""
    for order in _ORDERS[julia][:2]:
        if len(order) == len(array.shape) and _possible(array, Axes(order, array.shape)):
            return _within_limits(array, Axes(order, array.shape))
    return found_axes(array, julia, ())


def axes_like(array: Array, model: Axes) -> Axes:
    """The order of masks or confusers: that of the patches, with or without channels and views."""
    bare = model.order.replace("v", "")
    gray = bare.replace("c", "")
    orders = [model.order, model.order.replace("c", ""), bare, gray, gray.replace("n", "nc"), gray + "c"]
    orders += ["n" + order.replace("n", "") for order in orders]
    fitting = [Axes(order, array.shape) for order in orders if len(order) == len(array.shape)]
    fitting = [axes for axes in fitting if _possible(array, axes)]
    if not fitting:
        raise PatchmillError(f"{_named(array)} is not shaped like the patches ({model.order}); save them alike")
    return _within_limits(array, next((axes for axes in fitting if axes.size == model.size), fitting[0]))


def _named(array: Array) -> str:
    key = "" if array.key == array.file.name else f", {array.key}"
    return f"{array.file}{key} ({summary(array)})"


def _scattered(array: Array) -> bool:
    return array.gathered or array.runs is not None


def _usual(axes: Axes) -> bool:
    return axes.order[0] == "n"


def _square(axes: Axes) -> bool:
    return axes["h"] == axes["w"]


def _possible(array: Array, axes: Axes) -> bool:
    return 1 <= axes["c"] <= MAX_CHANNELS and (_usual(axes) or not _scattered(array))


def _within_limits(array: Array, axes: Axes) -> Axes:
    if max(axes.size) > MAX_SIDE:
        raise PatchmillError(
            f"{_named(array)}: read as {axes.order}, its patches are {axes['h']}×{axes['w']}, past the limit of "
            f"{MAX_SIDE} a side; cut smaller patches, or correct the order with --axes"
        )
    if axes.rows > MAX_ROWS or array.size // max(1, axes["n"]) * array.dtype.itemsize > MAX_DECODED_BYTES:
        raise PatchmillError(
            f"{_named(array)} is past the limit of {MAX_ROWS:,} patches, or of {MAX_DECODED_BYTES:,} bytes for one "
            "identity's views; split it into smaller arrays"
        )
    return axes

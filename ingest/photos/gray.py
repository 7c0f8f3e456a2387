"""The one rule by which a photo's values, of any depth, become 8-bit gray.

Values that fill a usual range keep their brightness. Others are stretched over the range of the scene itself, which
stuck pixels and no-data margins are no part of, unless that would show only noise. Hidden pixels are filled in.
"""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.photos.keypoints import Gray
from patchmill.ingest.sources.images.channels import Mask

Range = tuple[float, float]
Sample = NDArray[np.float64]

SAMPLE = 2**14
FILLED = 3 / 8
"""The share of a usual range that a well-exposed photo spans, at least."""


def eight_bits(values: NDArray[Any], shown: Mask | None = None) -> Gray:
    """Where `shown` is false or a value is not finite, the value has no effect on the result."""
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        shown = finite if shown is None else shown & finite
    visible = values.ravel() if shown is None else values[shown]
    if not visible.size:
        return np.zeros(values.shape, np.uint8)

    sample = _sample(visible)
    # What is fit for a screen may have a small subject. Elsewhere, a small hot object must not flatten all the rest.
    displayable = values.dtype == np.uint8 or 0 <= sample[0] <= sample[-1] <= 1
    low, high = _scene_range(sample, tail=0.001 if displayable else 0.02)
    whites = [np.iinfo(values.dtype).max] if values.dtype in (np.uint8, np.uint16) else [1, 255, 65535]
    white = next((white for white in whites if high <= white), np.inf)
    if low >= 0 and high - low >= FILLED * white:
        return _mapped(values, _with_data(values, shown, sample, (0, white), displayable), (0, white))

    step = min(np.diff(np.unique(sample)).min(initial=np.inf), white / 255)  # the least change that is not noise
    if low < high:
        low, high = window = _extremes(visible, low - (high - low) / 4, high + (high - low) / 4)
        gray = _mapped(values, _with_data(values, shown, sample, window, displayable), window)
        within, level = (low <= values) & (values <= high), (high - low) / 255
        grain, detail = _grain_and_detail(gray, within if shown is None else within & shown)
        if detail > max(0.8 * grain, 1.5 * step / level):
            return gray
        step = max(step, grain * level)

    # The bulk is blank, so whatever lies outside it is the picture. Noise gets at most one gray level.
    span = max(sample[-1] - sample[0], 255 * step)
    return _mapped(values, shown, (0, whites[0]) if displayable else (sample[0], sample[0] + span))


def _sample(visible: NDArray[Any]) -> Sample:
    """Sorted. Each value is the median of three near pixels, which a stuck one does not reach."""
    places = np.random.default_rng(0).integers(visible.size, size=SAMPLE)
    a, b, c = (visible.take(places + step, mode="wrap") for step in (0, 2, 4))
    return np.sort(np.clip(a, np.minimum(b, c), np.maximum(b, c)).astype(float))


def _scene_range(sample: Sample, tail: float) -> Range:
    """Without the lowest and the highest value, which may fill a margin, and what lies far from all but the tails."""
    inner = sample[(sample[0] < sample) & (sample < sample[-1])]
    if not len(inner):
        return sample[0], sample[0]
    low, high = inner[[int(tail * len(inner)), -1 - int(tail * len(inner))]]
    near = inner[abs(inner - (low + high) / 2) <= 2.5 * (high - low)]
    return near[0], near[-1]


def _extremes(visible: NDArray[Any], low: float, high: float) -> Range:
    near = visible[(low <= visible) & (visible <= high)]
    return float(near.min()), float(near.max())


def _with_data(
    values: NDArray[Any], shown: Mask | None, sample: Sample, window: Range, displayable: bool
) -> Mask | None:
    """A value that lies alone beyond the window stands for no data. On a screen, only in a margin: it may be ink."""
    for strays in sample[sample < window[0]], sample[sample > window[1]]:
        if len(strays) and strays[0] == strays[-1]:
            data = values != strays[0]
            if not displayable or np.r_[data[0], data[-1], data[:, 0], data[:, -1]].mean() < 0.9:
                shown = data if shown is None else shown & data
    return shown


def _mapped(values: NDArray[Any], shown: Mask | None, window: Range) -> Gray:
    """With `window` from black to white."""
    low, high = map(float, window)
    if values.dtype == np.uint8 and (low, high) == (0, 255):
        return np.ascontiguousarray(values) if shown is None else _filled(values, shown)
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = np.subtract(values, low, dtype=np.result_type(values, np.float32), order="C")
        scaled *= 255 / (high - low)
        outside = (scaled < -0.5) | (scaled > 255.5)
        gray: Gray = np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)
    if shown is not None:
        gray, outside = _filled(gray, shown), outside & shown
    if outside.any():  # a stuck pixel takes its neighbours' value, and a larger patch stays black or white
        np.copyto(gray, cv2.medianBlur(gray, 3), where=outside)
    return gray


def _grain_and_detail(gray: Gray, within: Mask) -> tuple[float, float]:
    """The deviation of the noise, and the strongest contrast among blocks, in which noise averages out."""
    scene = np.where(cv2.medianBlur(within.view(np.uint8), 3), gray, np.float32("nan"))
    side = max(min(16, min(gray.shape) // 12), 4, max(gray.shape) // 100)  # if it can be, larger than a JPEG's blocks
    rows, columns = gray.shape[0] // side, gray.shape[1] // side
    blocks = scene[: rows * side, : columns * side].reshape(rows, side, columns, side).sum(1).sum(2) / side**2
    fine, coarse = _contrasts(scene[:: max(1, side // 8), :: max(1, side // 8)]), _contrasts(blocks)
    if not len(fine) or not len(coarse):
        return 0, 0
    return 1.25 * float(fine.mean()), float(np.quantile(coarse, 0.999))


def _contrasts(image: NDArray[Any]) -> NDArray[Any]:
    """Of each pixel with the mean of its four neighbours, where all are known."""
    around = image[:-2, 1:-1] + image[2:, 1:-1] + image[1:-1, :-2] + image[1:-1, 2:]
    contrasts = abs(image[1:-1, 1:-1] - around / 4)
    return np.asarray(contrasts[np.isfinite(contrasts)])


def _filled(gray: Gray, shown: Mask) -> Gray:
    """What is hidden continues what is shown, so smoothly that neither it nor its outline has keypoints."""
    values = _continued(np.ascontiguousarray(gray, np.float32), np.ascontiguousarray(shown))
    return np.asarray(np.rint(values), np.uint8)


def _continued(values: NDArray[Any], known: Mask) -> NDArray[Any]:
    """Laplace's equation, solved roughly from coarse to fine. Its solutions have no blobs."""
    if known.all() or not known.any():
        return values
    weights = cv2.pyrDown(known.astype(np.float32))
    halved = _continued(cv2.pyrDown(values * known) / weights.clip(min=1e-6), weights > weights.max() / 2)
    result, mask = cv2.pyrUp(halved, dstsize=values.shape[::-1]), known.view(np.uint8)
    for _ in range(2 if values.size > 2**14 else 16):
        result = cv2.blur(cv2.copyTo(values, mask, result), (3, 3))
    return cv2.copyTo(values, mask, result)

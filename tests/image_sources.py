"""Small image sources for tests, and what a reader makes of them."""

import io

import numpy as np
from PIL import Image

from patchmill.ingest.base.labels import CONFUSER
from patchmill.ingest.sources.source import BadRows


def noise(*shape, dtype=np.uint8, seed=0):
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "f":
        return rng.random(shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def encoded(pixels, form="PNG", **settings):
    stream = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(stream, form, **settings)
    return stream.getvalue()


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def save(path, pixels, form="PNG"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded(pixels, form))


def rows_of(part, start=0):
    """Each row's pixels, or the reason that it has none."""
    rows = []
    for block in part.read(start):
        rows += [block.reason] * block.rows if isinstance(block, BadRows) else list(block.pixels)
    assert len(rows) == part.rows - start
    return rows


def assert_pixels(part, expected):
    """From the first row, and when resumed in the middle, at the last row and at the end."""
    for start in (0, part.rows // 2, part.rows - 1, part.rows):
        for row, wanted in zip(rows_of(part, start), expected[start:], strict=True):
            np.testing.assert_array_equal(row, wanted, strict=True)


def bad_rows(part):
    return {row: reason for row, reason in enumerate(rows_of(part)) if isinstance(reason, str)}


def labels_of(part):
    assert len(part.labels.codes) == part.rows
    return [None if code == CONFUSER else part.labels.values[code] for code in part.labels.codes]


def said(source):
    return "\n".join(source.reading)

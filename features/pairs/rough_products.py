"""The products of unit vectors, rounded to bytes. With integer dot-product instructions, that is four times as fast."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

GRAPH = (
    b'\x08\x08:h\n \n\x01a\n\x01b\n\x04zero\x12\x01c"\rMatMulInteger:\x00\x12\x01gZ\x0f\n\x01a\x12\n\n\x08\x08\x02\x12'
    b"\x04\n\x00\n\x00Z\x0f\n\x01b\x12\n\n\x08\x08\x03\x12\x04\n\x00\n\x00Z\x0e\n\x04zero\x12\x06\n\x04\x08\x02\x12\x00"
    b"b\x0f\n\x01c\x12\n\n\x08\x08\x06\x12\x04\n\x00\n\x00B\x04\n\x00\x10\x11"
)
"""In ONNX: (uint8[?,?] a, int8[?,?] b, uint8 zero) => (int32[?,?] c) { c = MatMulInteger(a, b, zero) }."""
LEVELS = 126
"""The unsigned factor has only seven bits, since AVX2 adds two products in sixteen."""


@cache
def session() -> Any:
    """None without ONNX Runtime. NumPy has no fast product of integers."""
    try:
        from patchmill.features.onnx_model import open_session
    except ImportError:
        return None
    return open_session(GRAPH, threads=1)


class RoughProducts:
    """Those of each row of `a` with each of `b`. Times `scale`, they are off by the standard deviation `error`."""

    def __init__(self, a: NDArray[np.float32], b: NDArray[np.float32]) -> None:
        low, high = a.min(initial=0), a.max(initial=0)
        step_a, step_b = (high - low) / LEVELS, abs(b).max() / LEVELS
        zero = np.rint(-low / step_a)
        self._a, self._zero = (np.rint(a / step_a) + zero).astype(np.uint8), np.array(zero, np.uint8)
        self._b = np.ascontiguousarray(np.rint(b.T / step_b).astype(np.int8))
        self.scale, self.error = float(step_a * step_b), float(np.hypot(step_a, step_b) / np.sqrt(12))

    def blocks(self, rows: int) -> Iterator[NDArray[np.int32]]:
        for start in range(0, len(self._a), rows):
            yield session().run(None, {"a": self._a[start : start + rows], "b": self._b, "zero": self._zero})[0]

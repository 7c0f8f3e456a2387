"""A model: a function from patches to descriptors, with the facts that its patches must agree with."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from patchmill.ingest.base.allocation import usable_cores
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.corpus.manifest import Radii
from patchmill.ingest.patch_kind import PatchKind

Array = Any
"""A NumPy array or a torch tensor. Tensors pass through a model as they are, so they stay on their GPU."""
Shape = tuple[int, int]
"""A patch's height and width."""

CPU_PIXELS, GPU_PIXELS = 2**17, 2**23
"""A batch for one of a CPU's cores, and one that fills a GPU."""


def on_host(values: Array) -> NDArray[Any]:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


def default_threads() -> int:
    """Libraries count the node's cores, but a job may have been granted fewer."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    wanted = int(asked) if asked.isdecimal() else psutil.cpu_count(logical=False)
    return min(wanted or usable_cores(), usable_cores())


@dataclass(frozen=True, kw_only=True)
class Model:
    """`open_model` makes one. A fact is None where the model does not record it."""

    name: str
    function: Callable[[Array], Array]
    """From float32 (N, 1, height, width), or 2 channels with a mask. Without a mask, every pixel is valid."""
    shape: Shape | None = None
    log_polar: bool | None = None
    radii: Radii | None = None
    detector: str | None = None
    """The one at whose keypoints its patches were cut."""
    takes_masks: bool = False
    length: int | None = None
    """Of a descriptor."""
    weights: str | None = None
    """Their fingerprint, which a run shares with its exported files."""
    arithmetic: str | None = None
    """The library and the precision, where those and the weights decide the function: no code of the user's runs."""
    checkpoint: Any = None
    """That of a run. Only the layers above look into it."""
    metadata: dict[str, str] = field(default_factory=dict)
    """That of an ONNX file."""

    device: str | None = None
    """Where it computes, or None if it does so wherever the patches are."""
    batch_pixels: int = CPU_PIXELS
    threads: int = field(default_factory=default_threads)

    def __call__(self, patches: Array) -> Array:
        descriptors = self.function(patches if self.takes_masks else patches[:, :1])
        if descriptors.ndim < 2 or len(descriptors) != len(patches):
            raise PatchmillError(
                f"{self.name} must give a row for each of {len(patches)} patches, but gives the shape "
                f"{tuple(descriptors.shape)}"
            )
        return descriptors.reshape(len(patches), -1)

    def batch_size(self, shape: Shape) -> int:
        return max(1, self.batch_pixels // math.prod(shape))

    def descriptor_length(self, shape: Shape, channels: int = 1) -> int:
        return self.length or int(self(np.zeros((2, channels, *shape), np.float32)).shape[1])

    @property
    def kind(self) -> PatchKind:
        """The patches that it is for. Its checks refuse any others."""
        return PatchKind(self.shape, self.log_polar, self.radii)

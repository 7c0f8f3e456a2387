"""The one way to open a model."""

import os
import pkgutil
from pathlib import Path
from typing import Any

from patchmill.features.model import Array, Model
from patchmill.ingest.base.errors import needing_the_extra


def _standardised(patches: Array) -> Array:
    """The cosine of two results is the patches' normalised cross-correlation. Invalid pixels count as the mean."""
    pixels = patches[:, 0].reshape(len(patches), -1)
    mask = patches[:, 1].reshape(pixels.shape) if patches.shape[1] == 2 else pixels * 0 + 1
    weights = mask + 1e-12  # a patch may have no valid pixel
    weights = weights / weights.sum(1)[:, None]
    for _ in range(2):  # after one pass, a flat patch would keep the rounding of its mean
        pixels = pixels - (weights * pixels).sum(1)[:, None]
    variance = (weights * pixels**2).sum(1)[:, None]
    return mask * pixels / (variance + 1e-7) ** 0.5


NAMED = {"pixels": Model(name="pixels", function=_standardised, takes_masks=True, batch_pixels=2**20)}


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()  # a run's folder may have any name


def open_model(model: Any, *, checkpoint: str = "best", network: Any = None, **placement: Any) -> Model:
    """Open a run's folder, a checkpoint, an ONNX file, a model's name or a module. A path comes before a name.

    `checkpoint` is "best" or "last", and `network` is the user's own network, if the run trained one. `placement`
    takes the commands' flags `device`, `precision`, `kernels` and `threads`. Without any of those, a module stays
    where it is, every other model runs on the CPU, and none of torch's settings change.
    """
    if isinstance(model, Model):
        return model
    if isinstance(model, str | os.PathLike):
        model = Path(model)
        if str(model) in NAMED and not model.exists():
            return NAMED[str(model)]
        if is_onnx(model):
            with needing_the_extra("export"):
                from patchmill.features.onnx_model import open_onnx
            return open_onnx(model, placement.get("device", "cpu"), placement.get("threads"))
    # Runs and modules need torch, which lives in the layer above. This is the only place that reaches up to it.
    open_torch_model = pkgutil.resolve_name("patchmill.train.inference:open_torch_model")
    opened: Model = open_torch_model(model, checkpoint, network, placement)
    return opened

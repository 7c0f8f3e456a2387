"""Where `eval` and `report` compare descriptors. Each model gets --device itself, and refuses what it cannot use."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch

from patchmill.train.engine import start_device
from patchmill.train.settings import Placement


def scoring_device(placement: Placement, models: Iterable[Path]) -> torch.device:
    """ONNX Runtime may be able to use a GPU that torch cannot."""
    is_onnx = [path.suffix.lower() == ".onnx" and not path.is_dir() for path in models]
    if any(is_onnx) and not torch.cuda.is_available():
        placement = replace(placement, device="cpu")
    return start_device(placement)

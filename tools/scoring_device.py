"""Where `eval` and `report` compare descriptors, and where their models compute them."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch

from patchmill.features.opening import is_onnx
from patchmill.train.engine import start_device
from patchmill.train.settings import Placement


def scoring_device(placement: Placement, models: Iterable[Path]) -> tuple[torch.device, str]:
    """Torch's device, and the one to open the models on.

    ONNX Runtime may have a GPU that torch lacks, or lack one that torch has, so it is given --device as it was typed.
    """
    if not any(map(is_onnx, models)):
        device = start_device(placement)
        return device, str(device)
    own = placement if torch.cuda.is_available() else replace(placement, device="cpu")
    return start_device(own), placement.device

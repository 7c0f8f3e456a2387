"""The shape of the kernels' work."""

from functools import cache

import torch

LANES = 128
"""The channel count that every layer is folded to."""
ROWS = 32
TILE = ROWS * LANES
"""Every layer's activations for one patch are a whole number of tiles."""


@cache
def programs(device: torch.device) -> int:
    """How many programs share a sum. Triton's interpreter gets three, so that their shares come out uneven."""
    return 8 * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 3

"""How many programs a kernel is launched with."""

from functools import cache

import torch

LANES = 128
"""The channel count that every layer is folded to."""


@cache
def programs(device: torch.device, each: int = 8) -> int:
    """`each` programs a multiprocessor. Triton's interpreter gets three, so that their shares come out uneven."""
    return each * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 3

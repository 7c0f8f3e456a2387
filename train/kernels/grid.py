"""What a card offers a kernel: how many programs, and how much shared memory for each."""

from functools import cache

import torch

LANES = 128
"""The channel count that every layer is folded to."""


@cache
def programs(device: torch.device, each: int = 8) -> int:
    """`each` programs a multiprocessor. Triton's interpreter gets three, so that their shares come out uneven."""
    return each * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 3


@cache
def shared_memory(device: torch.device) -> int:
    """The bytes that one program may use. Off a GPU, as much as on an A100."""
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin if device.type == "cuda" else 166_912

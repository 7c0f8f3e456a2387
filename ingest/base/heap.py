"""Two hints to glibc's allocator. Other allocators are left as they are."""

import ctypes

import numpy as np


def reuse_freed_memory() -> None:
    """Once glibc has seen a buffer this large freed, it reuses smaller ones instead of faulting each in afresh."""
    np.empty(31 * 2**20, np.uint8)


def return_freed_memory() -> None:
    """What threads have freed stays in their own heaps, so the next phase's memory would come on top of it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)

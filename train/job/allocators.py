"""The settings of the memory allocators that suit a step. They affect the whole process."""

import ctypes
import os
import platform

import torch


def keep_freed_memory() -> None:
    """Have glibc keep what a step frees, so that the next need not fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 2**30)
        # Larger blocks still go back to the system, so that they cannot fragment the heap. Old glibc stops at 32 MiB.
        mallopt(mmap_threshold, 128 * 2**20) or mallopt(mmap_threshold, 32 * 2**20)


def grow_segments() -> None:
    """Have CUDA's allocator map pages as it needs them, so that it strands none between a step's large tensors.

    Whoever has set the allocator up knows better.
    """
    if not (os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF")):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")

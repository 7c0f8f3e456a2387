"""Where each storage is supposed to be, and who last wrote it."""

import threading
import weakref

import torch

from simulated_gpu import MEMORY
from simulated_gpu.faults import RACE, fault
from simulated_gpu.streams import current_stream, host

true_device = torch._C.TensorBase.device.__get__


class _Usage:
    """The bytes of tensors on this process's GPU. The allocator's slack is modelled in `tests/allocator.py`."""

    def __init__(self):
        self.now, self.peak, self.fraction, self._lock = 0, 0, 1.0, threading.RLock()

    def take(self, size):
        with self._lock:
            if self.now + size > self.fraction * MEMORY:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
            self.now += size
            self.peak = max(self.peak, self.now)

    def give_back(self, size):
        with self._lock:
            self.now -= size


usage = _Usage()


class Mark:
    """`GPU` is None on the host. A storage with no mark was made inside C++, and belongs wherever it is used."""

    def __init__(self, gpu, pinned):
        self.gpu, self.pinned = gpu, pinned
        self.streams = set() if gpu is None else {current_stream(gpu)}
        """Those that the allocator knows to use it."""
        self.written = None if gpu is None else current_stream(gpu).tick()


def mark_of(tensor):
    return vars(tensor.untyped_storage()).get("mark") if true_device(tensor).type == "cpu" else None


def gpu_of(tensor):
    return getattr(mark_of(tensor), "gpu", None)


def is_on_host(tensor):
    return (found := mark_of(tensor)) is not None and found.gpu is None


def mark(tensor, gpu, pinned=False):
    if true_device(tensor).type == "cpu":
        storage = tensor.untyped_storage()
        storage.mark = Mark(gpu, pinned)
        if gpu is not None:
            usage.take(storage.nbytes())
            weakref.finalize(storage.mark, usage.give_back, storage.nbytes())
    return tensor


def use(tensor, stream, blocking=False):
    """A `blocking` use is over before the tensor can be freed."""
    found = mark_of(tensor)
    if not (stream.clock.has_seen(found.written) or host.has_seen(found.written)):
        fault(RACE, "a tensor is used on a stream that never waited for its writer")
    if stream not in found.streams and not blocking:
        fault(RACE, "a tensor is used on another stream without record_stream, so its memory may be reused too soon")


def read_on_host(tensor):
    if is_on_host(tensor) and (written := mark_of(tensor).written) and not host.has_seen(written):
        fault(RACE, "the host reads a non_blocking copy that it has not waited for")

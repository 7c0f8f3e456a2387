"""Streams and events. All work is done at once, but vector clocks say what a real GPU would have guaranteed."""

import threading
import time
import weakref
from contextlib import contextmanager

import torch

from simulated_gpu import GPUS
from simulated_gpu.faults import culprit


class _Thread(threading.local):
    gpu = 0
    quiet = False
    """Whether the simulated GPU is doing work of its own, to which no rule applies."""
    drains = None
    """A list, while `steps` wants to know where this thread waits until the GPU is idle."""

    def __init__(self):
        self.streams = {}


thread, _ticking, _streams = _Thread(), threading.RLock(), weakref.WeakSet()


class Clock(dict):
    """For each stream, how many of its operations are known to have finished."""

    def learn(self, other):
        for stream, ticks in list(other.items()):
            self[stream] = max(self.get(stream, 0), ticks)

    def has_seen(self, moment):
        stream, ticks = moment
        return self.get(stream, 0) >= ticks


host = Clock()


def gpu_index(device=None):
    if isinstance(device, int):
        return device
    index = None if device is None else torch.device(device).index
    return thread.gpu if index is None else index


def _wait_for(clock, why):
    """The host waits. That is harmless as long as the current stream has later work to get on with."""
    host.learn(clock)
    stream = current_stream()
    if thread.drains is not None and clock.get(stream, 0) >= stream.clock.get(stream, 0):
        thread.drains.append(f"{why} at {culprit()}")


class Event:
    def __init__(self, **_):
        self.clock, self.time = Clock(), None

    def record(self, stream=None):
        self.clock, self.time = Clock((stream or current_stream()).clock), time.perf_counter()

    def synchronize(self):
        _wait_for(self.clock, "waiting for the newest event")

    def elapsed_time(self, later):
        return (later.time - self.time) * 1e3


class Stream:
    def __init__(self, device=None, **_):
        self.gpu, self.clock = gpu_index(device), Clock()
        _streams.add(self)

    def tick(self):
        """One more operation. Returns its moment."""
        with _ticking:
            self.clock[self] = self.clock.get(self, 0) + 1
            return self, self.clock[self]

    def record_event(self):
        event = Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.clock.learn(event.clock)

    def wait_stream(self, other):
        self.clock.learn(other.clock)

    def synchronize(self, why="synchronize"):
        _wait_for(self.clock, why)


_defaults = [Stream(gpu) for gpu in range(GPUS)]


def current_stream(device=None):
    gpu = gpu_index(device)
    return thread.streams.get(gpu) or _defaults[gpu]


def synchronize(_device=None):
    for stream in list(_streams):
        stream.synchronize()


@contextmanager
def on_stream(stream):
    usual, thread.streams[stream.gpu] = thread.streams.get(stream.gpu), stream
    try:
        yield
    finally:
        thread.streams[stream.gpu] = usual


class OnDevice:
    def __init__(self, device):
        self.gpu = gpu_index(device)

    def __enter__(self):
        self.usual, thread.gpu = thread.gpu, self.gpu

    def __exit__(self, *_):
        thread.gpu = self.usual


@contextmanager
def quiet():
    usual, thread.quiet = thread.quiet, True
    try:
        yield
    finally:
        thread.quiet = usual

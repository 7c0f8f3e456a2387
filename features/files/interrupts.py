"""Ctrl-C that always stops a command. h5py's callbacks would swallow one in seven, and turn some into a SystemError."""

import _thread
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

UNSAFE_MODULES = "h5py", "weakref"
"""h5py lists its open objects by weak references, whose callbacks run wherever an object is dropped."""
RETRY_SECONDS = 0.005


@contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C waits until h5py has returned. A program that handles the signal itself is left alone."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, _interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _interrupt(_: int, frame: FrameType | None) -> None:
    modules = (caller.f_globals.get("__name__", "") for caller, _ in traceback.walk_stack(frame))
    if not any(module.partition(".")[0] in UNSAFE_MODULES for module in modules):
        raise KeyboardInterrupt
    threading.Timer(RETRY_SECONDS, _thread.interrupt_main).start()

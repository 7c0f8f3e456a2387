"""Ingest in a process of its own that is killed, paused or starved of disk at a chosen point."""

import io
import multiprocessing
import os
import resource
import signal
import sys
from itertools import count

from patchmill.ingest import PatchmillError, ingest
from patchmill.ingest.build import spill
from patchmill.ingest.sources.arrays import flat

KILLED = -signal.SIGKILL
OUT_OF_SPACE = 28

# Forked from a server that has the imports behind it, a process starts in milliseconds.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["pytest", "patchmill.ingest.build.passes", "patchmill.ingest.sources.hdf5.reader"])


def start(target, *arguments, **settings):
    process = processes.Process(target=target, args=arguments, kwargs=settings, daemon=True)
    process.start()
    return process


def status_of(target, *arguments, **settings):
    process = start(target, *arguments, **settings)
    process.join()
    return process.exitcode


def killed_at(step, *arguments, calls=("pwritev", "replace", "unlink", "mkdir", "rmdir"), **settings):
    """SIGKILL before the `step`th of these calls, by which ingest changes a folder."""
    steps = count()
    _before(calls, lambda: next(steps) >= step and os.kill(os.getpid(), signal.SIGKILL))
    _ingest_in_small_pieces(*arguments, **settings)


def paused(reached, released, *arguments, **settings):
    _before(["pwritev"], lambda: (reached.set(), released.wait()))
    _ingest_in_small_pieces(*arguments, **settings)


def with_files_up_to(size, *arguments, **settings):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    try:
        _ingest_in_small_pieces(*arguments, **settings)
    except PatchmillError as error:
        os._exit(OUT_OF_SPACE if "out of disk space" in str(error) else 2)


def _before(calls, action):
    def hooked(call):
        def hook(*arguments, **settings):
            if call.__name__ != "unlink" or os.path.lexists(arguments[0]):
                action()
            return call(*arguments, **settings)

        return hook

    for name in calls:
        setattr(os, name, hooked(getattr(os, name)))


def _ingest_in_small_pieces(*arguments, **settings):
    """So that a tiny source has many blocks to be cut off between."""
    flat.BLOCK_BYTES, spill.FLUSH_BYTES = 2048, 1024
    sys.stderr = io.StringIO()  # pytest's capture file is subject to the limit on size too
    ingest(*arguments, **settings)

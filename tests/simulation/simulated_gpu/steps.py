"""Training's steps. In a steady one the host must never wait until the GPU is idle, nor copy maps to lay them out."""

import functools

from simulated_gpu import layouts
from simulated_gpu.faults import HOST_SYNC, fault
from simulated_gpu.streams import thread


def watch_trainer(module):
    step = module.Trainer.step

    @functools.wraps(step)
    def watched(trainer, batch):
        layouts.batch_rows = len(batch.patches)
        try:
            return step(trainer, batch)
        finally:
            layouts.batch_rows = None

    module.Trainer.step = watched


def watch_recorder(module):
    """A whole turn of the loop lies between two calls of `follow`: the batch, the step, the log and the other ranks.

    A turn is steady unless it is one of a process's first two, or holds a validation or a checkpoint.
    """
    follow = module.Recorder.follow

    def watched(recorder, outcome):
        follow(recorder, outcome)
        drains, recorder.turns = thread.drains, getattr(recorder, "turns", 0) + 1
        thread.drains = [] if recorder.turns > 1 else None
        if drains and recorder.turns > 2:
            fault(HOST_SYNC, f"step {recorder.step + 1} leaves the GPU idle, by {drains[0]}")

    def excused(method):
        def unwatched(*arguments):
            thread.drains = None
            return method(*arguments)

        return unwatched

    module.Recorder.follow = watched
    for name in "__init__", "validate", "checkpoint":
        setattr(module.Recorder, name, excused(getattr(module.Recorder, name)))

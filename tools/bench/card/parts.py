"""The parts of the acceptance run, in order. They are named here and imported in their own processes."""

from typing import NamedTuple


class Part(NamedTuple):
    name: str
    function: str
    """`module:name`, of a generator that takes the trial."""
    share: int
    """The seconds of eight minutes that are its own, whatever the parts before it have taken."""
    baseline: str | None = None
    """The way of PyTorch that it times. If that runs out of time, nothing of Patchmill's has failed."""


MINUTES = 8
SET_UP = Part("set_up", f"{__package__}.set_up:set_up", 20)
PARTS = (
    Part("self_check", f"{__package__}.correctness:self_check", 45),
    Part("training", f"{__package__}.correctness:training", 50),
    Part("learning", f"{__package__}.correctness:learning", 20),
    Part("resuming", f"{__package__}.correctness:resuming", 35),
    Part("batches", f"{__package__}.batches:batches", 35),
    Part("steps", f"{__package__}.speed:steps", 40),
    Part("kernels", f"{__package__}.speed:kernels", 70),
    Part("first_step", f"{__package__}.start_up:first_step", 30),
    Part("memory", f"{__package__}.memory:memory", 25),
    Part("inference", f"{__package__}.speed:inference", 15),
    Part("describing", f"{__package__}.describing:describing", 15),
    Part("stock", f"{__package__}.speed:baseline", 15, baseline="stock"),
    Part("tuned", f"{__package__}.speed:baseline", 15, baseline="tuned"),
    # Last, so that it gets all that the others have spared: compiling takes longest, and is the hardest to foresee.
    Part("compiled", f"{__package__}.speed:baseline", 40, baseline="compiled"),
)

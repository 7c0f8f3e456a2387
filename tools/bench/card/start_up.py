"""`patchmill train`, from the start of its process to the end of its first step."""

from patchmill.tools.bench.card.trial import Findings, Trial
from patchmill.tools.bench.step.start_up import time_first_step


def first_step(trial: Trial) -> Findings:
    """The second process finds the kernels that the first has built. A check that has passed is not repeated."""
    for caches in "cold", "warm":
        first = time_first_step(str(trial.corpus), trial.flags(), trial.cache, trial.scratch / "builds")
        yield {f"{caches}_s": first.seconds - first.self_check_seconds}

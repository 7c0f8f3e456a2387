"""How long a run would take on a CPU, so that nobody starts by accident what was meant for a GPU."""

import copy
import shlex
import timeit
from dataclasses import replace
from pathlib import Path

import torch

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.reading import Corpus
from patchmill.train.plan import Plan
from patchmill.train.settings import flags_for_a_cpu
from patchmill.train.settling import default_preset

HOUR, DAY = 3600, 86400
TRIAL_SECONDS = 0.2
"""A pass of this length is mostly arithmetic, and so grows with the batch."""


def refuse_if_too_slow(plan: Plan, corpus: Corpus, out: Path) -> None:
    """For a new run with no preset. What is learnt must not depend on the machine, so the user chooses another."""
    settings, step = plan.settings, plan.ranks.leaders(step_seconds(plan))
    seconds, flags = step * settings.last_step, flags_for_a_cpu(settings, corpus.log_polar)
    length = f"{seconds / DAY:,.1f} days" if seconds > DAY else f"{seconds / HOUR:.1f} hours"
    estimate = f"on this CPU, {settings.last_step:,} steps would take about {length}, at {step:,.1f} s each"
    command = f"patchmill train {shlex.quote(corpus.location)} --out {shlex.quote(str(out))} {flags}"
    advice = (
        f"Add {flags}" if settings.init else f"This command suits a CPU, with its own batch and length:\n    {command}"
    )
    if seconds > DAY:
        insisting = (
            "" if plan.refusal else f"\nTo train as planned all the same, add --preset {default_preset(corpus)}."
        )
        raise PatchmillError(f"{estimate}. {advice}{insisting}")
    if seconds > HOUR and not plan.refusal:
        log.warning(f"{estimate}. Training goes on, and Ctrl-C stops it. {advice}")


def step_seconds(plan: Plan) -> float:
    """From the network's forward and backward pass on a few patches."""
    net = copy.deepcopy(plan.engine.net).train()
    engine = replace(plan.engine, net=net)
    rows, count = max(2, plan.settings.batch_size // plan.ranks.size), 2

    def one_pass() -> None:
        torch.autograd.backward(engine(torch.rand(count, net.channels, *net.size)).sum())

    while (seconds := min(timeit.repeat(one_pass, number=1, repeat=2))) < TRIAL_SECONDS and count < rows:
        count = min(4 * count, rows)
    return seconds * rows / count

"""Whole runs of the trainer on the trial's corpus, and the workbench on it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from patchmill.tools.bench.card.trial import Trial
from patchmill.tools.bench.workbench import Workbench
from patchmill.train.job.launch import Launch
from patchmill.train.job.stopping import Stopper
from patchmill.train.job.watchdog import Watchdog
from patchmill.train.run.metrics import METRICS
from patchmill.train.settings import layered
from patchmill.train.start import run_training

ROUNDS = 2


def train_on(trial: Trial, run: Path, flags: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the lines of the run's log."""
    settings, placement = layered(flags)
    with Watchdog(placement.stall_seconds), Stopper() as stopper:
        run_training(trial.corpus, run, settings, placement, stopper, Launch())
    return [json.loads(line) for line in (run / METRICS).read_bytes().splitlines()]


def workbench_for(trial: Trial, preset: str = "recipe", **more: Any) -> Workbench:
    flags = {"corpus": trial.corpus, "rounds": 1 if trial.small else ROUNDS} | trial.flags(preset, **more)
    return Workbench(flags, trial.scratch, brief=trial.small)

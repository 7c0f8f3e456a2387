"""What a run's folder says of the run, whatever state it is in. Nothing is locked or written."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.wording import counted
from patchmill.train.run.folder import RunFolder
from patchmill.train.run.metrics import METRICS
from patchmill.train.settings import Settings

CURVES = ("loss", "fpr95", "top1")
CURVE_POINTS = 400


@dataclass(frozen=True)
class History:
    run: RunFolder
    settings: Settings
    values: dict[str, dict[int, float]]
    """For each of CURVES, its value at each step. A skipped step's loss is NaN."""
    seconds: dict[str, float]
    notes: list[str]
    """What is missing or amiss."""

    @classmethod
    def read(cls, path: Path) -> Self:
        run = RunFolder(path)
        settings, (values, unreadable) = run.settings(), _read_metrics(path / METRICS)
        losses, notes = values["loss"], []
        reached = max(losses, default=0)
        if reached < (settings.steps or 0):
            notes.append(f"It has recorded {reached:,} of {settings.steps:,} steps: it is still running, or stopped.")
        if skipped := [step for step, loss in losses.items() if math.isnan(loss)]:
            notes.append(f"{counted(len(skipped), 'step')} had no finite loss, from step {min(skipped):,}.")
        if reached in skipped:
            notes.append("Its last step had no finite loss, so it has probably diverged.")
        if not values["fpr95"]:
            notes.append("It has not been validated, so it has no validation curves.")
        if unreadable:
            notes.append(f"{counted(unreadable, 'line')} of {METRICS} could not be read. A killed run can leave one.")
        seconds = {phase: spent for phase, spent in run.timing().items() if 0 < spent < math.inf}
        return cls(run, settings, values, seconds, notes)

    def curve(self, name: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Steps and values. Where they are more than a chart can show, neighbours are averaged."""
        steps, values = np.array(sorted(self.values[name].items()), float).reshape(-1, 2).T
        bucket, known = np.arange(len(steps)) // max(1, math.ceil(len(steps) / CURVE_POINTS)), np.isfinite(values)
        with np.errstate(invalid="ignore"):
            means = np.bincount(bucket, np.where(known, values, 0)) / np.bincount(bucket, known)
        return np.bincount(bucket, steps) / np.bincount(bucket), means


def _read_metrics(path: Path) -> tuple[dict[str, dict[int, float]], int]:
    values: dict[str, dict[int, float]] = defaultdict(dict)
    unreadable = 0
    for line in filter(bytes.strip, path.read_bytes().splitlines() if path.is_file() else ()):
        try:
            record = json.loads(line)
            step = int(record["step"])
            for name in record.keys() & CURVES:
                value = math.nan if record[name] is None else float(record[name])
                values[name][step] = value if math.isfinite(value) else math.nan
        except (ValueError, KeyError, TypeError, OverflowError):
            unreadable += 1
    return values, unreadable

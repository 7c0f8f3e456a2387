"""The models of a report, and what a run's folder says of the run, whatever state it is in. Nothing is written."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.handing_on import bare_name, inner_path
from patchmill.ingest.base.wording import counted
from patchmill.train.run.folder import RunFolder
from patchmill.train.run.metrics import METRICS

CURVES = ("loss", "fpr95", "top1")
CURVE_POINTS = 400
STYLES = [f"c{colour} {line}" for line in ("solid", "dashed") for colour in range(8)]
"""Classes of `style.css`."""


class Entry:
    def __init__(self, path: Path, name: str, style: str) -> None:
        self.path, self.name, self.style = path, name, style
        self.notes: list[str] = []
        """What is missing or amiss."""
        self.values: dict[str, dict[int, float]] = defaultdict(dict)
        """For each of CURVES, its value at each step. A skipped step's loss is NaN."""
        self.run = RunFolder(path) if path.is_dir() else None
        if self.run:
            self.settings = asdict(self.run.settings())
            self.shown_settings = self.run.settings().handed_on()
            self.seconds: dict[str, float] = defaultdict(float)
            for phase, spent in self.run.timing().items():
                if 0 < spent < math.inf:
                    self.seconds[phase.partition(" at ")[0]] += spent  # ranks meet at a host
            self._read_metrics(path / METRICS)
            self._note_progress(self.settings["steps"] or 0)

    def curve(self, name: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Steps and values. Where they are more than a chart can show, neighbours are averaged."""
        steps, values = np.array(sorted(self.values[name].items()), float).reshape(-1, 2).T
        bucket, known = np.arange(len(steps)) // max(1, math.ceil(len(steps) / CURVE_POINTS)), np.isfinite(values)
        with np.errstate(invalid="ignore"):
            means = np.bincount(bucket, np.where(known, values, 0)) / np.bincount(bucket, known)
        return np.bincount(bucket, steps) / np.bincount(bucket), means

    def _read_metrics(self, path: Path) -> None:
        unreadable = 0
        for line in path.read_bytes().splitlines() if path.is_file() else ():
            try:
                record = json.loads(line)
                step = int(record["step"])
                for name in record.keys() & CURVES:
                    self.values[name][step] = math.nan if record[name] is None else float(record[name])
            except (ValueError, KeyError, TypeError, OverflowError):
                unreadable += 1
        if unreadable:
            self.notes.append(f"{counted(unreadable, 'line')} of {METRICS} could not be read, as after a kill.")

    def _note_progress(self, steps: int) -> None:
        reached = max(self.values["loss"], default=0)
        if reached < steps:
            self.notes.append(f"It has recorded {reached:,} of {steps:,} steps: it is still running, or stopped.")
        if skipped := [step for step, loss in self.values["loss"].items() if not math.isfinite(loss)]:
            self.notes.append(f"{counted(len(skipped), 'step')} had no finite loss, from step {min(skipped):,}.")
        if reached in skipped:
            self.notes.append("Its last step had no finite loss, so it has probably diverged.")
        if not self.values["fpr95"]:
            self.notes.append("It has not been validated, so it has no validation curves.")


def entries_of(paths: Sequence[Path]) -> list[Entry]:
    """Models go by their own names. Those that are alike go by their relative paths, and failing that by number."""
    names = [bare_name(path) for path in paths]
    names = [name if names.count(name) == 1 else inner_path(str(path)) for name, path in zip(names, paths, strict=True)]
    return [
        Entry(path, name if names.count(name) == 1 else f"{name} ({number + 1})", STYLES[number % len(STYLES)])
        for number, (path, name) in enumerate(zip(paths, names, strict=True))
    ]

"""The trainer's own parts, set up for timing."""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from patchmill.ingest.build import build
from patchmill.ingest.corpus import Corpus
from patchmill.ingest.request import Request
from patchmill.pipeline import Batch
from patchmill.pipeline.devices import device_name
from patchmill.tools.bench.clock import Clock
from patchmill.tools.synth import synthetic_source
from patchmill.train.assembly import first_network, fit, resolve
from patchmill.train.engine import choose_engine, start_device
from patchmill.train.job.watchdog import Watchdog
from patchmill.train.learner import Learner, Outcome
from patchmill.train.settings import PRESETS, from_values, layered


class Workbench:
    """The recipe on a GPU and the cpu preset on a CPU, unless flags say otherwise."""

    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.scratch = scratch
        self.device = start_device(from_values(vars(arguments))[1])
        self.on_gpu = self.device.type == "cuda"
        self.clock = Clock(self.device, arguments.rounds)
        settings, self.placement = layered(
            PRESETS["recipe" if self.on_gpu else "cpu"],
            PRESETS[vars(arguments).get("preset", "recipe")],
            vars(arguments),
            {"steps": 10**6},
        )
        if arguments.corpus is None:
            counts = 8 * settings.identities + 8, settings.views + 2, 8 * settings.confusers
            self.corpus = build([synthetic_source(*counts, 0, self.device)], scratch / "corpus", Request())
        else:
            self.corpus = Corpus(arguments.corpus)
        self.settings, self.sampler = resolve(settings, self.corpus)
        with Watchdog(self.placement.stall_seconds) as watchdog:
            engine = choose_engine(first_network(self.settings, self.corpus), self.device, self.placement, watchdog)
        self.engine, self.reserve = fit(engine, self.settings, self.placement)
        self.learner = Learner(self.engine, self.settings)
        self._pending: Outcome | None = None

    def describe(self) -> dict[str, object]:
        return {
            "device": device_name(self.device) if self.on_gpu else f"CPU, {device_name(self.device)}",
            "torch": torch.__version__,
            "corpus_patches": int(self.corpus.views.sum()),
            "batch": str(self.sampler),
            "width": self.settings.width,
            "path": "fast" if self.engine.fast else "CPU" if self.engine.cpu_path else "reference",
        }

    def step(self, batch: Batch) -> None:
        """As in training, the host reads each step's loss one step late."""
        earlier, self._pending = self._pending, self.learner.step(batch)
        if earlier is not None and earlier.read() is None:
            raise RuntimeError("a step was not finite, so its time means nothing")


@contextmanager
def workbench(arguments: argparse.Namespace) -> Iterator[Workbench]:
    with tempfile.TemporaryDirectory(prefix="patchmill-bench-") as scratch:
        yield Workbench(arguments, Path(scratch))

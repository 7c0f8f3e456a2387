"""The trainer's own parts, set up for timing."""

import argparse
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from patchmill.ingest.build.passes import build
from patchmill.ingest.build.request import Request
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.sources.source import Source
from patchmill.pipeline import Batch
from patchmill.pipeline.batches import Feed
from patchmill.pipeline.devices import device_name
from patchmill.pipeline.stores.mapped import MappedStore
from patchmill.tools.synth.source import synthetic_source
from patchmill.train.clock import Clock
from patchmill.train.engine import start_device
from patchmill.train.guard import Outcome
from patchmill.train.job.watchdog import Watchdog
from patchmill.train.loop import Trainer
from patchmill.train.loss import loss_named
from patchmill.train.plan import first_network, make_plan, resolve
from patchmill.train.race import quickest_plan
from patchmill.train.settings import PRESETS, Settings, from_values, layered


class Workbench:
    """The recipe on a GPU and the cpu preset on a CPU, unless flags say otherwise.

    With `race`, the kernels are chosen as for a long run. Otherwise `auto` is the fast path wherever it applies.
    """

    def __init__(self, flags: Mapping[str, Any], scratch: Path, brief: bool = False, race: bool = False) -> None:
        self.scratch = scratch
        self.device = start_device(from_values(flags)[1])
        self.on_gpu = self.device.type == "cuda"
        self.clock = Clock(self.device, flags["rounds"], brief)
        presets = PRESETS["recipe" if self.on_gpu else "cpu"], PRESETS[flags.get("preset", "recipe")]
        settings, self.placement = layered(*presets, flags, {"steps": 10**6})
        if flags["corpus"] is None:
            self.corpus = build([synthetic_patches(settings, self.device)], scratch / "corpus", Request())
        else:
            self.corpus = Corpus(flags["corpus"])
        self.settings, self.sampler = resolve(settings, self.corpus)
        with Watchdog(self.placement.stall_seconds):
            net, loss = first_network(self.settings, self.corpus, settings.network), loss_named(settings.loss)
            planner = partial(quickest_plan, steps=self.settings.last_step) if race else make_plan
            self.plan = planner(net, loss, self.settings, self.placement, self.device).accepted()
        self.engine, self.trainer = self.plan.engine, Trainer(self.plan, self.corpus.radii)
        self._pending: Outcome | None = None

    def describe(self) -> dict[str, Any]:
        engine = self.engine
        return {
            "device": device_name(self.device) if self.on_gpu else f"CPU, {device_name(self.device)}",
            "torch": torch.__version__,
            "corpus_patches": int(self.corpus.views.sum()),
            "batch": str(self.sampler),
            "width": self.settings.width,
            "path": engine.way,
        }

    def first_batch(self) -> Batch:
        (batch,) = Feed(self.sampler, MappedStore(self.corpus, self.device)).stream(0, 1)
        return batch

    def step(self, batch: Batch) -> None:
        """As in training, the host reads each step's loss one step late."""
        outcome = self.trainer.step(batch)
        self.finish()
        self._pending = outcome

    def finish(self) -> None:
        earlier, self._pending = self._pending, None
        if earlier is not None and earlier.read() is None:
            raise RuntimeError("a step was not finite, so its time means nothing")


def synthetic_patches(settings: Settings, device: torch.device) -> Source:
    """Eight batches' worth."""
    return synthetic_source(8 * settings.identities + 8, settings.views + 2, 8 * settings.confusers, 0, device)


@contextmanager
def workbench(arguments: argparse.Namespace) -> Iterator[Workbench]:
    with tempfile.TemporaryDirectory(prefix="patchmill-bench-") as scratch:
        yield Workbench(vars(arguments), Path(scratch), race=True)

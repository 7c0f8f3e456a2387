"""The trainer as the benchmarks use it. No other benchmark file reaches into its settings or its loop."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from patchmill.ingest import Corpus
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.build.passes import build
from patchmill.ingest.build.request import Request
from patchmill.pipeline import Batch
from patchmill.pipeline.devices import HOST
from patchmill.tools.synth.source import synthetic_source
from patchmill.train import train
from patchmill.train.engine import start_device
from patchmill.train.fine_tuning import first_network
from patchmill.train.race import quickest_plan
from patchmill.train.settings import PRESETS, Placement, Settings, merged
from patchmill.train.settling import settle
from patchmill.train.step import Trainer

Flags = Mapping[str, Any]
"""The keywords of `patchmill.train.train`, with `preset` as a list."""

FEW_PATCHES = {"identities": 4, "views": 2, "confusers": 3}
SHARD_BYTES = 2**24
"""Small enough for the streamed store to have several shards."""
LONG_RUN = {"steps": 10**6, "validate_every": 0}


def device_of(flags: Flags) -> torch.device:
    """This also sets torch's threads and switches, as a run does."""
    return start_device(Placement.among(flags))


def batch_of(flags: Flags) -> dict[str, Any]:
    """As keywords for `Batches`."""
    settings = Settings.among(merged(*(PRESETS[name] for name in flags.get("preset", ())), flags))
    return {"identities": settings.identities, "views": settings.views, "confusers": settings.confusers}


def synthetic_corpus(out: Path, flags: Flags, batches: int, device: torch.device, codec: str | None = None) -> Corpus:
    """Rendered blobs, enough for so many batches."""
    identities, views, confusers = batch_of(flags).values()
    source = synthetic_source(batches * identities + 8, views + 2, batches * confusers, 0, device)
    return build([source], out, Request(shard_size=SHARD_BYTES, compress=codec))


def barely_trained(preset: str, folder: Path) -> Any:
    """The preset's network after one step, in `folder / "run"`. It runs as fast as a trained one."""
    corpus = synthetic_corpus(folder / "corpus", FEW_PATCHES, 1, HOST)
    flags: dict[str, Any] = FEW_PATCHES | {"steps": 1, "validate_every": 0, "device": "cpu"}
    return train(corpus, folder / "run", preset=preset, **flags)


class Stepper:
    """A long run with these flags, taken one step at a time. It writes no log and no checkpoint."""

    def __init__(self, corpus: Corpus, flags: Flags) -> None:
        settings, _ = settle(flags["preset"], {**flags, **LONG_RUN}, corpus)
        self.net, placement = first_network(settings, corpus), Placement.among(flags)
        plan = quickest_plan(self.net, settings, placement, device_of(flags), settings.last_step, radii=corpus.radii)
        if plan.refusal:
            raise PatchmillError(plan.refusal)
        self.dtype, self.kernels, self.estimated_bytes = plan.engine.dtype, plan.engine.way, plan.memory.of(settings)
        self._trainer = Trainer(plan.engine, settings, corpus.radii)
        self._cudnn_searches = torch.backends.cudnn.benchmark

    def step(self, batch: Batch) -> None:
        torch.backends.cudnn.benchmark = self._cudnn_searches  # another stepper in this process may have changed it
        self._outcome = self._trainer.step(batch)

    def finish(self) -> tuple[float, float]:
        """Wait for the last step, and return its loss and its gradient's norm."""
        loss, gradient_norm, skipped = self._outcome.tolist()
        if skipped:
            raise PatchmillError(f"a step with --kernels {self.kernels} was not finite, so its time means nothing")
        return loss, gradient_norm

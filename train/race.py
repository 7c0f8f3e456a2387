"""`--kernels auto` in training on a GPU: each way to run the step is timed once, and the quickest is taken.

A way is built only if the run is long enough to repay that, so a short run may time none.
"""

import copy
import json
import logging
import statistics
import timeit
from contextlib import suppress
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from patchmill.ingest.base.durable import write_atomically
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.pipeline import Batch
from patchmill.train.engine import COMPILING_SECONDS, WAYS, choose_precision, obstacle_to_fast_path
from patchmill.train.job.ranks import ALONE, Ranks
from patchmill.train.job.watchdog import phase, waiting_for
from patchmill.train.kernels.caches import record_of
from patchmill.train.loss import LOSSES
from patchmill.train.network.base import Network
from patchmill.train.plan import Plan, make_plan
from patchmill.train.settings import DESIGN, Placement, Settings
from patchmill.train.step import Radii, Trainer

FEWEST_STEPS = 100
"""Timing a way takes a dozen."""
FIRST_BUILD_SECONDS = {"reference": 0, "fast": 45, "compiled": COMPILING_SECONDS}
LATER_BUILD_SECONDS = {"reference": 0, "fast": 5, "compiled": 30}
"""Allowances for building a way's kernels, and for loading them in a later job."""
HOPE = 0.5
"""A way that has not been timed is expected to take this share of the quickest step so far."""
TOLERANCES = {"bf16": (0.02, 0.45), "fp32": (1e-3, 0.02), "fp64": (1e-3, 0.02)}
"""Between a compiled step's loss and gradients and an eager one's. bf16 alone moves gradients by a fifth."""
WORK = "identities", "views", "confusers", "augment", "dropout", "loss", "optimizer"
"""The settings beside the network's on which a step's time depends."""


def quickest_plan(
    net: Network,
    settings: Settings,
    placement: Placement,
    device: torch.device,
    steps: int,
    ranks: Ranks = ALONE,
    radii: Radii = None,
) -> Plan:
    """For so many more `steps`. The clock may choose differently in each job, so `--deterministic` does not ask it."""
    if placement.kernels == "auto" and device.type == "cuda" and not placement.deterministic:
        way = Race(net, settings, placement, device, ranks, radii).winner(steps)
        if way != "fast":  # that stays `auto`, which falls back if the fast path fails its check
            placement = replace(placement, kernels=way)
    return make_plan(net, settings, placement, device, ranks)


class Race:
    """Each rank times its own share of the batch, alone, on a copy of the network."""

    def __init__(
        self,
        net: Network,
        settings: Settings,
        placement: Placement,
        device: torch.device,
        ranks: Ranks = ALONE,
        radii: Radii = None,
    ) -> None:
        self.net, self.placement, self.device, self.ranks, self.radii = net, placement, device, ranks, radii
        identities, confusers = max(2, settings.identities // ranks.size), settings.confusers // ranks.size
        self.settings = replace(settings, identities=identities, confusers=confusers, steps=1)
        self.precision = choose_precision(device, placement.precision)
        design = {name: getattr(self.settings, name) for name in (*DESIGN, *WORK)}
        subject = design | {"patches": [net.channels, *net.size], "precision": self.precision}
        self.record = record_of("timings", device, subject | {"recompute": placement.recompute})
        self.seconds: dict[str, float] = {}
        """Of a step, for each way that has been timed and has passed its check."""
        with suppress(OSError, ValueError, TypeError):
            self.seconds = {way: float(time) for way, time in dict(json.loads(self.record.read_bytes())).items()}

    def winner(self, steps: int) -> str:
        costs = self._costs(steps)
        with waiting_for("the other ranks to time their kernels", usual_seconds=sum(FIRST_BUILD_SECONDS.values())):
            everyones = self.ranks.everyones(costs)
        # The ways exchange different sums, so all ranks take the same. Only the fast path fits where no other does.
        common = [way for way in costs if all(way in theirs for theirs in everyones)]
        way = min(common, key=lambda way: max(theirs[way] for theirs in everyones), default="fast")
        if times := ", ".join(f"{name} {1e3 * seconds:.1f} ms" for name, seconds in self.seconds.items()):
            log.info(f"kernels auto: chose {way} for {steps:,} steps; a step takes: {times}")
        return way

    def _costs(self, steps: int) -> dict[str, float]:
        """The run's seconds by each way that is ready. The most promising way is tried, until that is one of them."""
        ways = self._ways()
        if len(ways) == 1 or (steps < FEWEST_STEPS and not self.seconds):
            return {ways[0]: 0}
        # This node may have no compiler, so a compiled step is checked in every job.
        ready, built = self.seconds.keys() - {"compiled"}, set()

        def cost(way: str) -> float:
            # Several ranks compile twice: alone for the trial, and then together.
            builds = (way not in built) + (way == "compiled" and self.ranks.size > 1)
            if way not in self.seconds:
                return builds * FIRST_BUILD_SECONDS[way] + steps * HOPE * min(self.seconds.values(), default=0)
            return builds * LATER_BUILD_SECONDS[way] + steps * self.seconds[way]

        while ways and (way := min(ways, key=cost)) not in ready:
            if self.time(way):
                ready.add(way)
                built.add(way)
            else:
                ways.remove(way)
            torch.cuda.empty_cache()
        return {way: cost(way) for way in ways if way in ready}

    def _ways(self) -> list[str]:
        if self.settings.network:  # a user's code may change from job to job, and may not compile
            return ["reference"]
        if self._plan("reference").refusal:
            return ["fast"]
        applies = {
            "reference": True,
            "fast": not obstacle_to_fast_path(self.net, self.device, self.precision, "auto"),
            "compiled": self.settings.loss in LOSSES,
        }
        return [way for way in applies if applies[way]]

    def time(self, way: str) -> bool:
        """Check it, time it, and remember the time. Returns whether it passed: a failure's cause may be mended."""
        try:
            with phase(f"timing {WAYS[way]} on this device", FIRST_BUILD_SECONDS[way], logging.INFO):
                self.seconds[way] = self._step_seconds(way)
        except Exception as error:  # a GPU that we have never seen may fail in any way, and another way may still run
            log.warning(f"--kernels auto leaves out {WAYS[way]}: {error}")
            return False
        with suppress(OSError):  # the next job then times it again
            self.record.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.record, json.dumps(self.seconds).encode())
        return True

    def _step_seconds(self, way: str) -> float:
        batch = _trial_batch(self.net, self.settings, self.device)
        wanted = _loss_and_gradient(self._trainer("reference"), batch) if way == "compiled" else None
        trainer = self._trainer(way)
        if wanted:
            _check(_loss_and_gradient(trainer, batch), wanted, TOLERANCES[self.precision])

        def three_steps() -> None:
            for _ in range(3):
                outcome = trainer.step(batch)
            outcome.cpu()  # which waits for the GPU

        _warming_up, *seconds = timeit.repeat(three_steps, number=1, repeat=4)
        return statistics.median(seconds) / 3

    def _plan(self, way: str) -> Plan:
        return make_plan(copy.deepcopy(self.net), self.settings, replace(self.placement, kernels=way), self.device)

    def _trainer(self, way: str) -> Trainer:
        loss = LOSSES.get(self.settings.loss, LOSSES["supcon"])  # a user's would cost every way the same
        return Trainer(self._plan(way).engine, self.settings, self.radii, loss=loss)


def _trial_batch(net: Network, settings: Settings, device: torch.device) -> Batch:
    """Smooth patches, of which an identity's are alike."""
    rows, generator = torch.arange(settings.batch_size), torch.Generator().manual_seed(0)
    labels = torch.where(rows < settings.labelled, rows // settings.views, -1)
    patterns, noise = torch.rand(2, len(rows), net.channels, 12, 12, generator=generator)
    coarse = torch.lerp(patterns[torch.where(labels < 0, rows, labels)], noise, 0.2)
    patches = F.interpolate(coarse.to(device), net.size, mode="bilinear").contiguous()
    return Batch(patches=patches, labels=labels.to(device), step=0)


def _loss_and_gradient(trainer: Trainer, batch: Batch) -> tuple[Tensor, Tensor]:
    loss, net = trainer.backward(batch).detach(), trainer.net
    gradient = torch.cat([weight.grad.flatten() for weight in net.parameters() if weight.grad is not None])
    net.zero_grad()
    return loss, gradient


def _check(found: tuple[Tensor, Tensor], wanted: tuple[Tensor, Tensor], tolerances: tuple[float, float]) -> None:
    for what, ours, theirs, allowed in zip(("loss", "gradient"), found, wanted, tolerances, strict=True):
        error = float((ours - theirs).norm() / theirs.norm())
        if not error <= allowed:
            raise PatchmillError(f"its {what} is off by {error:.2g}, where {allowed} is allowed")

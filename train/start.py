"""A run, from its start or its last checkpoint to its end: all that comes before and after the loop."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.runs import forget_run
from patchmill.train.engine import start_device
from patchmill.train.evaluate.validation import Scores, open_validation
from patchmill.train.forecast import refuse_if_too_slow
from patchmill.train.job.launch import Launch
from patchmill.train.job.pacing import Pacer
from patchmill.train.job.ranks import joined
from patchmill.train.job.stopping import Stopper, name_of
from patchmill.train.job.watchdog import phase
from patchmill.train.loop import Trainer
from patchmill.train.loss import loss_named
from patchmill.train.plan import first_network, resolve
from patchmill.train.race import quickest_plan
from patchmill.train.recorder import Recorder
from patchmill.train.run.folder import RunFolder, same_run
from patchmill.train.run.writer import Writer
from patchmill.train.settings import Placement, Settings
from patchmill.train.user_code import Function


@dataclass(frozen=True)
class Ending:
    step: int
    best: Scores | None
    stopped_by: str | None = None

    def __str__(self) -> str:
        if self.stopped_by:
            return f"stopped by {self.stopped_by} after step {self.step:,}; the same command resumes"
        return f"{self.step:,} steps" + (f"; best validation {self.best}" if self.best else "")


def run_training(
    location: str | os.PathLike[str],
    out: Path,
    settings: Settings,
    placement: Placement,
    stopper: Stopper,
    launch: Launch,
    *,
    network: str | Function | None = None,
    loss: str | Function | None = None,
    preset_named: bool = True,
) -> Ending:
    """`settings` are the user's, so the code that they name is run. A function is given as `network` or `loss`."""
    network, objective = network or settings.network, loss_named(loss or settings.loss)
    with ExitStack() as stack:
        with phase("starting the device"):
            device = start_device(placement, launch)
        ranks = stack.enter_context(joined(launch, device, placement.stall_timeout))
        with phase("opening the corpus"):
            run = RunFolder(out)
            corpus = run.open_corpus(location)
            ranks.insist_on_same("corpus", corpus.fingerprint)
            ranks.insist_on_same("settings", settings)
            settings, sampler = resolve(settings, corpus)
        with phase("looking for a checkpoint"):
            last, best = ranks.leaders(stack.enter_context(run.held()) if ranks.leads else (None, None))
            settings = same_run(run, last or best, settings, corpus, placement.extend)
        if last is not None and last.step == settings.steps:
            log.info(f"{out} has already finished")
            forget_run(corpus.path, out)
            return Ending(last.step, Scores(**best.scores) if best and best.scores else None)

        net = last.network(network) if last else first_network(settings, corpus, network)
        net.load_state_dict(ranks.leaders(net.state_dict()))  # another node's libraries may round another way
        steps = settings.last_step - (last.step if last else 0)
        plan, feed = quickest_plan(net, objective, settings, placement, device, steps, ranks, corpus.radii), None
        if device.type == "cpu" and not (preset_named or network or last):
            refuse_if_too_slow(plan, corpus, out)
        log.info(f"running {plan.accepted().engine.description}")
        stack.enter_context(_advising(lambda: plan.ways_to_need_less(feed.store if feed else None)))
        with phase("preparing the data"):
            plan = plan if last or best else plan.with_window(sampler)
            feed = plan.open_feed(sampler)
            stack.callback(feed.store.close)
            validation = open_validation(corpus, plan.engine, plan.settings, ranks)
        with phase("preparing the optimiser"):
            trainer, writer = Trainer(plan, corpus.radii, last), None
            if ranks.leads:
                run.begin(plan.settings, corpus)
                writer = stack.enter_context(closing(Writer(run, last.step if last else 0)))
            recorder = Recorder(writer, corpus, plan, trainer.optimisers, last, best)

        start = f"resuming from step {last.step:,} of" if last else "training for"
        log.info(f"{start} {settings.steps:,} steps of {sampler}")
        batches = stack.enter_context(closing(feed.stream(recorder.step, settings.steps)))
        reason = trainer.run(batches, validation, recorder, Pacer(stopper, ranks, device, plan.engine.compiled))
        recorder.finish()
        if ranks.leads and recorder.step == settings.steps:
            forget_run(corpus.path, out)
        return Ending(recorder.step, recorder.best, name_of(reason) if reason else None)


@contextmanager
def _advising(ways: Callable[[], list[str]]) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        flags = f"It would need less with {' or '.join(ways())}; or start" if ways() else "Otherwise start"
        raise PatchmillError(
            f"the GPU ran out of memory; is another process using it? {flags} a new run with a smaller batch"
        ) from error

"""A run, from its start or its last checkpoint to its end. Every rank runs all of this."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import Progress, log
from patchmill.pipeline import Batch
from patchmill.train.assembly import (
    first_network,
    fit,
    open_examination,
    open_feed,
    resolve,
    settle_window,
    ways_to_need_less,
)
from patchmill.train.engine import choose_engine, start_device
from patchmill.train.evaluate.validation import Examination, Scores
from patchmill.train.job.launch import Launch
from patchmill.train.job.ranks import joined
from patchmill.train.job.stopping import Stopper, name_of
from patchmill.train.job.watchdog import Watchdog
from patchmill.train.learner import Learner
from patchmill.train.run.folder import RunFolder, same_run
from patchmill.train.run.recorder import Recorder
from patchmill.train.run.writer import Scribe
from patchmill.train.settings import Placement, Settings

COMPILING_SECONDS = 120
"""What `torch.compile` may well take. It says so itself, so the watchdog need not."""


@dataclass(frozen=True)
class Ending:
    step: int
    best: Scores | None
    stopped_by: str | None = None

    def __str__(self) -> str:
        if self.stopped_by:
            return f"stopped by {self.stopped_by} after step {self.step:,}; the same command resumes"
        return f"{self.step:,} steps" + (f"; best validation {self.best}" if self.best else "")


def train(
    location: str | os.PathLike[str],
    out: Path,
    settings: Settings,
    placement: Placement,
    watchdog: Watchdog,
    stopper: Stopper,
    launch: Launch,
) -> Ending:
    with ExitStack() as stack:
        with watchdog.phase("starting the device"):
            device = start_device(placement, launch)
        ranks = stack.enter_context(joined(launch, device, watchdog))
        with watchdog.phase("opening the corpus"):
            run = RunFolder(out)
            corpus = run.open_corpus(location)
            ranks.insist_on_same("corpus", corpus.fingerprint)
            ranks.insist_on_same("settings", settings)
            settings, sampler = resolve(settings, corpus)
        with watchdog.phase("looking for a checkpoint"):
            last, best = ranks.leaders(stack.enter_context(run.held()) if ranks.leads else (None, None))
            settings = same_run(run, last or best, settings, corpus)
        if last is not None and last.step == settings.steps:
            log.info(f"{out} has already finished")
            return Ending(last.step, Scores(**best.scores) if best and best.scores else None)

        net = last.network() if last else ranks.leaders(first_network(settings, corpus))
        engine, reserve = fit(choose_engine(net, device, placement, watchdog, ranks), settings, placement, ranks)
        feed = None
        stack.enter_context(_advising(lambda: ways_to_need_less(engine, placement, feed.store if feed else None)))
        with watchdog.phase("preparing the data"):
            if (last or best) is None:
                settings = settle_window(sampler, device, settings, placement, reserve, ranks)
            feed = open_feed(sampler, device, settings, placement, reserve, ranks)
            stack.callback(feed.store.close)
            examination = open_examination(corpus, engine, settings, ranks)
        with watchdog.phase("preparing the optimiser"):
            learner = Learner(engine, settings, ranks, last)
            scribe = None
            if ranks.leads:
                run.begin(settings, corpus)
                scribe = stack.enter_context(closing(Scribe(run, last.step if last else 0, watchdog.seconds)))
            recorder = Recorder(scribe, corpus, learner, last, best)

        start = f"resuming from step {last.step:,} of" if last else "training for"
        log.info(f"{start} {settings.steps:,} steps of {sampler}")
        batches = stack.enter_context(closing(feed.stream(recorder.step, settings.steps)))
        reason = _steps(batches, learner, examination, recorder, placement.checkpoint_every, watchdog, stopper)
        if scribe is not None:
            with watchdog.waiting_for("the last checkpoint, to the run's disk", "checkpoints"):
                scribe.wait()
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


def _steps(
    batches: Iterator[Batch],
    learner: Learner,
    examination: Examination | None,
    recorder: Recorder,
    checkpoint_every: int,
    watchdog: Watchdog,
    stopper: Stopper,
) -> int:
    """Returns why the run stopped early, or 0."""
    settings, first = learner.settings, recorder.step + 1
    assert settings.steps is not None
    began, longest = time.monotonic(), 0.0
    with Progress("training", settings.steps, "steps", recorder.step) as progress:
        for step in range(first, settings.steps + 1):
            asked = time.monotonic()
            with watchdog.waiting_for(f"the batch of step {step:,}, from the corpus's storage", "waiting for data"):
                batch = next(batches)
            if step == first:
                stopper.arm()
                with watchdog.phase("the first step", COMPILING_SECONDS if learner.engine.compiled else 0):
                    recorder.follow(learner.step(batch))
                    recorder.catch_up()
            else:
                with watchdog.waiting_for(f"step {step:,}, on {learner.engine.device}", "steps", longest):
                    recorder.follow(learner.step(batch))

            if examination is not None and (step % settings.validate_every == 0 or step == settings.steps):
                with watchdog.waiting_for(f"step {step:,}, on {learner.engine.device}", "steps", longest):
                    recorder.catch_up()
                with watchdog.waiting_for(f"the validation of step {step:,}", "validation", longest):
                    recorder.validate(examination)
            # The first step, which builds the kernels, is a guide only until there has been a second.
            longest = max(time.monotonic() - asked, longest if step > first + 1 else 0)
            with watchdog.waiting_for(f"the other ranks to finish step {step:,}", "steps", longest):
                reason = stopper.reason(longest + recorder.saving_seconds)
                stop = learner.ranks.highest(reason) if step < settings.steps else 0
            if step % checkpoint_every == 0 or step == settings.steps or stop:
                with watchdog.waiting_for(f"step {step:,}'s checkpoint, to the run's disk", "checkpoints", longest):
                    recorder.checkpoint()
            progress.advance(note=recorder.note)
            if stop:
                return stop
    seconds = time.monotonic() - began
    log.info(f"trained for {seconds:.1f} s, {watchdog.seconds['validation'] / seconds:.1%} of it in validation")
    return 0

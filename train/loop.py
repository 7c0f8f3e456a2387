"""A run, from its start or its last checkpoint to its end."""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from patchmill.ingest.durable import sole_writer
from patchmill.ingest.errors import PatchmillError
from patchmill.ingest.progress import Progress, log
from patchmill.pipeline import Batch
from patchmill.train.assembly import first_network, open_examination, open_feed, resolve
from patchmill.train.engine import choose_engine, start_device
from patchmill.train.learner import Learner
from patchmill.train.recorder import Recorder
from patchmill.train.run_folder import RunFolder
from patchmill.train.scoring import Examination, Scores
from patchmill.train.settings import Placement, Settings
from patchmill.train.watchdog import Watchdog


@dataclass(frozen=True)
class Ending:
    step: int
    best: Scores | None
    stopped_by: signal.Signals | None = None


def train(corpus_path: Path, out: Path, settings: Settings, placement: Placement, watchdog: Watchdog) -> Ending:
    with ExitStack() as stack:
        with watchdog.phase("opening the corpus"):
            run = RunFolder(out)
            corpus = run.open_corpus(corpus_path)
            settings, sampler = resolve(settings, corpus)
        with watchdog.phase("starting the device"):
            device = start_device(placement)
        with watchdog.phase("looking for a checkpoint"):
            stack.enter_context(sole_writer(out, "training run"))
            last, best = run.resume(settings, corpus)
        if last is not None and last.step == settings.steps:
            log.info(f"{out} has already finished")
            return Ending(last.step, Scores(**best.scores) if best and best.scores else None)

        engine = choose_engine(last.network() if last else first_network(settings, corpus), device, placement, watchdog)
        with watchdog.phase("preparing the data"):
            feed = open_feed(sampler, engine, settings, placement.store)
            stack.callback(feed.store.close)
            examination = open_examination(corpus, engine, settings)
        with watchdog.phase("preparing the optimiser"):
            learner = Learner(engine, settings)
            if last is not None:
                learner.load_optimizer(last.optimizer)
            run.begin(settings, corpus)
            recorder = stack.enter_context(closing(Recorder(run, corpus, learner, last, best)))

        start = f"resuming from step {last.step:,} of" if last else "training for"
        log.info(f"{start} {settings.steps:,} steps of {sampler}")
        batches = stack.enter_context(closing(feed.stream(recorder.step, settings.steps)))
        try:
            stopped_by = _steps(batches, learner, examination, recorder, placement.checkpoint_every, watchdog)
        except torch.OutOfMemoryError as error:
            raise PatchmillError(
                "the GPU ran out of memory; is another process using it? --store mapped or a smaller batch needs less"
            ) from error
        with watchdog.waiting_for("the last checkpoint, to the run's disk"):
            recorder.wait()
        return Ending(recorder.step, recorder.best, stopped_by)


def _steps(
    batches: Iterator[Batch],
    learner: Learner,
    examination: Examination | None,
    recorder: Recorder,
    checkpoint_every: int,
    watchdog: Watchdog,
) -> signal.Signals | None:
    settings, first = learner.settings, recorder.step + 1
    assert settings.steps is not None
    began, step_seconds = time.monotonic(), 0.0
    with _stop_requests() as requests, Progress("training", settings.steps, "steps", recorder.step) as progress:
        for step in range(first, settings.steps + 1):
            with watchdog.waiting_for(f"the batch of step {step:,}, from the corpus's disk"):
                batch = next(batches)
            launched = time.monotonic()
            if step == first:
                with watchdog.phase("the first step"):
                    recorder.follow(learner.step(batch))
                    recorder.catch_up()
            else:
                with watchdog.waiting_for(f"step {step:,}, on {learner.engine.device}", step_seconds):
                    recorder.follow(learner.step(batch))
            step_seconds = time.monotonic() - launched

            if examination is not None and (step % settings.validate_every == 0 or step == settings.steps):
                with watchdog.waiting_for(f"the validation of step {step:,}", step_seconds):
                    recorder.validate(examination)
            stop = requests[0] if requests and step < settings.steps else None
            if step % checkpoint_every == 0 or step == settings.steps or stop:
                with watchdog.waiting_for(f"the checkpoint of step {step:,}, to the run's disk", step_seconds):
                    recorder.checkpoint()
            progress.advance(note=recorder.note)
            if stop:
                return stop
    seconds = time.monotonic() - began
    log.info(f"trained for {seconds:.1f} s, {recorder.validation_seconds / seconds:.1%} of it in validation")
    return None


@contextmanager
def _stop_requests() -> Iterator[list[signal.Signals]]:
    """Ctrl-C, or SLURM's warning, ends the run at the next checkpoint. A second one acts as it usually would."""
    requests: list[signal.Signals] = []

    def request(number: int, _frame: object) -> None:
        requests.append(signal.Signals(number))
        signal.signal(number, usual[number])

    usual = {int(number): signal.signal(number, request) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    try:
        yield requests
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)

"""The training loop. Every rank runs all of it."""

import time
from collections.abc import Iterator

from patchmill.ingest.base.progress import Progress, log
from patchmill.pipeline import Batch
from patchmill.train.engine import COMPILING_SECONDS
from patchmill.train.evaluate.validation import Validation
from patchmill.train.fine_tuning import first_settings
from patchmill.train.job.stopping import Stopper
from patchmill.train.job.watchdog import expect_work_on, phase, seconds_spent, waiting_for
from patchmill.train.recorder import Recorder
from patchmill.train.step import Trainer

SLOW_SECONDS = 5
"""A step that takes longer is saved at once, so that Ctrl-C need not wait for the next."""


def train_steps(
    trainer: Trainer,
    batches: Iterator[Batch],
    validation: Validation | None,
    recorder: Recorder,
    stopper: Stopper,
    checkpoint_every: int,
) -> int:
    """Train to the last step. Returns why the run stopped before it, or 0."""
    settings, ranks, device = trainer.settings, trainer.ranks, trainer.engine.device
    first, last = recorder.step + 1, settings.last_step
    began, longest = time.monotonic(), 0.0
    expect_work_on(device.type)
    if validation and recorder.origin:
        recorder.validate(validation, first_settings(settings, recorder.origin))
    with Progress("training", last, "steps", recorder.step) as progress:
        for step in range(first, last + 1):
            asked = time.monotonic()
            with waiting_for(f"the batch of step {step:,}, from the corpus's storage", "waiting for data"):
                batch = next(batches)

            fetched = time.monotonic()
            with stopper.stepping(may_abandon=lambda: ranks.size == 1 and recorder.is_saved()):
                if step == first:  # it builds the kernels, so it counts as start-up and is waited for
                    with phase("the first step", COMPILING_SECONDS if trainer.engine.compiled else 0):
                        recorder.follow(trainer.step(batch))
                        recorder.catch_up()
                else:
                    with waiting_for(f"step {step:,}, on {device}", "steps"):
                        recorder.follow(trainer.step(batch))
            was_slow = time.monotonic() - fetched > SLOW_SECONDS

            if validation and (step % (settings.validate_every or last) == 0 or step == last):
                recorder.validate(validation)
            if step == last:
                recorder.check_outcome()

            # The first step is a guide to the next only until there has been a second.
            longest = max(time.monotonic() - asked, longest if step > first + 1 else 0)
            with waiting_for(f"the other ranks to finish step {step:,}", "steps"):
                stop = 0 if step == last else ranks.highest(stopper.reason(longest + recorder.saving_seconds))
            if step % checkpoint_every == 0 or step == last or stop or was_slow:
                recorder.checkpoint()
            progress.advance(note=recorder.note)
            if stop:
                return stop
    seconds, validating = time.monotonic() - began, seconds_spent().get("validation", 0)
    log.info(f"trained for {seconds:.1f} s, {validating / seconds:.1%} of it in validation")
    return 0

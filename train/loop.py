"""The training loop. Every rank runs all of it, and a step never waits for the GPU."""

import time
from collections.abc import Iterator

import torch

from patchmill.ingest.base.progress import Progress, log
from patchmill.pipeline import Batch
from patchmill.train.evaluate.validation import Validation
from patchmill.train.guard import Guard, Outcome
from patchmill.train.job.normalisation import share_statistics
from patchmill.train.job.pacing import Pacer
from patchmill.train.job.watchdog import seconds_spent
from patchmill.train.objective import Objective, Radii
from patchmill.train.optimisers import Optimisers
from patchmill.train.plan import Plan
from patchmill.train.recorder import Recorder
from patchmill.train.run.checkpoint import Checkpoint


class Trainer:
    def __init__(self, plan: Plan, radii: Radii = None, last: Checkpoint | None = None) -> None:
        self.plan, self.net, self.objective = plan, plan.engine.net, Objective(plan, radii)
        share_statistics(self.net, plan.ranks, plan.settings.batch_size)
        self.optimisers, self.guard = Optimisers(self.net, plan.settings, plan.engine.dtype), Guard(self.net)
        if last is not None:
            last.fill(self.net)  # now in the engine's precision
            self.optimisers.load(last.optimizer)

    def run(self, batches: Iterator[Batch], validation: Validation | None, recorder: Recorder, pacer: Pacer) -> int:
        """Train to the last step. Returns why the run stopped before it, or 0."""
        settings, placement, began = self.plan.settings, self.plan.placement, time.monotonic()
        with Progress("training", settings.last_step, "steps", recorder.step) as progress:
            for step, batch in pacer.turns(batches, recorder.step + 1, settings.last_step):
                with pacer.stepping(recorder.catch_up, recorder.is_saved):
                    recorder.follow(self.step(batch))
                if validation and (step % settings.validate_every == 0 or step == settings.last_step):
                    recorder.validate(validation)
                stop = pacer.reason_to_stop(recorder.saving_seconds)
                if step % placement.checkpoint_every == 0 or step == settings.last_step or stop or pacer.step_was_slow:
                    recorder.checkpoint()
                progress.advance(note=recorder.note)
                if stop:
                    return stop
        seconds, validating = time.monotonic() - began, seconds_spent().get("validation", 0)
        log.info(f"trained for {seconds:.1f} s, {validating / seconds:.1%} of it in validation")
        return 0

    def step(self, batch: Batch) -> Outcome:
        settings, ranks = self.plan.settings, self.plan.ranks
        self.guard.remember()
        loss = self.objective(batch)

        gradients = [parameter.grad for parameter in self.net.parameters() if parameter.grad is not None]
        ranks.sum_each(gradients)
        gradient_norm = torch.nn.utils.get_total_norm(gradients)
        skip = self.guard.undo_unless_finite(loss + gradient_norm)

        learning_rate = settings.learning_rate_at(batch.step)
        self.optimisers.step(learning_rate, skip)
        return Outcome.send(batch.step + 1, learning_rate, loss, gradient_norm, skip)

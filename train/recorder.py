"""How a run is going. Every rank follows it and comes to the same conclusions; only rank 0 has a writer."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace

import torch
from torch import Tensor

from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.reading import Corpus
from patchmill.train.evaluate.validation import Scores, Validation
from patchmill.train.job.stopping import RunError, Status
from patchmill.train.job.watchdog import waiting_for
from patchmill.train.loss import collapsed_loss
from patchmill.train.optimisers import state_of
from patchmill.train.run.checkpoint import Checkpoint
from patchmill.train.run.folder import describe_corpus
from patchmill.train.run.writer import Writer
from patchmill.train.settings import Settings
from patchmill.train.step import Trainer

MOST_SKIPPED = 10
COLLAPSED_STEPS, COLLAPSED_MARGIN = 20, 0.005
USELESS_FPR95 = 0.9
"""Chance gives 0.95."""
AFTER_COLLAPSE = (
    "Look at the patches and their labels with `patchmill show`; if they are right, try a lower --learning-rate or "
    "--temperature"
)


class Recorder:
    def __init__(
        self,
        trainer: Trainer,
        writer: Writer | None,
        corpus: Corpus,
        presets: Sequence[str],
        last: Checkpoint | None,
        best: Checkpoint | None,
        origin: Checkpoint | None = None,
    ) -> None:
        """`origin` is the model of --init, unless the run resumes from its own `last`."""
        self.trainer, self.writer, self.origin = trainer, writer, origin
        self.corpus = describe_corpus(corpus, last or origin)
        self.presets = [name for name in presets if name != "recipe"]
        self.step, self.skipped_in_a_row = (last.step, last.skipped_in_a_row) if last else (0, 0)
        self.best = Scores(**best.scores) if best and best.scores else None
        self.best_step = best.step if best else None
        self.note, self._collapsed_in_a_row = "", 0
        self._pending: tuple[Tensor, torch.cuda.Event | None] | None = None
        self._scores: Scores | None = None
        self._saved_step = self.step

    @property
    def saving_seconds(self) -> float:
        return self.writer.slowest_seconds if self.writer else 0.0

    def is_saved(self) -> bool:
        """Whether every step that has been followed is on the disk. Any thread may ask."""
        return self._pending is None and self.step == self._saved_step and not (self.writer and self.writer.is_busy)

    def follow(self, outcome: Tensor) -> None:
        """Send for this step's outcome, and record the one before. So the GPU never waits for the host."""
        values = outcome.to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream().record_event() if outcome.is_cuda else None
        self.catch_up()
        self._pending = values, arrived

    def catch_up(self) -> None:
        """Record the last step that has been followed. This waits for that step, but for no later one."""
        if self._pending is None:
            return
        values, arrived = self._pending
        if arrived is not None:
            with waiting_for(f"step {self.step + 1:,}, on {self.trainer.engine.device}", "steps"):
                arrived.synchronize()
        loss, gradient_norm, skipped = values.tolist()
        learning_rate = self.trainer.settings.learning_rate_at(self.step)
        self.step, self._scores, self._pending = self.step + 1, None, None
        if not skipped:
            self.skipped_in_a_row, self.note = 0, f"loss {loss:.4f}"
            self._write(loss=loss, gradient_norm=gradient_norm, learning_rate=learning_rate)
            self._watch_for_collapse(loss)
            return
        self.skipped_in_a_row += 1
        self._write(loss=None, skipped=True)
        log.warning(f"step {self.step:,} was skipped: its loss or gradient is not finite")
        if self.skipped_in_a_row >= min(MOST_SKIPPED, self.trainer.settings.last_step):
            raise RunError(
                f"{self.skipped_in_a_row} steps in a row had a non-finite loss or gradient, so the run ends at step "
                f"{self.step:,}. Try a lower --learning-rate, a higher --temperature or --precision fp32",
                Status.DIVERGED,
            )

    def validate(self, validation: Validation, settings: Settings | None = None) -> None:
        """With `settings`, it is of the network that those make of the present weights."""
        self.catch_up()
        settings, other = settings or self.trainer.settings, None
        if settings != self.trainer.settings:
            other = replace(self._snapshot(), settings=settings).network()
        with waiting_for(f"the validation of step {self.step:,}", "validation"):
            self._scores = scores = validation.scores(other)
        if not validation.is_trained_on:
            self._write(**asdict(scores))
        if improved := self._is_best(scores, validation):
            self.best, self.best_step = scores, self.step
            if self.writer:
                with self._saving():
                    self.writer.save_best(replace(self._snapshot(), settings=settings))
        line = f"{self.note}, {scores}" if self.note else str(scores)
        log.info(f"step {self.step:,}: {line}{' (the best yet)' if improved else ''}")

    def check_outcome(self) -> None:
        """A run may recover from a collapse, so only one that ends in it has failed."""
        self.catch_up()
        if self._collapsed_in_a_row >= COLLAPSED_STEPS and (self.best is None or self.best.fpr95 > USELESS_FPR95):
            raise RunError(f"the run ends with its descriptors collapsed. {AFTER_COLLAPSE}", Status.DIVERGED)

    def checkpoint(self) -> None:
        self.catch_up()
        if self.writer:
            with self._saving():
                state = state_of(self.trainer.optimisers, self.trainer.net)
                self.writer.save_last(replace(self._snapshot(), optimizer=state, first_model=self.trainer.first_model))
        self._saved_step = self.step

    def finish(self) -> None:
        if self.writer:
            with waiting_for("the last checkpoint, to the run's disk", "checkpoints"):
                self.writer.wait()

    def _is_best(self, scores: Scores, validation: Validation) -> bool:
        if self.best is None or scores.no_worse_than(self.best):
            return True
        # In photos, a few wrong links decide the FPR95, and tracks that the model of --init found flatter it.
        is_tuning_on_photos = self.best_step == 0 and self.corpus["detector"] is not None
        return is_tuning_on_photos and not scores.matches_clearly_worse(self.best, validation.identities)

    def _saving(self) -> AbstractContextManager[None]:
        return waiting_for(f"step {self.step:,}'s checkpoint, to the run's disk", "checkpoints")

    def _write(self, **values: float | None) -> None:
        if self.writer:
            self.writer.metrics.write(self.step, **values)

    def _watch_for_collapse(self, loss: float) -> None:
        if not (chance := collapsed_loss(self.trainer.settings)):
            return
        self._collapsed_in_a_row = self._collapsed_in_a_row + 1 if abs(loss / chance - 1) < COLLAPSED_MARGIN else 0
        if self._collapsed_in_a_row == COLLAPSED_STEPS:
            log.warning(
                f"the descriptors have collapsed: for {COLLAPSED_STEPS} steps the loss has sat at {chance:.2f}, where "
                f"a patch is no nearer to its own identity than to any other. {AFTER_COLLAPSE}"
            )

    def _snapshot(self) -> Checkpoint:
        return Checkpoint(
            step=self.step,
            settings=self.trainer.settings,
            presets=self.presets,
            corpus=self.corpus,
            model=self.trainer.net.state_dict(),
            skipped_in_a_row=self.skipped_in_a_row,
            scores=asdict(self._scores) if self._scores else None,
        )

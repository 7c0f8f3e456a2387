"""How a run is going. Every rank follows it and comes to the same conclusions; only rank 0 has a writer."""

from contextlib import AbstractContextManager
from dataclasses import asdict, replace

from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.reading import Corpus
from patchmill.train.evaluate.validation import Scores, Validation
from patchmill.train.guard import Outcome
from patchmill.train.job.stopping import RunError, Status
from patchmill.train.job.watchdog import waiting_for, working_on
from patchmill.train.loss import collapsed_loss
from patchmill.train.optimisers import Optimisers
from patchmill.train.plan import Plan
from patchmill.train.run.checkpoint import Checkpoint
from patchmill.train.run.folder import describe_corpus
from patchmill.train.run.writer import Writer

MOST_SKIPPED = 10
COLLAPSED_STEPS, COLLAPSED_MARGIN = 20, 0.005


class Recorder:
    def __init__(
        self,
        writer: Writer | None,
        corpus: Corpus,
        plan: Plan,
        optimisers: Optimisers,
        last: Checkpoint | None,
        best: Checkpoint | None,
    ) -> None:
        self.writer, self.plan, self.optimisers, self.corpus = writer, plan, optimisers, describe_corpus(corpus)
        self.step, self.skipped_in_a_row = (last.step, last.skipped_in_a_row) if last else (0, 0)
        self.best = Scores(**best.scores) if best and best.scores else None
        self.note, self._collapsed_in_a_row = "", 0
        self._pending: Outcome | None = None
        self._scores: Scores | None = None
        self._saved_step = self.step

    @property
    def saving_seconds(self) -> float:
        return self.writer.slowest_seconds if self.writer else 0.0

    def is_saved(self) -> bool:
        """Whether every step that has been followed is on the disk. Any thread may ask."""
        return self._pending is None and self.step == self._saved_step and not (self.writer and self.writer.is_busy)

    def follow(self, outcome: Outcome) -> None:
        """Record the step before this one. The host thus runs one step ahead, and the GPU never waits for it."""
        self.catch_up()
        self._pending = outcome

    def catch_up(self) -> None:
        outcome, self._pending = self._pending, None
        if outcome is None:
            return
        with working_on(f"step {outcome.step:,}, on {self.plan.engine.device}", "steps"):
            self.step, self._scores, found = outcome.step, None, outcome.read()
        if found is not None:
            self.skipped_in_a_row, self.note = 0, f"loss {found[0]:.4f}"
            self._write(loss=found[0], gradient_norm=found[1], learning_rate=outcome.learning_rate)
            self._watch_for_collapse(found[0])
            return
        self.skipped_in_a_row += 1
        self._write(loss=None, skipped=True)
        log.warning(f"step {self.step:,} was skipped: its loss or gradient is not finite")
        if self.skipped_in_a_row >= MOST_SKIPPED:
            raise RunError(
                f"{MOST_SKIPPED} steps in a row had a non-finite loss or gradient, so the run ends at step "
                f"{self.step:,}. Try a lower --learning-rate, a higher --temperature or --precision fp32",
                Status.DIVERGED,
            )

    def validate(self, validation: Validation) -> None:
        self.catch_up()
        with working_on(f"the validation of step {self.step:,}", "validation"):
            self._scores = scores = validation.scores()
        self._write(**asdict(scores))
        if improved := self.best is None or scores.no_worse_than(self.best):
            self.best = scores
            if self.writer:
                with self._saving():
                    self.writer.save_best(self._snapshot())
        log.info(f"step {self.step:,}: {self.note and f'{self.note}, '}{scores}{' (the best yet)' * improved}")

    def checkpoint(self) -> None:
        self.catch_up()
        if self.writer:
            with self._saving():
                self.writer.save_last(replace(self._snapshot(), optimizer=self.optimisers.state()))
        self._saved_step = self.step

    def finish(self) -> None:
        if self.writer:
            with waiting_for("the last checkpoint, to the run's disk", "checkpoints"):
                self.writer.wait()

    def _saving(self) -> AbstractContextManager[None]:
        return working_on(f"step {self.step:,}'s checkpoint, to the run's disk", "checkpoints")

    def _write(self, **values: float | None) -> None:
        if self.writer:
            self.writer.metrics.write(self.step, **values)

    def _watch_for_collapse(self, loss: float) -> None:
        if not (chance := collapsed_loss(self.plan.settings)):
            return
        self._collapsed_in_a_row = self._collapsed_in_a_row + 1 if abs(loss / chance - 1) < COLLAPSED_MARGIN else 0
        if self._collapsed_in_a_row == COLLAPSED_STEPS:
            log.warning(
                f"the descriptors have collapsed: for {COLLAPSED_STEPS} steps the loss has sat at {chance:.2f}, where "
                "a patch is no nearer to its own identity than to any other. Look at the patches and their labels with "
                "`patchmill show`; if they are right, try a lower --learning-rate or --temperature"
            )

    def _snapshot(self) -> Checkpoint:
        return Checkpoint(
            step=self.step,
            settings=self.plan.settings,
            corpus=self.corpus,
            model=self.plan.engine.net.state_dict(),
            skipped_in_a_row=self.skipped_in_a_row,
            scores=asdict(self._scores) if self._scores else None,
        )
